"""Tensors as NumPy arrays, which is how they travel between the driver and the ranks."""

from typing import Any

import numpy as np
import torch

from tokenshard.api.errors import WeightUpdateError
from tokenshard.protocol.weight_transfer import WEIGHT_DTYPES, HostTensor


def to_host(name: str, tensor: Any) -> HostTensor:
    if not isinstance(tensor, torch.Tensor | np.ndarray):
        raise WeightUpdateError(f"{name} is a {type(tensor).__name__}, not a tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in WEIGHT_DTYPES:
        raise WeightUpdateError(f"{name} is {dtype}; weights are {', '.join(WEIGHT_DTYPES)}")
    if isinstance(tensor, np.ndarray):
        return HostTensor(name, dtype, np.ascontiguousarray(tensor))
    try:
        host = tensor.detach().cpu().contiguous()
        return HostTensor(
            name, dtype, host.view(torch.int16 if host.itemsize == 2 else host.dtype).numpy()
        )
    except (RuntimeError, TypeError) as error:  # a shard of a tensor, or one without data
        raise WeightUpdateError(f"{name} is not a whole, plain tensor: {error}") from error


def from_host(tensor: HostTensor) -> torch.Tensor:
    """A view, which must not be written to."""
    # Ray's shared memory is read-only. DLPack, unlike from_numpy, takes that without a warning.
    return torch.from_dlpack(tensor.data).view(getattr(torch, tensor.dtype))
