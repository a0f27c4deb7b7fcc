"""The experts' grouped products.

A program multiplies a tile of one expert's choices by a tile of that expert's columns. Only the
device knows how many tiles each expert needs, so the grid is sized for the worst case, and each
program finds its own. Every sum runs down the whole depth in order, whatever the tiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.activation import constants_of, curved, gated
from tokenshard.kernels.cuda.codes import multiply_codes
from tokenshard.kernels.cuda.matmul import STORE_WIDTH
from tokenshard.kernels.cuda.operands import Operands, add_product, load_inputs
from tokenshard.kernels.cuda.weights import load_weights, pointers
from tokenshard.kernels.interface import GatedExperts, GroupedLinear, Routes
from tokenshard.kernels.quantised import Weight
from tokenshard.kernels.rounding import Rounding
from tokenshard.utils import cdiv

ROW_TILE = tl.constexpr(512)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# A batch takes the first tiling that holds an average expert's choices, or else the last. Gate and
# up are two sums, so their widest tile has half the columns.
GATE_UP_TILINGS = (Tiling(16, 64, 4, 4), Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3))
DOWN_TILINGS = (Tiling(16, 64, 4, 4), Tiling(64, 64, 4, 4), Tiling(128, 128, 8, 3))
# A shard of odd width is stored element by element, and the addresses need more registers. So do
# the unscaled sums of a product on codes. For the addresses, even the last of these is too tall.
NARROW_TILINGS = (Tiling(16, 64, 4, 4), Tiling(64, 64, 8, 3), Tiling(128, 64, 8, 3))


@triton.jit
def find_tile(
    ends: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert of this tile, and the tile's start and the expert's end in `Routes.order`.

    Past the last tile all three are zero.
    """
    expert = tl.arange(0, TILE_EXPERTS)
    end = tl.load(ends + expert, expert < EXPERTS, 0)
    start = tl.load(ends + expert - 1, (expert > 0) & (expert < EXPERTS), 0)
    tiles = tl.cdiv(end - start, TILE_ROWS)
    within = tile - (tl.cumsum(tiles) - tiles)
    own = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(own * expert), tl.sum(own * (start + within * TILE_ROWS)), tl.sum(own * end)


@runtime.kernel("x", "weight", "scales", "out")
def _multiply_grouped(
    x: tl.tensor,  # [blocks, x_rows, block_units * BLOCK_UNIT], with INPUTS columns in all
    weight: tl.tensor,  # [EXPERTS, 2 if GATED else 1, outputs, INPUTS], for `load_weights`
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,  # float32, with an entry for each row of `weight`, or None
    out: tl.tensor,  # [choices, outputs]
    order: tl.tensor,
    ends: tl.tensor,
    units: tl.int32,
    x_rows: tl.int32,  # choices / CHOICES_PER_ROW
    block_units: tl.int32,
    UNIT: tl.constexpr,
    BLOCK_UNIT: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    CURVE: tl.constexpr,  # This and the next three are as in `gated`.
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_SHIFT: tl.constexpr,
    UNFUSED: tl.constexpr,  # k, if `out` takes the products alone, and 0 if their activation
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    SHIFT: tl.constexpr,
    FACTOR: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DIVIDES: tl.constexpr,
    INPUT_GROUP: tl.constexpr,  # None, unless `x` is rows of codes for `multiply_codes`
    HAS_ZERO_POINT: tl.constexpr,
) -> None:
    outputs, block = units * UNIT, block_units * BLOCK_UNIT
    column_tiles = tl.cdiv(outputs, TILE_COLUMNS)
    tile = tl.program_id(0) // column_tiles
    expert, start, end = find_tile(ends, tile, EXPERTS, TILE_EXPERTS, TILE_ROWS)
    if start >= end:
        return
    place = start + tl.arange(0, TILE_ROWS)[None, :]
    choice = tl.load(order + place, place < end, 0)
    column = tl.program_id(0) % column_tiles * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    x += (choice // CHOICES_PER_ROW).to(tl.int64) * block
    row = (expert * (2 if GATED else 1) * outputs + column).to(tl.int64)

    # As in the linear layer, the weights are on the left, so all tilings use one instruction.
    if INPUT_GROUP is not None:
        total = multiply_codes(
            weight, scales, row, column < outputs, x, place < end, 0, INPUTS, INPUTS,
            SHIFT is None, GROUP, INPUT_GROUP, HAS_ZERO_POINT,
        )  # fmt: skip
        if GATED:
            up = multiply_codes(
                weight, scales, row + outputs, column < outputs, x, place < end, 0, INPUTS, INPUTS,
                SHIFT is None, GROUP, INPUT_GROUP, HAS_ZERO_POINT,
            )  # fmt: skip
    else:
        total = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        up = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        OVERRUNS: tl.constexpr = INPUTS % STEP > 0
        for step in range(0, INPUTS, STEP):
            # Only the down product follows an all-gather, and so has more than one block.
            right = load_inputs(
                x, place < end, step, x_rows, block_units, 1 if GATED else BLOCK_UNIT, INPUTS,
                STEP, OVERRUNS,
            )  # fmt: skip
            left = load_weights(
                weight, scales, zero_points, global_scales, row, column < outputs, step,
                INPUTS, STEP, BITS, SHIFT, FACTOR, GROUP, SPAN, DIVIDES, right.dtype, OVERRUNS,
            )  # fmt: skip
            total = add_product(left, right, total, BITS)
            if GATED:
                left = load_weights(
                    weight, scales, zero_points, global_scales, row + outputs, column < outputs,
                    step, INPUTS, STEP, BITS, SHIFT, FACTOR, GROUP, SPAN, DIVIDES, right.dtype,
                    OVERRUNS,
                )  # fmt: skip
                up = add_product(left, right, up, BITS)
    if bias is not None:
        total += tl.load(bias + row, column < outputs, 0.0)
        if GATED:
            up += tl.load(bias + row + outputs, column < outputs, 0.0)
    out += choice.to(tl.int64) * outputs + column
    inside = (place < end) & (column < outputs)
    # The products are rounded before the activation too, so that both forms have the same bits.
    total = total.to(out.dtype.element_ty)
    if GATED and UNFUSED:
        out += (choice // UNFUSED * UNFUSED).to(tl.int64) * outputs
        tl.store(out + UNFUSED * outputs, up, inside)
    elif GATED:
        total = gated(total, up.to(total.dtype), CURVE, SLOPE, LIMIT, UP_SHIFT)
    elif not UNFUSED:
        total = curved(total.to(tl.float32), CURVE, SLOPE)
    tl.store(out, total, inside)


@runtime.kernel("x", "out")
def _sum_choices(
    x: tl.tensor,  # [rows, K, width]
    weights: tl.tensor,  # float32 [rows, K]
    out: tl.tensor,  # [rows, width]
    units: tl.int32,
    UNIT: tl.constexpr,
    K: tl.constexpr,
) -> None:
    row, width = tl.program_id(0).to(tl.int64), units * UNIT
    column = tl.program_id(1) * ROW_TILE + tl.arange(0, ROW_TILE)
    total = tl.zeros((ROW_TILE,), tl.float32)
    for i in tl.static_range(K):
        term = tl.load(x + (row * K + i) * width + column, column < width).to(tl.float32)
        total += term * tl.load(weights + row * K + i)
    tl.store(out + row * width + column, total, column < width)


class _TiledStack(Operands):
    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None,
        experts: int,
        codes: Rounding | None,
        activation: Activation,
    ) -> None:
        super().__init__(weight, codes)
        self._bias, self._experts, self._activation = bias, experts, activation
        self._outputs, self._inputs = len(weight) // experts // activation.inputs, weight.shape[1]
        self._unit = 1 if self._outputs % STORE_WIDTH else STORE_WIDTH
        self._tilings: tuple[Tiling, ...] = GATE_UP_TILINGS if activation.gated else DOWN_TILINGS
        if self._unit == 1:
            self._tilings = NARROW_TILINGS[:-1]
        elif codes:
            self._tilings = NARROW_TILINGS
        self._compiled = set[bool]()

    def _multiply(self, x: Tensor, routes: Routes, unfused: bool = False) -> Tensor:
        """[rows, k * outputs]: each choice's activated product, or else what `unfused` gives."""
        (rows, k), x = routes.weights.shape, runtime.align(x)
        width, choices = (self._activation.inputs if unfused else 1) * k * self._outputs, rows * k
        out = x.new_empty(rows, width, dtype=self.weight.dtype)
        if unfused not in self._compiled:  # Compile every tiling now, so that no later call waits.
            self._compiled.add(unfused)
            for tiling in self._tilings:
                self._launch(x, out, routes, tiling, unfused, tiles=0)
        fitting = (tiling for tiling in self._tilings if choices <= tiling.rows * self._experts)
        tiling = next(fitting, self._tilings[-1])
        most_padding = min(self._experts, choices) * (tiling.rows - 1)
        self._launch(x, out, routes, tiling, unfused, (choices + most_padding) // tiling.rows)
        return out

    def _launch(
        self, x: Tensor, out: Tensor, routes: Routes, tiling: Tiling, unfused: bool, tiles: int
    ) -> None:
        rows, k = routes.weights.shape
        # Only the down product gets the ranks' blocks, and it has an input for each choice.
        per_row = k if x.dim() == 3 else x.shape[-1] // self.input_width
        block_unit = runtime.block_unit(self.input_width)
        runtime.launch(
            _multiply_grouped,
            (tiles * cdiv(self._outputs, tiling.columns),),
            x,
            *pointers(self.weight),
            self._bias,
            out,
            routes.order,
            routes.ends,
            self._outputs // self._unit,
            rows * per_row,
            x.shape[-1] // per_row // block_unit,
            UNIT=self._unit,
            BLOCK_UNIT=block_unit,
            INPUTS=self._inputs,
            EXPERTS=self._experts,
            CHOICES_PER_ROW=k // per_row,
            GATED=self._activation.gated,
            **constants_of(self._activation),
            UNFUSED=k if unfused else 0,
            TILE_EXPERTS=triton.next_power_of_2(self._experts),
            TILE_ROWS=tiling.rows,
            TILE_COLUMNS=tiling.columns,
            **self.constants(self.weight, self._inputs, tiling.rows, tiling.stages),
            num_warps=tiling.warps,
            maxnreg=255,
        )


class _GateUp(_TiledStack):
    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self._multiply(x, routes)

    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        return self._multiply(x, routes, unfused=True)


class _Down(_TiledStack):
    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return sum_choices(self._multiply(x, routes), routes.weights)


def sum_choices(x: Tensor, weights: Tensor) -> Tensor:
    """The sum of each row's choices in `x` [rows, k * width], by `weights` [rows, k]."""
    rows, k = weights.shape
    width = x.shape[1] // k
    out, unit = x.new_empty(rows, width), 1 if width % STORE_WIDTH else STORE_WIDTH
    grid = rows, cdiv(width, ROW_TILE.value)
    runtime.launch(_sum_choices, grid, x, weights, out, width // unit, UNIT=unit, K=k)
    return out


def prepare_experts_gate_up(
    weight: Weight,
    experts: int,
    activation: Activation,
    *,
    bias: Tensor | None = None,
    codes: Rounding | None = None,
) -> GatedExperts:
    return _GateUp(weight, bias, experts, codes, activation)


def prepare_experts_down(
    weight: Weight, experts: int, *, bias: Tensor | None = None, codes: Rounding | None = None
) -> GroupedLinear:
    return _Down(weight, bias, experts, codes, Activation(Curve.IDENTITY, gated=False))
