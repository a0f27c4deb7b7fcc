"""The experts' grouped products. An expert's rows are gathered, and meet its weights only once."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.activation import curved, gated, terms_of
from tokenshard.kernels.cpu.bfloat16 import to_operands
from tokenshard.kernels.cpu.jit import cdiv, helper, share
from tokenshard.kernels.cpu.matmul import FLOAT32, ON_CODES, PackedMatrices, Precision
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.table import Operand
from tokenshard.kernels.cpu.tiles import PANEL_ROWS, PANEL_WIDTH, panel_tile
from tokenshard.kernels.interface import GatedExperts, GroupedLinear, Routes
from tokenshard.kernels.quantised import Weight
from tokenshard.kernels.rounding import Rounding


def prepare_experts_gate_up(
    weight: Weight,
    experts: int,
    activation: Activation,
    precision: Precision = FLOAT32,
    *,
    bias: Tensor | None = None,
    codes: Rounding | None = None,
) -> GatedExperts:
    return _GateUp(weight, bias, experts, activation, ON_CODES if codes else precision)


def prepare_experts_down(
    weight: Weight,
    experts: int,
    precision: Precision = FLOAT32,
    *,
    bias: Tensor | None = None,
    codes: Rounding | None = None,
) -> GroupedLinear:
    return _Down(weight, bias, experts, ON_CODES if codes else precision)


class _PackedStack(PackedMatrices):
    def _operands(self, routes: Routes) -> tuple[Operand, ...]:
        panels = self._panels.reshape(
            self._count, len(self._panels) // self._count, *self._panels.shape[1:]
        )
        return panels, self._bias, routes.order.numpy(), routes.ends.numpy(), *self._scratch()


class _GateUp(_PackedStack):
    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None,
        experts: int,
        activation: Activation,
        precision: Precision,
    ) -> None:
        super().__init__(weight, bias, activation.inputs * experts, precision)
        self._terms = terms_of(activation)

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self._multiply(x, routes, unfused=False)

    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        return self._multiply(x, routes, unfused=True)

    def _multiply(self, x: Tensor, routes: Routes, unfused: bool) -> Tensor:
        rows, k = routes.weights.shape
        kept = self._count // len(routes.ends) if unfused else 1
        out = activations(rows, kept * k * self._width)
        by_choice = out.numpy().reshape(rows, kept, k, self._width)
        inputs_per_row = x.shape[1] // self._input_width
        inputs = x.numpy().reshape(rows * inputs_per_row, self._input_width), k // inputs_per_row
        terms = int(unfused), *self._terms
        launch(_gate_up, rows, by_choice, *inputs, *terms, *self._operands(routes))
        return out


class _Down(_PackedStack):
    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        rows, k = routes.weights.shape
        out = activations(rows, self._width)
        by_choice = x.numpy().reshape(rows * k, self._input_width)
        launch(_down, rows, out.numpy(), by_choice, routes.weights.numpy(), *self._operands(routes))
        return out


@helper
def _multiply(
    tile: np.ndarray, block: np.ndarray, panel: np.ndarray, rows: int, turn: tuple[int, int]
) -> None:
    """The tile's code is large, so both products call one copy of it."""
    panel_tile(tile, block, panel, rows, (turn[0], turn[1], panel))


@helper
def _add_bias(sums: np.ndarray, bias: np.ndarray, panel: int) -> None:
    """Add a panel's columns of one matrix's bias, which may be empty, to a tile of sums."""
    start = panel * PANEL_WIDTH
    for column in range(start, min(start + PANEL_WIDTH, len(bias)), LANES):
        term = load(bias, column, first(len(bias) - column), 0.0)
        for row in range(len(sums)):
            store(sums[row], column - start, ALL, load(sums[row], column - start, ALL, 0.0) + term)


@helper
def _gate_up(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,  # [rows, 1, k, width], or [rows, 2, k, width] to keep gate and up apart
    x: np.ndarray,
    choices_per_input: int,
    unfused: int,
    curve: int,
    slope: float,
    limit: float,
    shift: float,
    panels: np.ndarray,
    bias: np.ndarray,
    order: np.ndarray,
    ends: np.ndarray,
    rounds: int,
    gathered: np.ndarray,
    scratch: np.ndarray,
) -> None:
    width, block, gates, ups = out.shape[3], gathered[part], scratch[part, 0], scratch[part, 1]
    halves = len(panels) // len(ends)  # Without a gate, an expert has one matrix.
    # A thread's share of the panels rotates from one expert to the next, so that narrow experts use
    # all threads.
    place = part
    for expert in range(len(ends)):
        for start in range(ends[expert - 1] if expert else 0, ends[expert], len(block)):
            choices = order[start : min(start + len(block), ends[expert])]
            own, place = share(panels.shape[1], place, parts), (place + 1) % parts
            if len(own):
                for i in range(len(choices)):
                    to_operands(block[i], x[choices[i] // choices_per_input], rounds)
            tiles = cdiv(len(choices), PANEL_ROWS)
            for panel in own:
                for index in range(tiles):
                    tile = share(len(choices), index, tiles)
                    for half in range(halves):
                        sums, matrix = scratch[part, half], halves * expert + half
                        weights, turn = panels[matrix, panel], (index, tiles)
                        _multiply(sums, block[tile.start :], weights, len(tile), turn)
                        _add_bias(sums[: len(tile)], bias[matrix * width :][:width], panel)
                    for i in range(len(tile)):
                        row, choice = divmod(choices[tile.start + i], out.shape[2])
                        for offset in range(0, PANEL_WIDTH, LANES):
                            column = panel * PANEL_WIDTH + offset
                            lanes, value = first(width - column), load(gates[i], offset, ALL, 0.0)
                            if halves == 2:
                                up = load(ups[i], offset, ALL, 0.0)
                                if unfused:
                                    store(out[row, 1, choice], column, lanes, up)
                                else:
                                    value = gated(value, up, curve, slope, limit, shift)
                            elif not unfused:
                                value = curved(value, curve, slope)
                            store(out[row, 0, choice], column, lanes, value)


@helper
def _down(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    order: np.ndarray,
    ends: np.ndarray,
    rounds: int,
    gathered: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """A thread keeps its columns through all experts, so a row's sum goes by ascending expert."""
    width, k, block, sums = out.shape[1], weights.shape[1], gathered[part], scratch[part, 0]
    own = share(panels.shape[1], part, parts)
    if not len(own):
        return
    for row in range(rows):
        for column in range(own.start * PANEL_WIDTH, own.stop * PANEL_WIDTH, LANES):
            store(out[row], column, first(width - column), 0.0)
    for expert in range(len(ends)):
        for start in range(ends[expert - 1] if expert else 0, ends[expert], len(block)):
            choices = order[start : min(start + len(block), ends[expert])]
            for i in range(len(choices)):
                to_operands(block[i], x[choices[i]], rounds)
            tiles = cdiv(len(choices), PANEL_ROWS)
            for panel in own:
                for index in range(tiles):
                    tile = share(len(choices), index, tiles)
                    turn = index, tiles
                    _multiply(sums, block[tile.start :], panels[expert, panel], len(tile), turn)
                    _add_bias(sums[: len(tile)], bias[expert * width :][:width], panel)
                    for i in range(len(tile)):
                        row, place = divmod(choices[tile.start + i], k)
                        for offset in range(0, PANEL_WIDTH, LANES):
                            column = panel * PANEL_WIDTH + offset
                            lanes, term = first(width - column), load(sums[i], offset, ALL, 0.0)
                            total = load(out[row], column, lanes, 0.0)
                            total = simd.fma(term, weights[row, place], total)
                            store(out[row], column, lanes, total)
