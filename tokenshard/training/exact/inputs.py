"""Reads the arguments of transformers' `forward`, and refuses those that cannot be honoured."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenshard.kernels.interface import Batch

# These say again what `position_ids` says of a packed row.
_PACKING = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_WITHOUT_EFFECT = "use_cache", "cache_position", "return_dict"
_CACHES = "cache", "cache_params", "past_key_values"  # by family and release of transformers
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # Text has type 0.
_DROPOUTS = "dropout", "attention_dropout", "hidden_dropout", "jitter_noise"


def unpadded(
    input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
) -> tuple[Tensor, Batch]:
    """Which tokens are not padding, and their batch. A sequence starts at each position 0."""
    real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    if input_ids.dim() != 2 or real.shape != input_ids.shape:
        shapes = f"{list(input_ids.shape)} and {list(real.shape)}"
        raise ValueError(f"input_ids and attention_mask must both be [rows, length], not {shapes}")
    if (real.is_floating_point() and (real < 0).any()) or (real > 1).any():
        raise ValueError("attention_mask must hold only 0 and 1; pack sequences by position_ids")
    real = real.bool()
    if not real.any():
        raise ValueError("the batch holds nothing but padding")
    if (F.pad(real.long(), (1, 0)).diff() == 1).sum(1).max() > 1:
        raise ValueError("attention_mask has a gap inside a row; pad on the left or the right")
    counted = (real.cumsum(1) - 1)[real]
    if position_ids is not None and position_ids.dim() != 2:
        raise ValueError(f"position_ids must be [rows, length], not {list(position_ids.shape)}")
    positions = counted if position_ids is None else position_ids.expand_as(real)[real].long()
    is_first = positions == 0
    goes_on = (counted > 0) & (positions == positions.roll(1) + 1)
    if not (is_first | goes_on).all():
        raise ValueError("position_ids must start each sequence at 0, and rise by 1 within it")
    starts = F.pad(is_first.nonzero()[:, 0], (0, 1), value=len(positions))
    longest = int(starts.diff().max())
    return real, Batch(is_first.cumsum(0) - 1, positions, starts, longest, longest)


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in _CACHES)


def refuse_others(arguments: Mapping[str, Any], has_positions: bool) -> None:
    for name, value in arguments.items():
        is_unset = value is None or value is False or name in _WITHOUT_EFFECT
        if is_unset or (name in _PACKING and has_positions):
            continue
        if name not in _TOKEN_TYPES or value.any():
            raise ValueError(
                f"an exact forward pass cannot honour {name}: it takes input_ids of text, with "
                "attention_mask or position_ids, and gives logits"
            )


def refuse_adapter_names(policy: nn.Module, args: Any, arguments: Mapping[str, Any]) -> None:
    """A hook for PEFT's wrapper, which takes this argument out before it calls the model."""
    if arguments.get("adapter_names") is not None and not has_cache(arguments):
        raise ValueError("an exact forward pass cannot honour adapter_names; use set_adapter()")


def refuse_dropout(modules: Mapping[str, nn.Module]) -> None:
    for path, module in modules.items():
        for key in ("p",) if isinstance(module, nn.Dropout) else _DROPOUTS:
            if module.training and isinstance(rate := vars(module).get(key), float) and rate:
                raise ValueError(
                    f"{path}.{key} is {rate}, but the engine has no dropout or noise: set it to 0"
                )
