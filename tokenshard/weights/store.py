"""Loads a rank's parameters, and replaces them all or not at all.

An update is checked and staged wherever it arrives, as far as a GPU has room.
Committing writes each parameter into the memory that it already has, so a recorded forward pass
stays valid. Only a parameter whose dtype or format changes has to move.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenshard.api.errors import ConfigError, WeightUpdateError
from tokenshard.api.validation import suggestion
from tokenshard.kernels.quantised import QuantisedWeight, Weight, as_floats, layout_of
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights import cache_scales, on_load
from tokenshard.weights.checkpoint import Checkpoint
from tokenshard.weights.mapper import PLAIN, Location, WeightsMapper
from tokenshard.weights.parameters import (
    HeadMatrices,
    Matrix,
    Parameter,
    Roundings,
    TensorSlice,
    Value,
    map_tensors,
    pair,
    unpair,
)
from tokenshard.weights.staging import Arrival, Exported, Staging


class Weights:
    def __init__(
        self,
        parameters: Sequence[Parameter],
        aliases: Mapping[str, str],
        device: torch.device,
        dtype: torch.dtype,
        mapper: WeightsMapper = PLAIN,
        rounds_inputs: bool = True,
        quantization: str | None = None,
    ) -> None:
        """`aliases` maps the second name of a tied tensor to its first. Nothing is loaded yet.

        With `rounds_inputs`, a checkpoint's layers round their inputs as it says. `quantization`
        may name a scheme that floats are rounded to, unless a quantised checkpoint holds them.
        """
        self._parameters, self._aliases, self.mapper = parameters, aliases, mapper
        self._device, self._dtype, self._rounds_inputs = device, dtype, rounds_inputs
        self._encoding = on_load.ENCODINGS.get(quantization or "")
        self._parts: dict[str, set[TensorSlice]] = {}
        for parameter in parameters:
            for part in parameter.parts:
                self._parts.setdefault(part.name, set()).add(part)
        self._staging = Staging(dtype, tied=set(aliases.values()))
        # The weights while they are parked on the host. It is None while the device holds them, and
        # empty if nobody does.
        self._parked: dict[TensorSlice, Value] | None = {}

    @property
    def on_device(self) -> bool:
        return self._parked is None

    @functools.cached_property
    def _contents(self) -> dict[str, dict[tuple[int, ...], dict[TensorSlice, Location]]]:
        """This rank's slices in each tensor that an update may bring, by its name and shape."""
        contents: dict[str, dict[tuple[int, ...], dict[TensorSlice, Location]]] = {}
        for part in itertools.chain(*self._parts.values()):
            for location in self.mapper.locations(part):
                shapes = contents.setdefault(location.name, {})
                shapes.setdefault(self.mapper.stored_shape(location), {}).setdefault(part, location)
        return contents

    def load(self, checkpoint: Checkpoint) -> None:
        """Read the first weights straight to the device, with no staging."""
        # A parameter copies any value that is on the host.
        self._fill(self._parameters, lambda part: self._read(checkpoint, part, copy=False))
        self._parked = None
        checkpoint.check_all_read(self._aliases)

    def stage_checkpoint(self, checkpoint: Checkpoint) -> None:
        parts = (part for parts in self._parts.values() for part in parts)
        self._staging.add(
            (Arrival(p.name, p, self._read(checkpoint, p, copy=True)) for p in parts), copy=False
        )
        checkpoint.check_all_read(self._aliases)

    def offer_gpu_memory(self, size: int) -> None:
        """Let the open update keep up to this many bytes of what arrives on the GPU there."""
        if self._staging.gpu_bytes is None and self.on_device:  # Asleep, the GPU is for others.
            self._staging.gpu_bytes = size

    def stage_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Keep a copy of this rank's slices of whole tensors, which stay unchanged meanwhile."""
        arrivals = (each for name, tensor in tensors for each in self._slices(name, tensor))
        self._staging.add(arrivals, copy=True)

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank's slices of a whole tensor are those it has, in the coarser dtype."""
        own_name = self._own_name(name) or ""
        parts = self._parts.get(self._aliases.get(own_name, own_name), set())
        held = dict(self._parked or {})
        for parameter in self._parameters if self.on_device else ():
            held |= _export(parameter) if parts.intersection(parameter.parts) else {}
        if not parts or any(part not in held or part.shape != tensor.shape for part in parts):
            return False
        pairs = [(as_floats(unpair(held[part])[0]), tensor[part.slices].cpu()) for part in parts]
        return all(
            torch.equal(own.to(new.dtype), new.to(own.dtype).to(new.dtype)) for own, new in pairs
        )

    def stage_current(self) -> None:
        """Stage the present value of each slice that is not staged, so that it can be exported."""
        held = self._parked or {}
        for parameter in self._parameters:
            if missing := set(parameter.parts) - self._staged.keys():
                values = _export(parameter) if self.on_device else held
                # On the CPU, an exported value may be a view of the parameter itself.
                self._staged.update({part: values[part].clone() for part in missing})

    def check_staged(self) -> None:
        """An update may name only some tensors, if this rank still has the others."""
        if not self._staged:
            raise WeightUpdateError("the update holds no tensors")
        holds_no_weights = self._parked == {}
        if holds_no_weights:
            missing = [name for name, parts in self._parts.items() if parts - self._staged.keys()]
            if missing:
                raise WeightUpdateError(
                    f"the engine holds no weights, so it needs every tensor; {len(missing)} are "
                    f"missing, such as {missing[0]}"
                )
        known = (self._parked or {}) | self._staged
        for matrix in (p for p in self._parameters if isinstance(p, Matrix)):
            now = zip(matrix.parts, matrix.roundings, strict=True)
            roundings = tuple(unpair(known[part])[1] if part in known else own for part, own in now)
            _check_roundings(matrix, roundings, WeightUpdateError)

    def check_room(self, free_bytes: int) -> None:
        """Floats that replace quantised weights take more of the device than those did."""
        if not self.on_device:
            return  # Waking refuses weights that do not fit.
        matrices = [p for p in self._parameters if isinstance(p, Matrix)]
        growth = {m: self._growth(m) for m in matrices if not isinstance(m.layout, torch.dtype)}
        needed, free_bytes = sum(growth.values()), max(free_bytes, 0)
        if needed > free_bytes:
            parts = max(growth, key=growth.__getitem__).parts
            name = next(part.name for part in parts if part in self._staged)
            raise WeightUpdateError(
                f"the update replaces quantised weights, such as {name}, with ones that need "
                f"{needed / 2**20:,.1f} MiB more, but {self._device} has {free_bytes / 2**20:,.1f} "
                "MiB free; send a folder in the model's own format, or use a smaller KV cache"
            )

    def changes_cache_scales(self) -> bool:
        """Whether what is staged gives the KV cache other static scales than it has."""
        scales = (p for p in self._parameters if cache_scales.is_one_of(p.parts[0].name))
        return any(
            not torch.equal(as_floats(unpair(self._staged[part])[0]).float().cpu(), held)
            for parameter in scales
            for part, held in _export(parameter).items()
            if part in self._staged and isinstance(held, Tensor)
        )

    def names(self) -> list[str]:
        return list(self._parts)

    def staged_bytes(self) -> dict[str, int]:
        """The size of what is staged of each tensor, in the order of arrival."""
        sizes = Counter[str]()
        for part, value in self._staged.items():
            sizes[part.name] += unpair(value)[0].nbytes
        return sizes

    def export_staged(self, names: Iterable[str]) -> Exported:
        parts = (part for name in names for part in self._parts.get(name, ()))
        return self._staging.export(parts)

    def stage_exported(self, part: TensorSlice, value: Any) -> None:
        self._staging.restore(part, value)

    def discard_staged(self) -> None:
        self._staging.take()

    def move_staged_to_host(self) -> None:
        self._staging.move_to_host()

    def commit(self) -> bool:
        """Apply what is staged, and say whether every parameter stayed in its memory.

        Matrices stay in the format that they come in, and on the CPU in their dtype too.
        """
        staged = self._staging.take()
        if self._parked is not None:
            self._parked |= staged
            return True
        touched = [p for p in self._parameters if not staged.keys().isdisjoint(p.parts)]
        for parameter in touched:
            if not staged.keys() >= set(parameter.parts):
                for part, value in _export(parameter).items():
                    staged.setdefault(part, value)
        return self._fill(touched, staged.__getitem__)

    def park(self, keep: bool) -> None:
        """Free the device, and `keep` the weights on the host or drop them."""
        self.move_staged_to_host()
        parked = (self._parked or {}) if keep else {}
        for parameter in self._parameters:  # An `unpark` that ran out of memory has filled some.
            if keep and self.on_device:
                parked |= _export(parameter)
            parameter.release()
        self._parked = parked

    def unpark(self) -> None:
        """Move the weights to the device, if there are any."""
        if self._parked:
            self._fill(self._parameters, self._parked.__getitem__)
            self._parked = None

    @property
    def _staged(self) -> dict[TensorSlice, Value]:
        return self._staging.values

    def _own_name(self, name: str) -> str | None:
        try:
            return self.mapper(name)
        except ValueError as error:
            raise WeightUpdateError(str(error)) from error

    def _slices(self, name: str, tensor: Tensor) -> Iterator[Arrival]:
        """This rank's slices of a whole tensor, which may be views of it."""
        if (own_name := self._own_name(name)) is None:
            return
        shapes = self._contents.get(self._aliases.get(own_name, own_name))
        if shapes is None:
            raise WeightUpdateError(
                f"the model has no tensor {name!r}{suggestion(own_name, self._contents)}"
            )
        expected = next(iter(shapes))
        if cache_scales.is_one_of(own_name):
            try:
                tensor = cache_scales.for_each_head(tensor, *expected)
            except ValueError as error:
                raise WeightUpdateError(f"{name} {error}") from error
        if tensor.shape not in shapes:
            raise WeightUpdateError(
                f"{name} has shape {list(tensor.shape)}, but the model's has {list(expected)}"
            )
        for part, location in shapes[tensor.shape].items():
            if self._quantises(part):
                whole_rows = dataclasses.replace(location, columns=()).of(tensor)
                yield Arrival(name, part, self._quantise(part, whole_rows))
            else:
                yield Arrival(name, part, location.of(tensor))

    def _read(self, checkpoint: Checkpoint, part: TensorSlice, copy: bool) -> Value:
        if self._quantises(part) and not checkpoint.is_quantised:
            rows = checkpoint.read(part.name, part.shape, (part.slices[0], slice(None)))
            return self._quantise(part, rows)
        return checkpoint.read_slice(part, self._rounds_inputs, copy)

    def _quantises(self, part: TensorSlice) -> bool:
        return self._encoding is not None and on_load.is_rounded(part.name, part.shape)

    def _quantise(self, part: TensorSlice, rows: Tensor) -> Value:
        assert self._encoding is not None
        weight = on_load.quantise(rows, part.ranges[1], self._encoding)
        return pair(weight, Rounding(self._encoding) if self._rounds_inputs else None)

    def _growth(self, matrix: Matrix) -> int:
        """How many more bytes a quantised matrix will take once what is staged is committed."""
        staged = [unpair(self._staged[p])[0] if p in self._staged else None for p in matrix.parts]
        layouts = {matrix.layout if value is None else layout_of(value) for value in staged}
        if layouts == {matrix.layout}:
            return 0
        if len(layouts) == 1 and isinstance(staged[0], QuantisedWeight):
            return sum(value.nbytes for value in staged if value is not None) - matrix.nbytes
        count = sum(math.prod(map(len, part.ranges)) for part in matrix.parts)
        return count * self._dtype.itemsize - matrix.nbytes

    @torch.inference_mode()
    def _fill(self, parameters: Sequence[Parameter], read: Callable[[TensorSlice], Value]) -> bool:
        uses = Counter(parameter.parts for parameter in parameters)
        # On one rank, a tied head is the embedding.
        shared: dict[tuple[TensorSlice, ...], tuple[Weight, Roundings]] = {}
        in_place = True
        for parameter in parameters:
            if parameter.parts in shared:
                value, roundings = shared[parameter.parts]
            else:
                weights, roundings = zip(*(unpair(read(p)) for p in parameter.parts), strict=True)
                value = _join([self._place(weight) for weight in weights])
            if uses[parameter.parts] > 1:
                shared[parameter.parts] = value, roundings
            if isinstance(parameter, Matrix):
                _check_roundings(parameter, roundings, ConfigError)
                value = value if parameter.takes_quantised else _widen(value)
                in_place &= parameter.fill(value, roundings)
            elif isinstance(parameter, HeadMatrices):
                in_place &= parameter.fill(_widen(value), roundings)
            else:
                in_place &= parameter.fill(_widen(value))
        return in_place

    def _place(self, value: Weight) -> Weight:
        # CPU kernels widen weights in registers, which is lossless and halves the memory read.
        if self._device.type == "cpu" or len(value.shape) != 2:
            return value
        return value.to(self._device, self._dtype)


def _join(values: list[Weight]) -> Weight:
    """One product has one format, so parts that differ in theirs are joined as floats."""
    if len(values) == 1:
        return unpair(map_tensors(values[0], _with_own_memory))[0]
    quantised = [value for value in values if isinstance(value, QuantisedWeight)]
    if len(quantised) == len(values) and len({value.layout for value in quantised}) == 1:
        return QuantisedWeight.cat(quantised)
    return torch.cat([_widen(value) for value in values])


def _with_own_memory(tensor: Tensor) -> Tensor:
    """A parameter on a GPU may keep the tensor that it is given, and must not keep a buffer."""
    is_in_a_buffer = tensor.is_cuda and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_in_a_buffer else tensor


def _widen(value: Weight) -> Tensor:
    return value.dequantise().to(value.dtype) if isinstance(value, QuantisedWeight) else value


def _check_roundings(matrix: Matrix, roundings: Roundings, refusal: type[Exception]) -> None:
    try:
        matrix.check(roundings)
    except ValueError as error:
        raise refusal(f"{error}; --no-quantize-activations runs the weights alone") from error


def _export(parameter: Parameter) -> dict[TensorSlice, Value]:
    whole = parameter.read().cpu()
    ends = itertools.accumulate(len(part.ranges[0]) for part in parameter.parts)
    roundings: Roundings = (None,) * len(parameter.parts)
    if isinstance(parameter, Matrix | HeadMatrices):
        roundings = parameter.roundings
    spans = zip(parameter.parts, itertools.pairwise([0, *ends]), roundings, strict=True)
    return {part: pair(whole[start:stop], rounding) for part, (start, stop), rounding in spans}
