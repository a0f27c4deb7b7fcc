"""Copies between host and device that never wait for the device."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, dtype: type[np.generic], device: torch.device) -> Tensor:
    host = torch.from_numpy(np.asarray(values, dtype, order="C"))
    if device.type == "cpu":
        return host
    # Only a copy from pinned memory is asynchronous. torch pools these buffers, and reuses one
    # only once its copy is done.
    return host.pin_memory().to(device, non_blocking=True)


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


@functools.cache
def _download_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
