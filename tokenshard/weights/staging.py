"""Where the slices of an update wait until all of it has been checked."""

import contextlib

import torch
from torch import Tensor

from tokenshard.kernels.quantised import Weight


class GPURoom:
    """The GPU memory that an update may still take."""

    def __init__(self, size: int) -> None:
        self._bytes = size

    def keep(self, value: Weight) -> Weight:
        """A value on the GPU is copied, and the copy stays there if there is room."""
        if isinstance(value, Tensor) and value.is_cuda and value.nbytes <= self._bytes:
            with contextlib.suppress(torch.OutOfMemoryError):  # Another process took the room.
                kept = value.clone(memory_format=torch.contiguous_format)
                self._bytes -= kept.nbytes
                return kept
        return on_host(value)


def on_host(value: Weight) -> Weight:
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    # Pinned memory crosses the bus several times as fast, both ways.
    return torch.empty(value.shape, dtype=value.dtype, pin_memory=True).copy_(value)
