"""Copies between host and device. Those of a step never wait for the device."""

import collections
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PINNED_BYTES = 32 << 20  # in each of the two buffers that large copies pass through


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype, order="C"))
    if device.type == "cpu":
        return host
    # Only a copy from pinned memory is asynchronous. torch pools these buffers, and reuses one
    # only once its copy is done.
    return host.pin_memory().to(device, non_blocking=True)


def upload_into(target: Tensor, values: Any) -> None:
    """Like `upload`, into a contiguous tensor of the values' shape."""
    host = torch.from_numpy(np.asarray(values, str(target.dtype).removeprefix("torch."), order="C"))
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


class Download:
    """The bytes of a flat tensor, on their way to the host while later work runs.

    Nothing may write to the tensor until `wait` has returned.
    """

    def __init__(self, tensor: Tensor) -> None:
        # Holding the source keeps the allocator from handing its memory to the next step.
        self._source = self._host = tensor
        self._done = None
        if tensor.is_cuda:
            stream = _download_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(stream):
                self._host = tensor.to("cpu", non_blocking=True)  # into the same pool
            self._done = stream.record_event()

    def wait(self) -> memoryview:
        if self._done is not None:
            self._done.synchronize()
        return self._host.numpy().view(np.uint8).data


def to_host(flat: Tensor) -> Tensor:
    """A flat tensor in pageable memory. This waits for the device.

    torch keeps all the memory that it has once pinned, so the bytes pass through two small
    buffers. The GPU fills one while the host's threads empty the other.
    """
    if not flat.is_cuda:
        return flat
    host, size = torch.empty(len(flat), dtype=flat.dtype), _PINNED_BYTES // flat.itemsize
    buffers = [torch.empty(size, dtype=flat.dtype, pin_memory=True) for _ in range(2)]
    stream = torch.cuda.current_stream(flat.device)
    in_flight = collections.deque[tuple[Any, Tensor, Tensor]]()

    def finish() -> None:
        done, pinned, target = in_flight.popleft()
        done.synchronize()
        target.copy_(pinned)

    for turn, (source, target) in enumerate(zip(flat.split(size), host.split(size), strict=True)):
        if len(in_flight) == len(buffers):
            finish()
        pinned = buffers[turn % 2][: len(source)].copy_(source, non_blocking=True)
        in_flight.append((stream.record_event(), pinned, target))
    while in_flight:
        finish()
    return host


@functools.cache
def _download_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals out 32 streams of each priority in turn. So with a priority of its own, this is
    # never the stream that graphs are captured on, however many streams a trainer has taken.
    return torch.cuda.Stream(device, priority=-1)
