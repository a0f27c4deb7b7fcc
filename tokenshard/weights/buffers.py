"""Whole tensors side by side in a flat buffer of bytes, which is how every update travels.

A transport only hands over buffers: Ray passes them as arrays, and a broadcast shares them or sends
them over NCCL or gloo. The receiver copies out its slices, so a staged buffer may be refilled.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.api.errors import WeightUpdateError
from tokenshard.protocol import weight_transfer
from tokenshard.protocol.weight_transfer import BufferEntry, BufferLayout, check_dtype


class Buffer(NamedTuple):
    layout: BufferLayout
    data: Tensor  # uint8 [layout.nbytes]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Views of the buffer, which must not be written to."""
        return ((entry.name, _view(self.data, entry)) for entry in self.layout.entries)


def pack(
    pairs: Iterable[tuple[str, Tensor]],
    device: torch.device,
    total_bytes: int | None = None,
    data: Tensor | None = None,
) -> Iterator[Buffer]:
    """Buffers with the layouts that `lay_out` gives. Each is valid until the next is asked for.

    A tensor is copied or sent before the next is taken, so a generator may reuse its memory, as
    trainers that gather shards do. `total_bytes`, if known, spares a small update a large buffer.
    With `data`, which has room for the largest, every buffer is in that memory.
    """
    limit = weight_transfer.BUFFER_BYTES if data is None else len(data)
    if data is None:
        data = torch.empty(min(limit, total_bytes or limit), dtype=torch.uint8, device=device)
    layout = BufferLayout()
    for name, tensor in pairs:
        tensor = whole(name, tensor)
        entry = name, check_dtype(name, tensor.dtype), tensor.shape
        if not layout.has_room(tensor.numel() * tensor.itemsize):
            yield Buffer(layout, data[: layout.nbytes])
            layout = BufferLayout()
        added = layout.add(*entry)
        try:
            if layout.nbytes <= limit:
                _view(data, added).copy_(tensor.detach())
                continue
            alone = _bytes_of(tensor.detach(), device)
        except (RuntimeError, TypeError) as error:  # a shard of a tensor, or one without data
            raise WeightUpdateError(f"{name} is not a whole, plain tensor: {error}") from error
        yield Buffer(layout, alone)
        layout = BufferLayout()
    if layout.entries:
        yield Buffer(layout, data[: layout.nbytes])


def whole(name: str, tensor: Tensor) -> Tensor:
    """A plain tensor. Gathering shards here would hang, unless every trainer rank did the same."""
    distributed = sys.modules.get("torch.distributed.tensor")  # Whoever has a DTensor imported it.
    if distributed is None or not isinstance(tensor, distributed.DTensor):
        return tensor
    splits = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(ranks > 1 and not placement.is_replicate() for placement, ranks in splits):
        raise WeightUpdateError(
            f"{name} is sharded over the trainer's ranks, which must all gather it: send "
            "engine_weights(policy), or each tensor's full_tensor()"
        )
    return tensor.detach().to_local()


def from_array(array: np.ndarray) -> Tensor:
    """A view, which must not be written to."""
    # Ray's shared memory is read-only. DLPack, unlike from_numpy, takes that without a warning.
    tensor = torch.from_dlpack(array)
    # An empty array has strides of 0, with which torch would not view it as another dtype.
    return tensor if tensor.numel() else tensor.new_empty(tensor.shape)


def _view(data: Tensor, entry: BufferEntry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    return data[entry.offset : entry.offset + entry.nbytes].view(dtype).view(entry.shape)


def _bytes_of(tensor: Tensor, device: torch.device) -> Tensor:
    if type(tensor) is not Tensor or tensor.device != device or not tensor.is_contiguous():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
    return tensor.view(-1).view(torch.uint8)
