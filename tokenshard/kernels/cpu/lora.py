"""Adapters' terms. A and B lie in panels, and meet an adapter's rows tile by tile."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard import utils
from tokenshard.kernels.cpu import memory
from tokenshard.kernels.cpu.bfloat16 import per_word, to_operands
from tokenshard.kernels.cpu.jit import cdiv, helper, share, threads
from tokenshard.kernels.cpu.matmul import FLOAT32, Precision, pack
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.routing import group_choices
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import PANEL_ROWS, PANEL_WIDTH, panel_tile
from tokenshard.kernels.interface import Routes
from tokenshard.kernels.lora import AdapterGroups, Factors, LowRank, LowRankShape, Product

_NO_EXPERTS, _NO_WEIGHTS = np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)


def group_by_adapter(
    sequences: Tensor, adapters: Tensor, slots: int, matrices: int = 1, routes: Routes | None = None
) -> AdapterGroups:
    rows, k = len(sequences), routes.experts.shape[1] if routes else matrices
    keys, unadapted = activations(rows, k).view(torch.int32), slots * matrices
    experts = routes.experts.numpy() if routes else _NO_EXPERTS
    tables = sequences.numpy(), adapters.numpy(), experts
    launch(_find_groups, rows, keys.numpy(), *tables, matrices, unadapted)
    return AdapterGroups(*group_choices(keys, unadapted + 1), k, routes.weights if routes else None)


def prepare_low_rank(
    shape: LowRankShape,
    slots: int,
    rank: int,
    dtype: torch.dtype,
    device: torch.device,
    precision: Precision = FLOAT32,
) -> LowRank:
    return _PackedLowRank(shape, slots, rank, dtype, precision)


class _PackedLowRank:
    """A small step waits for these weights, so a slot's are laid out without gaps.

    The parts' rows of A follow each other, and each panel of B is only as deep as its part's rank.
    """

    def __init__(
        self, shape: LowRankShape, slots: int, rank: int, dtype: torch.dtype, precision: Precision
    ) -> None:
        self._shape, self._dtype, self._precision = shape, dtype, precision
        self._rank, parts = rank, len(shape.widths)
        # Each of these three says where the parts begin, and then where they end.
        self._rows = np.zeros((slots, parts + 1), np.int64)  # of A
        self._columns = np.cumsum([0, *shape.widths])
        self._panels = np.cumsum([0, *map(_whole_panels, shape.widths)]) // PANEL_WIDTH
        self._scales = np.zeros((slots, parts), np.float32)
        self._low_width, groups = _whole_panels(parts * rank), slots * shape.matrices
        if shape.product is Product.EMBEDDING:
            self._a = _room((slots, shape.inputs, rank), np.dtype(np.float32))
        else:
            panels = self._low_width // PANEL_WIDTH
            self._a = self._room_for_steps(groups, panels, self._steps(shape.inputs))
        self._b = self._room_for_steps(groups, int(self._panels[-1]) * self._steps(rank))

    def fill(self, slot: int, parts: Sequence[Factors | None]) -> None:
        own = slice(slot * self._shape.matrices, (slot + 1) * self._shape.matrices)
        self._rows[slot, 1:] = np.cumsum([each.a.shape[1] if each else 0 for each in parts])
        for part, (factors, first_panel) in enumerate(zip(parts, self._panels[:-1], strict=True)):
            if factors:
                self._scales[slot, part] = factors.scale
                b = self._in_whole_panels(factors.b)
                start = first_panel * self._steps(self._rank)
                stop = start + b.shape[1] // PANEL_WIDTH * self._steps(b.shape[2])
                self._pack(b, self._b[own, start:stop])
        if rank := self._rows[slot, -1]:
            a = self._in_whole_panels(torch.cat([each.a for each in parts if each], dim=1))
            if self._shape.product is Product.EMBEDDING:
                self._a[slot, :, :rank] = a[0, :rank].T.numpy()
            else:
                self._pack(a, self._a[own, : a.shape[1] // PANEL_WIDTH])

    def __call__(self, y: Tensor, x: Tensor, groups: AdapterGroups) -> Tensor:
        shape, rows, k = self._shape, len(y), groups.k
        room = activations(rows, k * self._low_width)
        low = room.numpy().reshape(rows * k, self._low_width)
        grouping = groups.order.numpy(), groups.ends.numpy(), self._rows
        if shape.product is Product.EMBEDDING:
            launch(_look_up, rows, low, x.numpy(), self._a, *grouping)
        else:
            sharing = k if shape.choices_share_input else 1
            inputs = x.numpy().reshape(rows * k // sharing, shape.inputs), sharing
            launch(_shrink, rows, low, *inputs, self._a, *grouping, *self._scratch(shape.inputs))
        weights = _NO_WEIGHTS
        if shape.product is Product.EXPERTS_DOWN and groups.weights is not None:
            weights = groups.weights.numpy()
        operands = y.numpy(), low, k, weights, self._b, self._scales, self._columns, self._panels
        launch(_expand, rows, *operands, *grouping, *self._scratch(self._rank))
        return y

    def _steps(self, depth: int) -> int:
        return utils.cdiv(depth, 1 + self._precision.pairs)

    def _room_for_steps(self, *shape: int) -> np.ndarray:
        like = pack(torch.zeros(PANEL_WIDTH, 2), self._precision)
        return _room((*shape, like.shape[2]), like.dtype)

    def _in_whole_panels(self, matrices: Tensor) -> Tensor:
        rounded = matrices.detach().to(self._dtype).float()
        return torch.nn.functional.pad(rounded, (0, 0, 0, -rounded.shape[1] % PANEL_WIDTH))

    def _pack(self, matrices: Tensor, into: np.ndarray) -> None:
        rows = matrices.flatten(0, 1).contiguous()
        if into.flags.c_contiguous:
            pack(rows, self._precision, into)
        else:
            into[...] = pack(rows, self._precision).reshape(into.shape)

    def _scratch(self, depth: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Whether inputs are rounded, and each thread's room for a tile of them and of sums."""
        pairs = self._precision.pairs
        words = (utils.cdiv(self._steps(depth), LANES) | 1) * LANES
        inputs, sums = (
            activations(threads() * PANEL_ROWS, width).numpy().reshape(-1, PANEL_ROWS, width)
            for width in (words, PANEL_WIDTH)
        )
        return int(self._precision.rounds), inputs.view(np.uint32 if pairs else np.float32), sums


def _whole_panels(rows: int) -> int:
    return utils.cdiv(rows, PANEL_WIDTH) * PANEL_WIDTH


def _room(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that is left as it is, for 32-bit elements. A rank of 0 keeps it from being read."""
    return memory.floats(math.prod(shape)).view(dtype).reshape(shape)


@helper
def _find_groups(
    part: int,
    parts: int,
    rows: int,
    keys: np.ndarray,
    sequences: np.ndarray,
    adapters: np.ndarray,
    experts: np.ndarray,
    matrices: int,
    unadapted: int,
) -> None:
    for row in share(rows, part, parts):
        slot = adapters[sequences[row]]
        for i in range(keys.shape[1]):
            matrix = experts[row, i] if len(experts) else i
            keys[row, i] = slot * matrices + matrix if slot >= 0 else unadapted


@helper
def _look_up(
    part: int,
    parts: int,
    rows: int,
    low: np.ndarray,
    tokens: np.ndarray,
    a: np.ndarray,  # [slots, vocab, rank]
    order: np.ndarray,
    ends: np.ndarray,
    first_rows: np.ndarray,
) -> None:
    for slot in range(len(a)):
        own = order[ends[slot - 1] if slot else 0 : ends[slot]]
        for index in share(len(own), part, parts):
            for i in range(first_rows[slot, 1]):
                low[own[index], i] = a[slot, tokens[own[index]], i]


@helper
def _shrink(
    thread: int,
    team: int,
    rows: int,
    low: np.ndarray,  # [choices, the ranks of all parts]
    x: np.ndarray,
    choices_per_input: int,
    a: np.ndarray,  # [groups, panels, ...]
    order: np.ndarray,
    ends: np.ndarray,
    first_rows: np.ndarray,
    rounds: int,
    inputs: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`low = A @ x`. The threads take turns with each panel of each tile of choices."""
    block, sums, turn = inputs[thread], scratch[thread], 0
    matrices = len(a) // len(first_rows)
    for own in range(len(a)):
        members = order[ends[own - 1] if own else 0 : ends[own]]
        tiles = cdiv(len(members), PANEL_ROWS)
        for index in range(tiles):
            tile, is_gathered = share(len(members), index, tiles), False
            choices = members[tile.start : tile.stop]
            for panel in range(cdiv(first_rows[own // matrices, -1], PANEL_WIDTH)):
                turn += 1
                if turn % team != thread:
                    continue
                for i in range(0 if is_gathered else len(choices)):
                    to_operands(block[i], x[choices[i] // choices_per_input], rounds)
                is_gathered = True
                panel_tile(sums, block, a[own, panel], len(choices), (0, 1, a[own, panel]))
                for i in range(len(choices)):
                    for offset in range(0, PANEL_WIDTH, LANES):
                        value = load(sums[i], offset, ALL, 0.0)
                        store(low[choices[i]], panel * PANEL_WIDTH + offset, ALL, value)


@helper
def _expand(
    thread: int,
    team: int,
    rows: int,
    y: np.ndarray,
    low: np.ndarray,
    k: int,
    weights: np.ndarray,  # [rows, k] if a row's choices add to the same columns, or else empty
    b: np.ndarray,  # [groups, steps of all panels of all parts, ...]
    scales: np.ndarray,
    first_columns: np.ndarray,
    first_panels: np.ndarray,
    order: np.ndarray,
    ends: np.ndarray,
    first_rows: np.ndarray,
    rounds: int,
    inputs: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`y += (B @ low) * scale`. A thread keeps its columns, so a row adds by ascending expert."""
    block, sums, mine = inputs[thread], scratch[thread], share(first_panels[-1], thread, team)
    matrices, max_depth = len(b) // len(scales), b.shape[1] // max(1, first_panels[-1])
    for part in range(scales.shape[1]):
        panels = range(max(mine.start, first_panels[part]), min(mine.stop, first_panels[part + 1]))
        width = first_columns[part + 1] - first_columns[part]
        for own in range(len(b) if len(panels) else 0):
            members = order[ends[own - 1] if own else 0 : ends[own]]
            slot = own // matrices
            begin, end = first_rows[slot, part], first_rows[slot, part + 1]
            scale, depth = scales[slot, part], cdiv(end - begin, per_word(block))
            tiles = cdiv(len(members), PANEL_ROWS) if depth else 0
            for index in range(tiles):
                tile = share(len(members), index, tiles)
                choices = members[tile.start : tile.stop]
                for i in range(len(choices)):
                    to_operands(block[i], low[choices[i], begin:end], rounds)
                for panel in panels:
                    step = first_panels[part] * max_depth + (panel - first_panels[part]) * depth
                    factor = b[own, step : step + depth]
                    panel_tile(sums, block, factor, len(choices), (0, 1, factor))
                    start = (panel - first_panels[part]) * PANEL_WIDTH
                    for i in range(len(choices)):
                        row, place = divmod(choices[i], k) if k > 1 else (np.int64(choices[i]), 0)
                        origin = 0 if len(weights) else k * first_columns[part] + place * width
                        for offset in range(0, PANEL_WIDTH, LANES):
                            term = load(sums[i], offset, ALL, 0.0) * scale
                            if len(weights):
                                term = term * weights[row, place]
                            column, lanes = origin + start + offset, first(width - start - offset)
                            store(y[row], column, lanes, load(y[row], column, lanes, 0.0) + term)
