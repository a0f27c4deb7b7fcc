"""Turns a trainer's tensors, in any of the forms that an update takes, into buffers for ranks."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tokenshard.api.errors import WeightUpdateError
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.protocol.weight_transfer import HostBuffer, check_dtype
from tokenshard.weights.buffers import from_array, pack

_MAX_NESTING = 32  # so that a list which holds itself is refused
_NOT_PAIRS = str | np.ndarray | torch.Tensor | RequestHandle  # although they can be iterated


def host_buffers(source: Any, timeout: float) -> Iterator[HostBuffer]:
    """Each buffer is valid until the next is asked for."""
    pairs = _pairs(source, timeout, _MAX_NESTING)
    tensors = ((name, _as_tensor(name, value)) for name, value in pairs)
    for layout, data in pack(tensors, torch.device("cpu")):
        yield HostBuffer(layout, data.numpy())


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, np.ndarray):
        raise WeightUpdateError(f"{name} is a {type(value).__name__}, not a tensor")
    dtype = getattr(torch, check_dtype(name, value.dtype))
    return from_array(np.ascontiguousarray(value).view(f"i{value.itemsize}")).view(dtype)


def _pairs(source: Any, timeout: float, levels: int) -> Iterator[tuple[str, Any]]:
    source = _fetched(source, timeout)
    if isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], str):
        yield source[0], _fetched(source[1], timeout)
    elif levels and isinstance(source, Iterable) and not isinstance(source, _NOT_PAIRS):
        for item in source.items() if isinstance(source, Mapping) else source:
            yield from _pairs(item, timeout, levels - 1)
    else:
        raise WeightUpdateError(f"expected (name, tensor) pairs, got a {type(source).__name__}")


def _fetched(value: Any, timeout: float) -> Any:
    ray = sys.modules.get("ray")  # whoever has a reference has imported it
    if ray is None or not isinstance(value, ray.ObjectRef):
        return value
    try:
        return ray.get(value, timeout=timeout)
    except ray.exceptions.RayError as error:
        raise WeightUpdateError(f"cannot fetch weights from Ray: {error}") from error
