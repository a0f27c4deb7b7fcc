"""Builds one rank's layers. This is the only place that knows how a model is split.

Every projection is split by output columns, and ranks join their parts by all-gather. Nothing is
added across the wire, so each value is computed whole on one rank, with the same bits at any size.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.collectives.columns import gather_columns, span, split
from tokenshard.collectives.group import Group
from tokenshard.kernels.interface import Heads, Kernels, Linear
from tokenshard.workers.checkpoint import Checkpoint

Norm = Callable[[Tensor, Tensor], Tensor]
"""Adds its first argument to its second, the residual stream, and returns the norm of that."""


class Columns(NamedTuple):
    """The outputs that this rank computes, of the projection called `name`."""

    name: str
    total: int
    mine: slice


class Layers:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        group: Group,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.kernels = kernels
        self.device = device
        self._checkpoint = checkpoint
        self._group = group
        self._dtype = dtype
        self._loaded: dict[tuple[str, range, range], Tensor] = {}

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._checkpoint

    def split(self, total: int) -> list[int]:
        return split(total, self._group.size)

    def columns(self, name: str, total: int) -> Columns:
        return Columns(name, total, span(self.split(total), self._group.rank))

    def vector(self, name: str, size: int, part: slice = slice(None)) -> Tensor:
        return self._checkpoint.read(name, (size,), (part,)).to(self.device, torch.float32)

    def norm(self, name: str, size: int, eps: float) -> Norm:
        weight = self.vector(f"{name}.weight", size)
        return functools.partial(self.kernels.add_rms_norm, weight=weight, eps=eps)

    def embedding(self, name: str, vocab: int, hidden: int) -> Callable[[Tensor], Tensor]:
        group, dtype, widths = self._group, self._dtype, self.split(hidden)
        table = self._matrix(name, (vocab, hidden), slice(None), span(widths, group.rank))
        return lambda ids: gather_columns(group, table.index_select(0, ids).to(dtype), widths)

    def head(self, name: str, vocab: int, hidden: int) -> Linear:
        """This rank's slice of the float32 logits."""
        weight = self._matrix(name, (vocab, hidden), self.columns(name, vocab).mine)
        return self.kernels.prepare_linear(weight, None, torch.float32)

    def fan_out(self, parts: Sequence[Columns], inputs: int, bias: bool) -> Linear:
        """Several projections of a whole input as one, giving this rank's columns of each."""
        shapes = [(f"{part.name}.weight", (part.total, inputs), (part.mine,)) for part in parts]
        weight = self._place(torch.cat([self._checkpoint.read(*shape) for shape in shapes]))
        offsets = None
        if bias:
            offsets = torch.cat([self.vector(f"{p.name}.bias", p.total, p.mine) for p in parts])
        return self.kernels.prepare_linear(weight, offsets, self._dtype)

    def fan_in(self, name: str, widths: Sequence[int], outputs: int, bias: bool) -> Linear:
        """A projection of an input that the ranks hold `widths` columns of, to a whole output."""
        group, output_widths = self._group, self.split(outputs)
        linear = self.fan_out([self.columns(name, outputs)], sum(widths), bias)
        if group.size == 1:
            return linear
        return lambda x: gather_columns(
            group, linear(gather_columns(group, x, widths)), output_widths
        )

    def heads(self, queries: int, kv: int, dim: int) -> tuple[Heads, slice, slice]:
        """This rank's heads, and their columns in the query and in the key or value projection.

        A KV head whose queries lie on several ranks is computed on each of them.
        """
        mine, group = span(self.split(queries), self._group.rank), queries // kv
        first_kv, end_kv = mine.start // group, -(-mine.stop // group)
        heads = Heads(mine.stop - mine.start, end_kv - first_kv, dim, group, mine.start % group)
        return heads, slice(mine.start * dim, mine.stop * dim), slice(first_kv * dim, end_kv * dim)

    def _matrix(
        self, name: str, shape: tuple[int, int], rows: slice, columns: slice = slice(None)
    ) -> Tensor:
        """Loaded once, so that on one rank a tied head and embedding share their memory."""
        key = name, range(shape[0])[rows], range(shape[1])[columns]
        if key not in self._loaded:
            weight = self._checkpoint.read(f"{name}.weight", shape, (rows, columns))
            self._loaded[key] = self._place(weight)
        return self._loaded[key]

    def _place(self, weight: Tensor) -> Tensor:
        # CPU kernels widen weights in registers, which is lossless and halves the memory read.
        return weight if self.device.type == "cpu" else weight.to(self.device, self._dtype)
