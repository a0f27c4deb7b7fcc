"""Gives a transformers model the engine's forward pass, and lists the weights that it reads."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tokenshard.api.config import DType
from tokenshard.api.errors import ConfigError
from tokenshard.driver.startup.architectures import spec_of
from tokenshard.kernels.interface import Batch
from tokenshard.models import model_names
from tokenshard.protocol.model import ModelSpec
from tokenshard.training.draws import Draws
from tokenshard.training.exact import inputs
from tokenshard.training.exact.adapters import active_adapter, trained_beside_adapter
from tokenshard.training.exact.blocks import require_unrounded, run_block, run_blocks
from tokenshard.training.exact.head import Scorer
from tokenshard.training.exact.layers import Layers
from tokenshard.training.exact.tensors import Piece, TrainerTensors, gather

M = TypeVar("M", bound=nn.Module)
_ATTRIBUTE = "_tokenshard_forward"


def make_exact(
    policy: M, dtype: str | torch.dtype = "auto", *, max_model_len: int | None = None
) -> M:
    """Makes a transformers model compute the bits of an engine in `dtype`, and returns it.

    It works in place. Call it after PEFT, and before FSDP2 or DDP. As for an engine, "auto" is
    float32 on the CPU. On a GPU it is the dtype that the model was loaded in, so name the engine's
    for float32 master weights. Give the engine's `max_model_len` for a model with LongRoPE, whose
    frequencies that chooses.
    """
    root = transformers_model(policy)
    if (name := str(dtype).removeprefix("torch.")) not in set(DType):
        raise ConfigError(f"dtype is {dtype!r}, and must be one of {', '.join(DType)}")
    earlier = exact_forward(root)
    original = earlier.original if earlier else root.forward
    forward = ExactForward(root, _spec_of(root, max_model_len), DType(name), original)
    forward.check()
    if not earlier:
        policy.register_forward_pre_hook(inputs.refuse_adapter_names, with_kwargs=True)
        for layer in forward.layer_modules:
            layer.forward = functools.partial(run_block, layer, layer.forward)
    setattr(root, _ATTRIBUTE, forward)
    root.forward = functools.update_wrapper(forward, forward.original, updated=())
    return policy


def engine_weights(policy: nn.Module, *, base: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The tensors to send to an engine, as the policy's forward pass reads them.

    Of a PEFT model these are its active adapter's, or with `base` the frozen ones beneath. Under
    FSDP2, each is gathered as it is taken, so every rank must take them all.
    """
    root = transformers_model(policy)
    if hasattr(root, "peft_config") and not base:
        if (adapter := active_adapter(root)) is None:
            raise ValueError("the policy's adapters are disabled, so there is none to send")
        if name := trained_beside_adapter(root):
            raise ValueError(f"{name} is trained too, so the adapter alone is not the policy")
        return ((name, gather(getattr(*place).detach())) for name, place in adapter.places.items())
    own = ((name, p) for name, p in root.named_parameters() if ".lora_" not in name)
    saved = root.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in root.named_buffers() if name in saved)
    return itertools.chain(as_read(policy, own), buffers)


def as_read(
    policy: nn.Module, parameters: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Gathers these of the policy's parameters, and rounds them if its forward pass does."""
    exact = exact_forward(policy)
    rounds = exact and exact.rounds
    for name, parameter in parameters:
        whole = gather(parameter.detach())
        yield name, whole.to(exact.dtype_on(whole.device)) if exact and rounds else whole


def score_draws(policy: nn.Module, draws: Draws) -> Tensor:
    """The logprobs [rows, length] of drawn tokens, by a call through the policy's wrappers."""
    if not exact_forward(policy):
        raise ValueError("logprobs_under needs a policy from make_exact; for another, use replay")
    output = policy(input_ids=draws.input_ids, attention_mask=draws.attention_mask, draws=draws)
    require_unrounded(output.logprobs, torch.float32)
    return output.logprobs


def exact_forward(policy: nn.Module) -> "ExactForward | None":
    """What `make_exact` has put into this policy, if anything."""
    return getattr(transformers_model(policy), _ATTRIBUTE, None)


def transformers_model(policy: nn.Module) -> Any:
    """The model with the language-model head, under any wrappers."""
    from transformers import PreTrainedModel

    models = (module for module in policy.modules() if isinstance(module, PreTrainedModel))
    if (root := next(models, None)) is None or root.get_output_embeddings() is None:
        raise ConfigError(f"{type(policy).__name__} is no causal language model of transformers")
    return root


class ExactForward:
    """Takes the place of a model's `forward`. A copy of the model gets a copy of this."""

    def __init__(
        self, root: Any, spec: ModelSpec, dtype: DType, original: Callable[..., Any]
    ) -> None:
        self._root, self.spec, self._dtype, self.original = root, spec, dtype, original
        self._known: dict[object, list[Piece]] = {}

    def dtype_on(self, device: torch.device) -> torch.dtype:
        if self._dtype is DType.AUTO:
            return getattr(torch, self.spec.dtype) if device.type == "cuda" else torch.float32
        if self._dtype is DType.FLOAT16 and device.type != "cuda":
            raise ConfigError("dtype is float16, but the CPU computes in float32 or bfloat16 only")
        return getattr(torch, self._dtype)

    @property
    def rounds(self) -> bool:
        """Whether norms and biases are rounded to the dtype, which an engine does not do itself.

        FSDP's mixed precision would round them, so they are rounded in any model that is trained.
        PEFT's base is not sent, and so stays as the engine loaded it, unless FSDP holds it.
        """
        is_sharded = any(isinstance(module, FSDPModule) for module in self._root.modules())
        return is_sharded or not hasattr(self._root, "peft_config")

    @property
    def layer_modules(self) -> nn.ModuleList:
        """The decoder's layers, on which FSDP and checkpointing have their hooks."""
        children = self._root.get_decoder().children()
        return next(child for child in children if isinstance(child, nn.ModuleList))

    def check(self) -> None:
        """Raises now what the first pass would on any device, since the model may yet move."""
        _, batch = inputs.unpadded(torch.zeros(1, 1, dtype=torch.long), None, None)
        try:
            self._build(batch, torch.float32)
        except ValueError as error:
            raise ConfigError(str(error)) from error

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **arguments: Any,
    ) -> Any:
        if inputs.has_cache(arguments):  # as `generate` calls it
            given = {"attention_mask": attention_mask, "position_ids": position_ids}
            return self.original(input_ids=input_ids, **given, **arguments)
        if input_ids is None:
            raise ValueError("an exact forward pass needs input_ids, and cannot take inputs_embeds")
        with torch.autocast(input_ids.device.type, enabled=False):
            output = self._run(input_ids, attention_mask, position_ids, **arguments)
        return output.to_tuple() if arguments.get("return_dict") is False else output

    def _run(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        *,
        draws: Draws | None = None,
        with_entropy: bool = False,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_router_logits: bool | None = None,
        **others: Any,
    ) -> Any:
        from tokenshard.training.exact.outputs import ExactOutput, balancing_loss

        for_loss = {key: others.pop(key, None) for key in ("num_items_in_batch", "shift_labels")}
        inputs.refuse_others(others, position_ids is not None)
        inputs.refuse_dropout(dict(self._root.get_decoder().named_modules()))
        real, batch = inputs.unpadded(input_ids, attention_mask, position_ids)
        if not 0 <= input_ids[real].min() <= input_ids[real].max() < self.spec.vocab_size:
            raise ValueError(
                f"input_ids holds an id outside the {self.spec.vocab_size} of the model"
            )
        if batch.max_length > self.spec.max_positions:
            longest, most = batch.max_length, self.spec.max_positions
            raise ValueError(
                f"a sequence has {longest} tokens, but the model allows {most}; if an engine "
                "allows more, give make_exact its max_model_len"
            )
        layers = self._build(batch, self.dtype_on(input_ids.device))
        hidden, router_logits = run_blocks(layers, self.layer_modules, input_ids[real])
        fields: dict[str, Any] = {}
        if draws:
            fields |= self._score(layers, hidden, real, draws, with_entropy)
        else:
            kept = (
                slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            )
            fields["logits"] = layers.model.head(_padded(hidden, real)[:, kept].flatten(0, 1), None)
            fields["logits"] = fields["logits"].unflatten(0, (len(real), -1))
        if labels is not None:
            vocab = self.spec.vocab_size
            fields["loss"] = self._root.loss_function(fields["logits"], labels, vocab, **for_loss)
        config = self._root.config.get_text_config()
        if output_router_logits is None:
            output_router_logits = getattr(config, "output_router_logits", False)
        if output_router_logits:
            fields["router_logits"] = tuple(_padded(x, real).flatten(0, 1) for x in router_logits)
            fields["aux_loss"] = balancing_loss(router_logits, self.spec.routing, hidden)
            if labels is not None:
                weight = getattr(config, "router_aux_loss_coef", 0)
                fields["loss"] = fields["loss"] + weight * fields["aux_loss"]
        return ExactOutput(**fields)

    def _build(self, batch: Batch, dtype: torch.dtype) -> Layers:
        tensors = TrainerTensors(self._root, model_names(self.spec), self._known)
        return Layers(self.spec, dtype, tensors, active_adapter(self._root), batch, self.rounds)

    def _score(
        self, layers: Layers, hidden: Tensor, real: Tensor, draws: Draws, with_entropy: bool
    ) -> dict[str, Tensor]:
        def head(hidden: Tensor, ids: Tensor | None) -> Tensor:
            with layers.kernels.only_outputs(ids):
                return layers.model.head(hidden, None)

        rows = draws.drawn[real].nonzero()[:, 0]
        if len(rows) < len(draws.tokens) or (layers.batch.positions[rows] == 0).any():
            raise ValueError("a token to be scored is padding, or has no token before it")
        scorer = Scorer(layers.plain, head, self.spec.vocab_size, draws, with_entropy)
        values = map(draws.spread, scorer(hidden[rows - 1]))
        return dict(zip(("logprobs", "entropy"), values, strict=False))


def _padded(rows: Tensor, real: Tensor) -> Tensor:
    return rows.new_zeros(*real.shape, rows.shape[1]).index_put((real,), rows)


def _spec_of(root: Any, max_model_len: int | None) -> ModelSpec:
    raw = root.config.to_dict() | {"architectures": [type(root).__name__]}
    spec = spec_of(raw, Path(f"the config of {type(root).__name__}"), max_model_len)
    if spec.canvas_length:
        raise ConfigError("a diffusion model has no exact forward pass")
    return spec
