"""The probes that capture and kld run on the workers, for hidden states and for divergence."""

from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenshard.api.errors import ConfigError
from tokenshard.capture.divergence import FIGURES, compare
from tokenshard.capture.manifest import ReferenceHead
from tokenshard.collectives.columns import span, split, to_owners
from tokenshard.collectives.group import Group
from tokenshard.kernels import activation_dtype, kernels_for
from tokenshard.kernels.transfer import upload
from tokenshard.layers.context import Context
from tokenshard.protocol.probes import ProbeOutput, ProbeSpec
from tokenshard.workers.readouts import Tile

_STATES = "reference_hidden_states"  # the key in a request's `extra_args`


class HiddenStates:
    """Reports each row's final hidden state as the output `hidden`."""

    @classmethod
    def spec(cls, hidden_size: int) -> ProbeSpec:
        outputs = (ProbeOutput("hidden", "float32", hidden_size),)
        return ProbeSpec(f"{__name__}:{cls.__name__}", outputs)

    def __init__(self, context: Context) -> None:
        """Every probe is given its rank's context, but this probe has no use for it."""

    def __call__(self, tile: Tile) -> dict[str, Tensor]:
        return {"hidden": tile.hidden.float()}


class Divergence:
    """Compares each row with a captured model's, and reports `divergence.FIGURES`."""

    @classmethod
    def spec(cls, head: ReferenceHead) -> ProbeSpec:
        return ProbeSpec(f"{__name__}:{cls.__name__}", FIGURES, {"head": msgspec.to_builtins(head)})

    @staticmethod
    def extra_args(states: np.ndarray) -> dict[str, bytes]:
        """Packs the captured hidden states, float32 [traced tokens, hidden], for a request."""
        return {_STATES: states.tobytes()}

    def __init__(self, context: Context, head: dict[str, Any]) -> None:
        self._head = msgspec.convert(head, ReferenceHead)
        self._logits = ReferenceLogits(self._head, context.group, context.device)

    def __call__(self, tile: Tile) -> dict[str, Tensor]:
        width, states = self._head.hidden_size, []
        for segment in tile.segments:
            if given := (segment.request.params.extra_args or {}).get(_STATES):
                rows = np.frombuffer(given, np.float32).reshape(-1, width)
                states.append(rows[segment.start : segment.start + segment.rows])
            else:  # The warm-up's rows bring no states, and report nothing.
                states.append(np.zeros((segment.rows, width), np.float32))
        expected = self._logits(np.concatenate(states), tile.owned)
        return compare(expected, tile.logits[:, : expected.shape[1]], tile.rows.next_tokens())


class ReferenceLogits:
    """A captured model's logits, computed again from its hidden states and its output head.

    The head is split and multiplied as the model's own was, so the logits have the same bits.
    """

    def __init__(self, head: ReferenceHead, group: Group, device: torch.device) -> None:
        self._group, self._device, self._widths = group, device, split(head.vocab_size, group.size)
        dtype = getattr(torch, head.dtype)
        kernels, self._dtype = kernels_for(device, dtype), activation_dtype(device, dtype)
        try:
            with safe_open(head.path, framework="pt") as file:
                weight = file.get_slice("weight")[span(self._widths, group.rank)]
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"every node must be able to read {head.path}: {error}") from error
        if device.type == "cuda":
            weight = weight.to(device, self._dtype)
        self._linear = kernels.prepare_linear(weight, None, torch.float32)
        self._kernels, self._cap = kernels, head.logit_cap

    def __call__(self, states: np.ndarray, owned: list[int] | None = None) -> Tensor:
        """Computes whole rows of float32 logits from float32 `states` [rows, hidden]."""
        mine = self._linear(upload(states, np.float32, self._device).to(self._dtype))
        if self._cap:
            mine = self._kernels.soft_cap(mine, self._cap)
        return to_owners(self._group, mine, self._widths, owned)
