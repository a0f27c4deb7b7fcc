"""Turns a trainer's tensors, in any of the forms that an update takes, into messages for ranks."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tokenshard.api.errors import WeightUpdateError
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.protocol.weight_transfer import HostTensor
from tokenshard.weights.host_tensors import to_host

_BUCKET_BYTES = 256 * 2**20  # of tensors on their way at once
_MAX_NESTING = 32  # so that a list which holds itself is refused
_NOT_PAIRS = str | np.ndarray | torch.Tensor | RequestHandle  # although they can be iterated


def buckets(source: Any, timeout: float) -> Iterator[list[HostTensor]]:
    """A bucket is sent before the next tensor is asked for, unless the tensors are all at hand.

    A generator may reuse one buffer for them, as trainers that gather shards do.
    """
    at_hand = isinstance(source, Mapping | list | tuple)
    bucket, size = [], 0
    for name, tensor in _pairs(source, timeout, _MAX_NESTING):
        bucket.append(to_host(name, tensor))
        size += bucket[-1].data.nbytes
        if size >= _BUCKET_BYTES or not at_hand:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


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
