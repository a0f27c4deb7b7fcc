"""What a layer needs to know of the rank that it is built on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.collectives.columns import gather_columns, span, split
from tokenshard.collectives.group import ColumnGroup, Group
from tokenshard.kernels.interface import Canvases, Kernels
from tokenshard.layers.adapters import Adapters
from tokenshard.layers.rotary import QueryScaling, Rope, query_scales, rotary_table
from tokenshard.layers.state import StatePool
from tokenshard.protocol.kv_cache import CacheScheme
from tokenshard.weights.parameters import Parameter, TensorSlice, Vector

P = TypeVar("P", bound=Parameter)


@dataclass(frozen=True)
class Context:
    """Families only pass a context on. Layers are built empty, and add their parameters to it."""

    kernels: Kernels
    group: Group
    device: torch.device
    dtype: torch.dtype  # of activations
    model_dtype: torch.dtype  # of weights, and of keys and values unless `kv_cache` says otherwise
    numerics: Numerics
    max_length: int
    pools: Mapping[str, StatePool]
    parameters: list[Parameter] = field(default_factory=list)
    canvases: Canvases | None = None  # of a diffusion model
    routes: Tensor | None = None  # int32 [layers, rows, k]: each step's experts, if they are kept
    dcp_size: int = 1  # how many adjacent ranks split a latent cache between them
    kv_cache: CacheScheme = field(default_factory=CacheScheme)
    adapters: Adapters | None = None  # LoRA adapters, if any may be applied
    tables: dict[Rope | QueryScaling, Tensor] = field(default_factory=dict)  # as they are made

    def add(self, parameter: P) -> P:
        self.parameters.append(parameter)
        return parameter

    def vector(self, name: str, size: int, shift: int = 0) -> Tensor:
        """A float32 weight that every rank holds whole, plus `shift`."""
        return self.add(Vector([TensorSlice.of(name, (size,))], self.device, shift)).tensor

    def own_vector(self, name: str, shape: tuple[int, ...], *rows: slice) -> Tensor:
        """These runs of a small weight's first axis, joined, in float32."""
        return self.add(Vector([TensorSlice.of(name, shape, r) for r in rows], self.device)).tensor

    def rotary_table(self, rope: Rope) -> Tensor:
        """Layers that rotate alike share one table, which is large in a long context."""
        if rope not in self.tables:
            self.tables[rope] = rotary_table(rope, self.max_length).to(self.device)
        return self.tables[rope]

    def query_scales(self, scaling: QueryScaling) -> Tensor:
        if scaling not in self.tables:
            self.tables[scaling] = query_scales(scaling, self.max_length).to(self.device)
        return self.tables[scaling]

    def widths(self, total: int, unit: int = 1) -> list[int]:
        """Each rank's share of `total` columns, in whole units such as heads."""
        return [units * unit for units in split(total // unit, self.group.size)]

    def own_columns(self, total: int, unit: int = 1) -> slice:
        return span(self.widths(total, unit), self.group.rank)

    def all_gather(self, x: Tensor, widths: Sequence[int], runs: int = 1) -> Tensor:
        """From this rank's columns [rows, widths[rank]] to all columns [rows, sum(widths)].

        A row may hold several such `runs` side by side, as one for each of its experts.
        """
        group, width = self.group, runs * sum(widths)
        if group.size == 1:
            return x
        if isinstance(group, ColumnGroup):
            return group.gather_columns(x, widths, runs)

        def gather(x: Tensor) -> Tensor:
            by_run = x.reshape(len(x) * runs, widths[group.rank])
            return gather_columns(group, by_run, widths).view(len(x), width)

        return self.kernels.run_torch(gather, x, width)

    def all_gather_blocks(self, x: Tensor, widths: Sequence[int], runs: int = 1) -> Tensor:
        """Like `all_gather`, but may return the ranks' blocks [ranks, rows, width], not joined.

        That saves a copy. Only norms and projections accept that shape, and they must read it
        before the second all-gather after this one.
        """
        if self.keeps_blocks(widths):
            return self.group.all_gather(x)
        return self.all_gather(x, widths, runs)

    def kept(self, x: Tensor) -> Tensor:
        """`x`, or if it is in the ranks' blocks, a copy that later all-gathers leave alone."""
        return x.clone() if x.ndim == 3 else x

    def joined(self, x: Tensor) -> Tensor:
        """`x`, or if it is in the ranks' blocks, a copy of it as [rows, width]."""
        return torch.cat(x.unbind(), dim=1) if x.ndim == 3 else x

    def keeps_blocks(self, widths: Sequence[int]) -> bool:
        """Whether kernels can read an all-gather of these shares without a copy that joins them."""
        even = len(set(widths)) == 1
        return self.group.size > 1 and even and self.kernels.reads_blocks(widths[0])
