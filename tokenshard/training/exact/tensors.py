"""Finds the engine's weights among a trainer's tensors, at each use, so that none can go stale."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from tokenshard.weights.mapper import Location, WeightsMapper
from tokenshard.weights.parameters import Parameter, TensorSlice

Place = tuple[nn.Module, str]
"""A module and the name of one of its tensors. FSDP swaps the tensor, but not the place."""


class Piece(NamedTuple):
    """Adjacent parts of a parameter, which all lie in the tensor `name`."""

    name: str
    transposed: bool
    is_stack: bool
    rows: slice | Tensor  # of a stack, expert after expert
    columns: tuple[slice, ...]

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if self.transposed else tensor
        tensor = tensor.flatten(0, 1) if self.is_stack else tensor
        tensor, rows = tensor[:, *self.columns], self.rows
        return (
            tensor[rows]
            if isinstance(rows, slice)
            else tensor.index_select(0, rows.to(tensor.device))
        )


class Joined(NamedTuple):
    """A parameter, as the trainer's tensors and the way to cut and join them.

    Operations save the tensors and not their joined copy, which FSDP could not free.
    """

    tensors: list[Tensor]
    pieces: Sequence[Piece]


def join(pieces: Sequence[Piece], *tensors: Tensor) -> Tensor:
    parts = [piece.of(tensor) for piece, tensor in zip(pieces, tensors, strict=True)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class TrainerTensors:
    """A model's parameters and buffers for one forward pass, under the names of a `Location`."""

    def __init__(
        self, model: nn.Module, mapper: WeightsMapper, known: dict[object, list[Piece]]
    ) -> None:
        """`known` keeps, from one pass to the next, where each parameter was found."""
        self.mapper, self._known = mapper, known
        self.places: dict[str, Place] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for key, _ in own_tensors(module) if "lora_" not in path else ():
                if name := mapper(f"{path}.{key}".removeprefix(".")):
                    self.places[name] = module, key
        self._gathered: dict[tuple[Place, bool], Tensor] = {}

    def read(self, place: Place) -> Tensor:
        """The tensor as it is now. FSDP puts a layer's whole tensors in place while it runs."""
        tensor = getattr(*place)
        if not isinstance(tensor, DTensor):
            return tensor
        # This tensor's module has an FSDP group of its own, whose hooks never run.
        if (key := (place, torch.is_grad_enabled())) not in self._gathered:
            self._gathered[key] = gather(tensor)
        return self._gathered[key]

    def pieces(self, parts: Sequence[TensorSlice]) -> list[Piece]:
        """Raises ValueError if the model lacks one of the parts."""
        if (key := (parts[0], parts[-1], len(parts))) not in self._known:
            located = self.mapper.locate(parts, self._shapes)
            runs = itertools.groupby((located[part] for part in parts), _source)
            self._known[key] = [_piece(list(run)) for _, run in runs]
        return self._known[key]

    def joined(self, parts: Sequence[TensorSlice]) -> Joined:
        pieces = self.pieces(parts)
        return Joined([self.read(self.places[piece.name]) for piece in pieces], pieces)

    def is_buffer(self, name: str) -> bool:
        return not isinstance(getattr(*self.places[name]), nn.Parameter)

    def check(self, parameters: Iterable[Parameter]) -> None:
        """Raises ValueError unless the layers can read all that they need and all that trains."""
        names = {piece.name for each in parameters for piece in self.pieces(each.parts)}
        tensors = {name: getattr(*place) for name, place in self.places.items()}
        read = {id(tensors[name]) for name in names}  # A tied tensor has a second name.
        for name, tensor in tensors.items():
            if id(tensor) not in read and tensor.requires_grad:
                raise ValueError(f"{name} is trainable, but no layer of the engine reads it")
            if id(tensor) in read and not (tensor.is_floating_point() and tensor.itemsize > 1):
                raise ValueError(f"{name} is quantised, as {tensor.dtype}; load it as floats")

    @functools.cached_property
    def _shapes(self) -> dict[str, Sequence[int]]:
        return {name: getattr(*place).shape for name, place in self.places.items()}


def own_tensors(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)


def gather(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    # By default each rank would keep its own gradient, and silently miss the others'.
    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)


def _source(location: Location) -> object:
    return location.name, location.columns


def _piece(run: Sequence[Location]) -> Piece:
    """A stack is taken whole: slicing out each expert would fill a whole gradient for each."""
    first = run[0]
    rows = torch.cat([torch.tensor(at.rows) + (at.expert or 0) * at.shape[0] for at in run])
    are_adjacent = bool((rows.diff() == 1).all())
    index = slice(int(rows[0]), int(rows[-1]) + 1) if are_adjacent else rows
    return Piece(first.name, first.transposed, first.expert is not None, index, first.columns)
