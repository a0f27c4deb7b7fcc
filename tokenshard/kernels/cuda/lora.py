"""Adapters' terms, as two grouped products with one tiling each.

`A @ x` has few outputs, so its depth is cut into segments to fill the GPU. As in the linear layer,
the input width alone decides them. The product with B adds the segments in order as it loads them.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.experts import find_tile, sum_choices
from tokenshard.kernels.cuda.routing import group_choices
from tokenshard.kernels.cuda.runtime import dot
from tokenshard.kernels.interface import Routes
from tokenshard.kernels.lora import AdapterGroups, Factors, LowRank, LowRankShape, Product
from tokenshard.utils import cdiv

TILE_ROWS, TILE_RANK, TILE_COLUMNS = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)
TILE_CHOICES, STEP = tl.constexpr(1024), tl.constexpr(runtime.BLOCK_UNIT)
MIN_SEGMENT, MAX_SEGMENTS = 512, 8


@runtime.kernel()
def _find_groups(
    keys: tl.tensor,  # int32 [choices], as is `experts` unless it is None
    sequences: tl.tensor,
    adapters: tl.tensor,
    experts: tl.tensor,
    choices: tl.int32,
    K: tl.constexpr,
    MATRICES: tl.constexpr,
    UNADAPTED: tl.constexpr,
) -> None:
    choice = tl.program_id(0) * TILE_CHOICES + tl.arange(0, TILE_CHOICES)
    inside = choice < choices
    slot = tl.load(adapters + tl.load(sequences + choice // K, inside, 0), inside, 0)
    matrix = choice % K if experts is None else tl.load(experts + choice, inside, 0)
    tl.store(keys + choice, tl.where(slot >= 0, slot * MATRICES + matrix, UNADAPTED), inside)


@runtime.kernel("x", "a", "low")
def _shrink(
    x: tl.tensor,  # [blocks, x_rows, block_units * BLOCK_UNIT], or token ids if LOOKS_UP
    a: tl.tensor,  # [GROUPS, PARTS, RANK, INPUTS]
    low: tl.tensor,  # float32 [choices, segments, PARTS, RANK]
    order: tl.tensor,
    ends: tl.tensor,
    ranks: tl.tensor,  # int32 [slots, PARTS]
    x_rows: tl.int32,
    block_units: tl.int32,
    BLOCK_UNIT: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    LOOKS_UP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    MATRICES: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    own, start, end = find_tile(ends, tl.program_id(0), GROUPS, TILE_GROUPS, TILE_ROWS)
    first, segment = tl.program_id(1) * TILE_RANK, tl.program_id(2)
    if (start >= end) | (first % RANK >= tl.load(ranks + own // MATRICES * PARTS + first // RANK)):
        return
    place = start + tl.arange(0, TILE_ROWS)[None, :]
    choice = tl.load(order + place, place < end, 0).to(tl.int64)
    column = first + tl.arange(0, TILE_RANK)[:, None]
    a += (own * PARTS * RANK + column).to(tl.int64) * INPUTS
    if LOOKS_UP:
        total = tl.load(a + tl.load(x + choice, place < end, 0)).to(tl.float32)
    else:
        block = block_units * BLOCK_UNIT
        x += choice // CHOICES_PER_ROW * block
        total = tl.zeros((TILE_RANK, TILE_ROWS), tl.float32)
        for step in range(0, SEGMENT, STEP):
            origin = segment * SEGMENT + step
            k = origin + tl.arange(0, STEP)
            skipped = (origin // block * (x_rows - 1)).to(tl.int64) * block
            right = tl.load(x + skipped + k[:, None], (place < end) & (k[:, None] < INPUTS), 0.0)
            total = dot(tl.load(a + k[None, :], k[None, :] < INPUTS, 0.0), right, total)
    low += (choice * tl.num_programs(2) + segment) * PARTS * RANK + column
    tl.store(low, total, place < end)


@runtime.kernel("y", "low", "b")
def _expand(
    y: tl.tensor,  # [rows, K * outputs]
    low: tl.tensor,
    b: tl.tensor,  # [GROUPS, outputs, RANK]
    order: tl.tensor,
    ends: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,  # float32 [slots, PARTS]
    first_columns: tl.tensor,  # int32 [PARTS + 1]
    K: tl.constexpr,
    SEGMENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    MATRICES: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:
    own, start, end = find_tile(ends, tl.program_id(0), GROUPS, TILE_GROUPS, TILE_ROWS)
    part = tl.program_id(2)
    origin, outputs = tl.load(first_columns + part), tl.load(first_columns + PARTS)
    width = tl.load(first_columns + part + 1) - origin
    rank = tl.load(ranks + own // MATRICES * PARTS + part)
    if (start >= end) | (rank == 0) | (tl.program_id(1) * TILE_COLUMNS >= width):
        return
    place = start + tl.arange(0, TILE_ROWS)[None, :]
    choice = tl.load(order + place, place < end, 0).to(tl.int64)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    low += (choice * SEGMENTS * PARTS + part) * RANK
    b += (own.to(tl.int64) * outputs + origin + column) * RANK
    total = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for step in range(0, rank, TILE_RANK):
        k = step + tl.arange(0, TILE_RANK)
        right = tl.zeros((TILE_RANK, TILE_ROWS), tl.float32)
        for segment in tl.static_range(SEGMENTS):
            right += tl.load(low + segment * PARTS * RANK + k[:, None], place < end, 0.0)
        left = tl.load(b + k[None, :], column < width, 0.0)
        total = dot(left, right.to(left.dtype), total)
    total *= tl.load(scales + own // MATRICES * PARTS + part)
    y += (choice // K * outputs + origin) * K + choice % K * width + column
    inside = (place < end) & (column < width)
    tl.store(y, tl.load(y, inside).to(tl.float32) + total, inside)


def group_by_adapter(
    sequences: Tensor, adapters: Tensor, slots: int, matrices: int = 1, routes: Routes | None = None
) -> AdapterGroups:
    k = routes.experts.shape[1] if routes else matrices
    keys = adapters.new_empty(len(sequences), k)
    runtime.launch(
        _find_groups,
        (cdiv(keys.numel(), TILE_CHOICES.value),),
        keys,
        sequences,
        adapters,
        routes.experts if routes else None,
        keys.numel(),
        K=k,
        MATRICES=matrices,
        UNADAPTED=slots * matrices,
    )
    return AdapterGroups(
        *group_choices(keys, slots * matrices), k, routes.weights if routes else None
    )


def prepare_low_rank(
    shape: LowRankShape, slots: int, rank: int, dtype: torch.dtype, device: torch.device
) -> LowRank:
    return _TiledLowRank(shape, slots, rank, dtype, device)


class _TiledLowRank:
    def __init__(
        self, shape: LowRankShape, slots: int, rank: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape, parts, matrices = shape, len(shape.widths), shape.matrices
        self._rank = rank = cdiv(rank, TILE_RANK.value) * TILE_RANK.value
        self._a = torch.empty(
            slots, matrices, parts, rank, shape.inputs, dtype=dtype, device=device
        )
        self._b = self._a.new_empty(slots, matrices, sum(shape.widths), rank)
        self._ranks = self._a.new_zeros(slots, parts, dtype=torch.int32)
        self._scales = self._a.new_zeros(slots, parts, dtype=torch.float32)
        columns = [0, *itertools.accumulate(shape.widths)]
        self._columns = torch.tensor(columns, dtype=torch.int32, device=device)
        self._looks_up = shape.product is Product.EMBEDDING
        depth = 1 if self._looks_up else max(shape.inputs, 1)
        self._segments = min(cdiv(depth, MIN_SEGMENT), MAX_SEGMENTS)
        self._segment = cdiv(depth, self._segments * STEP.value) * STEP.value
        self._groups = slots * matrices
        self._constants = {
            "GROUPS": self._groups,
            "TILE_GROUPS": triton.next_power_of_2(self._groups),
            "MATRICES": matrices,
            "PARTS": parts,
            "RANK": rank,
        }

    def fill(self, slot: int, parts: Sequence[Factors | None]) -> None:
        rooms = self._b[slot].split(self._shape.widths, dim=1)
        for part, (factors, b) in enumerate(zip(parts, rooms, strict=True)):
            rank = factors.a.shape[1] if factors else 0
            self._ranks[slot, part].fill_(rank)
            if factors:
                self._scales[slot, part].fill_(factors.scale)
                self._a[slot, :, part].zero_()[:, :rank].copy_(factors.a.detach())
                b.zero_()[:, :, :rank].copy_(factors.b.detach())

    def __call__(self, y: Tensor, x: Tensor, groups: AdapterGroups) -> Tensor:
        if self._shape.product is not Product.EXPERTS_DOWN or groups.weights is None:
            return self._add(runtime.align(y), x, groups)
        terms = self._add(y.new_zeros(len(y), groups.k * y.shape[1]), x, groups)
        return y.add_(sum_choices(terms, groups.weights))

    def _add(self, y: Tensor, x: Tensor, groups: AdapterGroups) -> Tensor:
        shape, choices, parts = self._shape, len(y) * groups.k, len(self._shape.widths)
        most_padding = min(self._groups, choices) * (TILE_ROWS.value - 1)
        tiles = (choices + most_padding) // TILE_ROWS.value
        low = y.new_empty(choices, self._segments, parts, self._rank, dtype=torch.float32)
        per_row = 1 if shape.choices_share_input else groups.k
        block_unit = runtime.block_unit(shape.inputs)
        grouping = groups.order, groups.ends, self._ranks
        runtime.launch(
            _shrink,
            (tiles, parts * self._rank // TILE_RANK.value, self._segments),
            runtime.align(x),
            self._a,
            low,
            *grouping,
            len(y) * per_row,
            x.shape[-1] // per_row // block_unit,
            BLOCK_UNIT=block_unit,
            INPUTS=shape.inputs,
            SEGMENT=self._segment,
            CHOICES_PER_ROW=groups.k // per_row,
            LOOKS_UP=self._looks_up,
            **self._constants,
            num_warps=2,
        )
        runtime.launch(
            _expand,
            (tiles, cdiv(max(shape.widths), TILE_COLUMNS.value), parts),
            y,
            low,
            self._b,
            *grouping,
            self._scales,
            self._columns,
            K=groups.k,
            SEGMENTS=self._segments,
            **self._constants,
        )
        return y
