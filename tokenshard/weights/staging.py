"""Where a rank's slices of an update wait until it is committed.

Slices are copied, checked and moved a buffer at a time. So a model of many small tensors costs
few launches, and the host waits for a GPU once for each buffer.
"""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.api.errors import WeightUpdateError
from tokenshard.kernels.quantised import QuantisedWeight, as_floats
from tokenshard.kernels.transfer import to_host
from tokenshard.protocol.weight_transfer import in_buffers
from tokenshard.weights.buffers import from_array
from tokenshard.weights.parameters import TensorSlice, Value, map_tensors, unpair

Exported = dict[TensorSlice, Any]
"""Values with a `_HostArray` in place of each tensor. Ray stores arrays without pickling them."""


class Arrival(NamedTuple):
    name: str  # as the sender gave it
    part: TensorSlice
    value: Value


class _HostArray(NamedTuple):
    dtype: torch.dtype
    data: np.ndarray


class Staging:
    def __init__(self, dtype: torch.dtype, tied: Collection[str]) -> None:
        """Values must fit in `dtype`. `tied` names the tensors that have a second name."""
        self._dtype, self._tied = dtype, tied
        self.values: dict[TensorSlice, Value] = {}
        self.gpu_bytes: int | None = None  # that the update may still take, once it is offered any

    def add(self, arrivals: Iterable[Arrival], copy: bool) -> None:
        """Check these slices and keep them, or a `copy` if their memory is someone else's."""
        for batch in in_buffers(arrivals, lambda arrival: _nbytes(arrival.value)):
            values = [arrival.value for arrival in batch]
            flats = _flatten(values) if copy else [t for v in values for t in _floats(v)]
            self._check_range(batch, flats)
            if copy:
                values = _unflatten([self._keep(flat) for flat in flats], values)
            for arrival, value in zip(batch, values, strict=True):
                self._check_repeat(arrival)
                self.values[arrival.part] = value

    def export(self, parts: Iterable[TensorSlice]) -> Exported:
        """These slices on the host, where no later update will change them."""
        own = {part: self.values[part] for part in parts}
        return {part: map_tensors(value, _as_array) for part, value in _on_host(own).items()}

    def restore(self, part: TensorSlice, exported: Any) -> None:
        """Keep a copy of a value from `export`, with no check. It replaces any staged before."""
        self.values[part] = map_tensors(exported, _from_array)

    def move_to_host(self) -> None:
        self.values, self.gpu_bytes = _on_host(self.values), None

    def take(self) -> dict[TensorSlice, Value]:
        values, self.values, self.gpu_bytes = self.values, {}, None
        return values

    def _keep(self, flat: Tensor) -> Tensor:
        if flat.is_cuda and self.gpu_bytes is not None and flat.nbytes <= self.gpu_bytes:
            self.gpu_bytes -= flat.nbytes
            return flat
        return to_host(flat)

    def _check_range(self, batch: Sequence[Arrival], flats: Sequence[Tensor]) -> None:
        """Each rank checks its own slices, in the dtype that it will use."""
        weights = [unpair(arrival.value)[0] for arrival in batch]
        widened = (w.dequantise() for w in weights if isinstance(w, QuantisedWeight))
        bounds = [*_bounds(flat for flat in flats if flat.is_floating_point()), *_bounds(widened)]
        if not self._fit(bounds):
            pairs = zip(batch, weights, strict=True)
            name = next(a.name for a, w in pairs if not self._fit(_bounds([as_floats(w)])))
            raise WeightUpdateError(f"{name} holds NaN, infinity or a value beyond {self._dtype}")

    def _fit(self, bounds: Sequence[Tensor]) -> bool:
        if not bounds:
            return True
        joined = torch.stack([bound.to(bounds[0].device) for bound in bounds])
        return bool((joined.float().abs() <= torch.finfo(self._dtype).max).all())

    def _check_repeat(self, arrival: Arrival) -> None:
        if (earlier := self.values.get(arrival.part)) is None:
            return
        old, new = (as_floats(unpair(value)[0]).float() for value in (earlier, arrival.value))
        if not torch.equal(old.to(new.device), new):
            is_tied = arrival.part.name in self._tied
            tied = " (the model ties it to another tensor)" if is_tied else ""
            raise WeightUpdateError(f"{arrival.name} was given two different values{tied}")


def _bounds(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [bound for tensor in tensors if tensor.numel() for bound in tensor.aminmax()]


def _on_host(values: dict[TensorSlice, Value]) -> dict[TensorSlice, Value]:
    moved = dict(values)
    on_gpu = [part for part, value in values.items() if unpair(value)[0].is_cuda]
    for parts in in_buffers(on_gpu, lambda part: _nbytes(values[part])):
        batch = [values[part] for part in parts]
        flats = [to_host(flat) for flat in _flatten(batch)]
        moved.update(zip(parts, _unflatten(flats, batch), strict=True))
    return moved


def _flatten(values: Sequence[Value]) -> list[Tensor]:
    """A copy of these values' elements, as one flat tensor for each dtype."""
    by_dtype = collections.defaultdict(list)
    for tensor in _tensors(values):
        by_dtype[tensor.dtype].append(tensor)
    return [_joined(tensors) for tensors in by_dtype.values()]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        with contextlib.suppress(torch.OutOfMemoryError):  # Another process has taken the room.
            return torch.cat([tensor.reshape(-1) for tensor in tensors])
    # Unlike torch, NumPy asks for huge pages. Faulting in small ones takes longer than the copy.
    room = from_array(np.empty(sum(tensor.nbytes for tensor in tensors), np.uint8))
    flats = [tensor.cpu().reshape(-1) for tensor in tensors]
    return torch.cat(flats, out=room.view(tensors[0].dtype))


def _unflatten(flats: Sequence[Tensor], values: Sequence[Value]) -> list[Value]:
    """Values like these, whose tensors are views of what `_flatten` made of them."""
    sizes = collections.defaultdict(list)
    for tensor in _tensors(values):
        sizes[tensor.dtype].append(tensor.numel())
    pieces = {flat.dtype: iter(flat.split(sizes[flat.dtype])) for flat in flats}
    return [map_tensors(v, lambda t: next(pieces[t.dtype]).view(t.shape)) for v in values]


def _tensors(values: Iterable[Value]) -> Iterator[Tensor]:
    for weight, _ in map(unpair, values):
        yield from weight.tensors.values() if isinstance(weight, QuantisedWeight) else [weight]


def _floats(value: Value) -> list[Tensor]:
    weight = unpair(value)[0]
    return [weight] if isinstance(weight, Tensor) else []


def _nbytes(value: Value) -> int:
    return unpair(value)[0].nbytes


def _as_array(tensor: Tensor) -> _HostArray:
    # NumPy has no bfloat16.
    plain = tensor.view(torch.int16) if tensor.itemsize == 2 else tensor
    return _HostArray(tensor.dtype, plain.contiguous().numpy())


def _from_array(array: _HostArray) -> Tensor:
    return from_array(array.data).view(array.dtype).clone()
