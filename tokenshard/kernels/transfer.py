"""Copies between host and device that never wait for the device."""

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
    """The bytes of a flat tensor, on their way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> memoryview:
        if self._done is not None:
            self._done.synchronize()
        return self._host.numpy().view(np.uint8).data
