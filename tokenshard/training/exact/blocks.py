"""Runs each of the engine's blocks as the `forward` of transformers' layer, under its hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenshard.layers.transformer import Block, ResidualStream
from tokenshard.training.exact.layers import Layers


def run_blocks(
    layers: Layers, modules: nn.ModuleList, tokens: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The final hidden states, and the logits of each router."""
    stream, router_logits = layers.model.embed(tokens, layers.batch), []
    if torch.is_grad_enabled() and modules.training:
        stream.x.requires_grad_()  # Otherwise reentrant checkpointing would skip the adapters.
    size = len(stream)
    for block, module in zip(layers.model.blocks, modules, strict=True):
        output = module(*stream, _BlockCall(layers, block))
        stream = ResidualStream(*output[:size])
        require_unrounded(stream.x, layers.context.dtype)
        router_logits += output[size:]
    return layers.model.hidden_states(stream), router_logits


def run_block(module: Any, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The `forward` of one of transformers' layers. Any call but ours goes to the `original`."""
    if not (args and isinstance(args[-1], _BlockCall)):
        return original(*args, **options)
    # transformers checkpoints a layer in the `forward` that this replaces, or in older releases
    # in `__call__`.
    is_checkpointed_outside = type(module).__call__ is not nn.Module.__call__
    is_wanted = getattr(module, "gradient_checkpointing", False) and module.training
    if is_wanted and torch.is_grad_enabled() and not is_checkpointed_outside:
        return module._gradient_checkpointing_func(args[-1], *args[:-1])
    return args[-1](*args[:-1])


def require_unrounded(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise ValueError(
            f"a wrapper has cast {dtype} values to {tensor.dtype}: give FSDP's "
            "MixedPrecisionPolicy cast_forward_inputs=False, and no output_dtype"
        )


class _BlockCall:
    """This is no dataclass or tuple, so that FSDP and checkpointing pass it on untouched."""

    def __init__(self, layers: Layers, block: Block) -> None:
        self._layers, self._block = layers, block

    def __call__(self, *fields: Any) -> tuple[Any, ...]:
        """From a stream's fields to the next one's, and then the logits of any router."""
        layers, batch, stream = self._layers, self._layers.batch, ResidualStream(*fields)
        require_unrounded(stream.x, layers.context.dtype)
        # Checkpointing stops a second run once it has all that was saved, and leaves logits behind.
        layers.kernels.take_router_logits()
        with torch.autocast(stream.x.device.type, enabled=False):
            stream = self._block.finish(self._block.cache(stream, batch), batch)
        return *stream, *layers.kernels.take_router_logits()
