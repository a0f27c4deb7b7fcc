"""A rank's slices of the checkpoint, as the layers use them. Each can be filled, read and freed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from tokenshard.kernels.interface import GatedExperts, GroupedLinear, Layer, Linear, Routes
from tokenshard.kernels.quantised import QuantisedWeight, Weight, layout_of
from tokenshard.kernels.rounding import Rounding

Roundings = tuple[Rounding | None, ...]
"""How the layer of each of a parameter's parts rounds its inputs."""


class RoundedWeight(NamedTuple):
    """A weight whose layer rounds its inputs. The two are loaded, replaced and saved together."""

    weight: Weight
    rounding: Rounding

    def clone(self) -> Self:
        return self._replace(weight=self.weight.clone())


Value = Weight | RoundedWeight


def pair(weight: Weight, rounding: Rounding | None) -> Value:
    return RoundedWeight(weight, rounding) if rounding else weight


def unpair(value: Value) -> tuple[Weight, Rounding | None]:
    return value if isinstance(value, RoundedWeight) else (value, None)


def map_tensors(value: Value, change: Callable[[Any], Any]) -> Value:
    weight, rounding = unpair(value)
    changed = weight.map(change) if isinstance(weight, QuantisedWeight) else change(weight)
    return pair(changed, rounding)


class TensorSlice(NamedTuple):
    """A slice of a checkpoint's tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], *index: slice) -> "TensorSlice":
        padded = *index, *[slice(None)] * (len(shape) - len(index))
        return cls(name, shape, tuple(range(n)[i] for n, i in zip(shape, padded, strict=True)))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(r.start, r.stop) for r in self.ranges)


class Vector:
    """Small float32 weights, such as norms and biases, which are not worth releasing.

    `tensor` holds each value plus `shift`. Its first axis lies innermost in memory.
    """

    def __init__(self, parts: Sequence[TensorSlice], device: torch.device, shift: int = 0) -> None:
        self.parts, self.shift = tuple(parts), shift
        size, rest = sum(len(part.ranges[0]) for part in parts), map(len, parts[0].ranges[1:])
        self.tensor = torch.zeros(*rest, size, dtype=torch.float32, device=device).movedim(-1, 0)
        # Subtracting the shift again would round, so `read` uses an unshifted copy.
        self._value = self.tensor.clone() if shift else self.tensor

    def fill(self, value: Tensor) -> bool:
        self._value.copy_(value)
        if self.shift:
            torch.add(self._value, self.shift, out=self.tensor)
        return True

    def read(self) -> Tensor:
        return self._value.clone(memory_format=torch.contiguous_format)

    def release(self) -> None:
        pass


class Table:
    """Rows that are looked up by token id."""

    def __init__(self, part: TensorSlice) -> None:
        self.parts: tuple[TensorSlice, ...] = (part,)
        self._rows: Tensor | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        return self.read().index_select(0, ids)

    def fill(self, value: Tensor) -> bool:
        if self._rows is not None and self._rows.dtype == value.dtype:
            self._rows.copy_(value)
            return True
        self._rows = value if value.is_cuda else value.clone()
        return False

    def read(self) -> Tensor:
        assert self._rows is not None, "the weights are not on the device"
        return self._rows

    def release(self) -> None:
        self._rows = None


class Matrix:
    """The weight of a product, in the layout that `prepare` gives it.

    `prepare` gets a quantised weight as such if it `takes_quantised`, and otherwise as floats.
    `check` raises ValueError for roundings that `prepare` could not apply.
    """

    def __init__(
        self,
        parts: Sequence[TensorSlice],
        prepare: Callable[[Any, Roundings], Linear | GroupedLinear],
        check: Callable[[Roundings], None] = lambda roundings: None,
        takes_quantised: bool = False,
    ) -> None:
        self.parts, self.prepare, self.check = tuple(parts), prepare, check
        self._linear: Linear | GroupedLinear | None = None
        self.takes_quantised = takes_quantised
        # These three describe the last value filled in.
        self.layout: object = None
        self.roundings: Roundings = (None,) * len(parts)
        self.nbytes = 0

    def __call__(self, x: Tensor, *routes: Routes) -> Tensor:
        """The experts' products also take the rows' routes."""
        assert self._linear is not None, "the weights are not on the device"
        return self._linear(x, *routes)

    def silu_mul(self, x: Tensor) -> Tensor:
        assert self._linear is not None, "the weights are not on the device"
        return cast(Linear, self._linear).silu_mul(x)

    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        assert self._linear is not None, "the weights are not on the device"
        return cast(GatedExperts, self._linear).unfused(x, routes)

    def fill(self, value: Weight, roundings: Roundings) -> bool:
        is_alike = self.layout == layout_of(value) and self.roundings == roundings
        if self._linear is not None and is_alike:
            self._linear.fill(value)
            return True
        self._linear = self.prepare(value, roundings)
        self.layout, self.roundings, self.nbytes = layout_of(value), roundings, value.nbytes
        return False

    def read(self) -> Weight:
        assert self._linear is not None, "the weights are not on the device"
        return self._linear.unpack()

    def release(self) -> None:
        self._linear = None


class HeadMatrices:
    """Latent attention's `kv_b_proj`, as the matrices that give each head's key and value.

    The key half is used transposed, so a quantised weight is widened as it loads.
    """

    def __init__(
        self, part: TensorSlice, key_dim: int, value_dim: int, rounder: Callable[[Rounding], Layer]
    ) -> None:
        self.parts: tuple[TensorSlice, ...] = (part,)
        self.roundings: Roundings = (None,)
        self._rounder = rounder
        self.round_inputs: Layer | None = None
        self.dims, self._dtype = [key_dim, value_dim], torch.float32
        self._halves: list[Tensor] = []

    @property
    def keys(self) -> Tensor:
        """[heads, key_dim, latent]: turns a query into one that meets the latents."""
        return self._halves[0]

    @property
    def values(self) -> Tensor:
        """[heads, latent, value_dim]."""
        return self._halves[1]

    def fill(self, value: Tensor, roundings: Roundings) -> bool:
        keys, values = value.unflatten(0, (-1, sum(self.dims))).split(self.dims, dim=1)
        given, in_place = (keys, values.transpose(1, 2)), bool(self._halves)
        if not in_place:
            dtype = value.dtype if value.is_cuda else torch.float32  # that of the activations
            self._halves = [value.new_empty(half.shape, dtype=dtype) for half in given]
        for target, half in zip(self._halves, given, strict=True):
            target.copy_(half)
        self._dtype = value.dtype
        if roundings == self.roundings:
            return in_place
        self.roundings = roundings
        self.round_inputs = self._rounder(roundings[0]) if roundings[0] else None
        return False

    def read(self) -> Tensor:
        joined = torch.cat([self.keys, self.values.transpose(1, 2)], dim=1)
        return joined.flatten(0, 1).to(self._dtype)

    def release(self) -> None:
        self._halves = []


Parameter = Vector | Table | Matrix | HeadMatrices
"""A weight that consists of its `parts`, joined along their first axis.

`fill` takes a value, and says whether it went into the memory of the last one. It does unless the
parameter was empty, or had another dtype, format or rounding. A value on the host may be someone's
backup, so it is copied and never written over.
"""
