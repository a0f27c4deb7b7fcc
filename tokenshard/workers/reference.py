"""A captured model's logits, computed again from its hidden states and its output head."""

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenshard.collectives.columns import span, split
from tokenshard.collectives.group import Group
from tokenshard.kernels.interface import Kernels
from tokenshard.kernels.transfer import upload
from tokenshard.schema.errors import ConfigError
from tokenshard.schema.probes import ReferenceHead


class Reference:
    """Split by vocabulary and run by the model's own kernel, so its logits have the same bits."""

    def __init__(
        self, head: ReferenceHead, kernels: Kernels, group: Group, device: torch.device
    ) -> None:
        self.widths, self.hidden_size = split(head.vocab_size, group.size), head.hidden_size
        self._device = device
        self._dtype = getattr(torch, head.dtype) if device.type == "cuda" else torch.float32
        try:
            with safe_open(head.path, framework="pt") as file:
                weight = file.get_slice("weight")[span(self.widths, group.rank)]
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"every node must be able to read {head.path}: {error}") from error
        if device.type == "cuda":
            weight = weight.to(device, self._dtype)
        self._linear = kernels.prepare_linear(weight, None, torch.float32)

    def __call__(self, states: np.ndarray) -> Tensor:
        """This rank's slice of the float32 logits, from float32 `states` [rows, hidden]."""
        return self._linear(upload(states, np.float32, self._device).to(self._dtype))
