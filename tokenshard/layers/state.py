"""One rank's memory for a kind of state. The driver decides who uses which block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.transfer import upload
from tokenshard.protocol.states import Paged, StateSpec
from tokenshard.utils import cdiv


class Field(NamedTuple):
    """One tensor of a layer's state, for one block or entry."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class StatePool:
    """The blocks of all layers of one kind, which share a block table.

    A recurrent state counts as one block, so its table has a single column.
    """

    def __init__(
        self, spec: StateSpec, slots: int, max_length: int, block_size: int, device: torch.device
    ) -> None:
        """Tables for `slots` sequences of up to `max_length` positions. `resize` adds blocks."""
        self.spec, self.block_size, self._device = spec, block_size, device
        columns = cdiv(max_length, block_size) if isinstance(spec, Paged) else 1
        # One more slot belongs to the rows that pad a step, which write to a block of their own.
        self.block_tables = torch.zeros(slots + 1, columns, dtype=torch.int32, device=device)
        self.fields: list[Tensor] = []  # such as keys and values, each [layers, blocks + 1, ...]
        self._layers: list[tuple[Field, ...]] = []
        self._views: list[tuple[Tensor, ...]] = []

    def add_layer(self, *fields: Field) -> int:
        """Enlist a layer whose state has these fields, and return its index."""
        if self._layers and fields != self._layers[0]:
            raise ValueError(f"layers of one pool have blocks of {self._layers[0]} and of {fields}")
        self._layers.append(fields)
        return len(self._layers) - 1

    @property
    def block_bytes(self) -> int:
        return sum(math.prod(f.shape) * f.dtype.itemsize for layer in self._layers for f in layer)

    def resize(self, blocks: int) -> None:
        """Drop the contents, and hold this many blocks."""
        self.fields, self._views = [], []
        if blocks:
            leading = len(self._layers), blocks + 1
            self.fields = [
                torch.empty(*leading, *shape, dtype=dtype, device=self._device)
                for shape, dtype in self._layers[0]
            ]
            self.block_tables[-1].fill_(blocks)
        self._views = list(zip(*self.fields, strict=True))

    def layer(self, index: int) -> tuple[Tensor, ...]:
        """One layer's fields, each [blocks + 1, ...]."""
        return self._views[index]

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy blocks, from the first of each pair to the second."""
        if isinstance(self.spec, Paged):
            sources, targets = upload(np.transpose(pairs), np.int64, self._device)
            for field in self.fields:
                field.index_copy_(1, targets, field.index_select(1, sources))
            return
        # Recurrent states are too large to gather, so they are copied one by one. The order
        # matters: one sequence may read a snapshot whose entry the next copy overwrites.
        for source, target in pairs:
            for field in self.fields if source != target else ():
                field[:, target].copy_(field[:, source])
