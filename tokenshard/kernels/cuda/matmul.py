"""The linear layer.

The input width alone cuts each sum into segments. A segment is summed from zero, and the segments
are added in order. One program may do all of that, or several may take a segment each to fill the
GPU: the bits are the same.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.activation import activate, gated
from tokenshard.kernels.cuda.codes import multiply_codes
from tokenshard.kernels.cuda.operands import Operands, add_product, load_inputs
from tokenshard.kernels.cuda.weights import constants, load_weights, pointers
from tokenshard.kernels.interface import Linear
from tokenshard.kernels.quantised import Weight
from tokenshard.kernels.rounding import Rounding
from tokenshard.utils import cdiv

MIN_SEGMENT = 1024
MAX_SEGMENTS = 8
STORE_WIDTH = 8
ENOUGH_PROGRAMS = 128  # This is about one for each SM of an A100, H100 or B200.
BAND = tl.constexpr(8)  # This many row tiles run together, and so share a weight tile in L2.
SUM_TILE = tl.constexpr(512)
# Each tile of rows widens quantised weights again. From this many rows on, it is estimated to cost
# less to widen them once, and to write and read the floats.
WIDEN_ROWS = 1024
WIDEN_TILE = 32


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    columns: int
    warps: int
    stages: int
    split_below: int  # With fewer tiles than this, each segment gets its own program (split-K).


TILINGS = (Tiling(16, 64, 4, 4, 256), Tiling(64, 64, 4, 4, 256), Tiling(128, 128, 8, 3, 96))
# A product on codes needs registers for its unscaled sums too.
CODE_TILINGS = (*TILINGS[:2], Tiling(128, 64, 8, 4, 192))


def choose_grid(
    rows: int, outputs: int, segments: int, tilings: tuple[Tiling, ...] = TILINGS
) -> tuple[Tiling, tuple[int, int]]:
    """The largest tiling that can fill the GPU, or else the smallest, and its (tiles, splits).

    Larger tiles read less for each product, but none is used if a smaller one holds all the rows.
    """
    tiling = tilings[0]
    for smaller, larger in pairwise(tilings):
        programs = cdiv(rows, larger.rows) * cdiv(outputs, larger.columns) * segments
        if rows > smaller.rows and programs >= ENOUGH_PROGRAMS:
            tiling = larger
    tiles = cdiv(rows, tiling.rows) * cdiv(outputs, tiling.columns)
    return tiling, (tiles, segments if tiles < tiling.split_below else 1)


@runtime.kernel("x", "weight", "scales", "out", "partials")
def _multiply(
    x: tl.tensor,  # [blocks, rows, block_units * BLOCK_UNIT], with INPUTS columns in all
    weight: tl.tensor,  # [outputs, INPUTS]. See `load_weights` for this and the next three.
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,  # float32 [outputs], or None
    out: tl.tensor,  # [rows, outputs]
    partials: tl.tensor,  # float32 [SEGMENTS, rows, outputs], written in its place in a split
    rows: tl.int32,
    units: tl.int32,
    block_units: tl.int32,
    UNIT: tl.constexpr,
    BLOCK_UNIT: tl.constexpr,
    INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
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
    band_programs = BAND * tl.cdiv(outputs, TILE_COLUMNS)
    band_start, within = tl.program_id(0) // band_programs * BAND, tl.program_id(0) % band_programs
    band_height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - band_start, BAND)
    row = (band_start + within % band_height) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    column = within // band_height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
    x += row.to(tl.int64) * block
    OVERRUNS: tl.constexpr = SEGMENT * SEGMENTS > INPUTS

    # The tile is transposed. Triton picks the tensor-core instruction by the left operand's height,
    # so with the weights on the left, one row and a thousand get the same kind.
    total = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for segment in range(tl.program_id(1), SEGMENTS, tl.num_programs(1)):
        if INPUT_GROUP is not None:
            partial = multiply_codes(
                weight, scales, column.to(tl.int64), column < outputs, x, row < rows,
                segment * SEGMENT, SEGMENT, INPUTS, SHIFT is None, GROUP, INPUT_GROUP,
                HAS_ZERO_POINT,
            )  # fmt: skip
        else:
            partial = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
            for step in range(0, SEGMENT, STEP):
                start = segment * SEGMENT + step
                left = load_weights(
                    weight, scales, zero_points, global_scales, column.to(tl.int64),
                    column < outputs, start, INPUTS, STEP, BITS, SHIFT, FACTOR, GROUP, SPAN,
                    DIVIDES, x.dtype.element_ty, OVERRUNS,
                )  # fmt: skip
                right = load_inputs(
                    x, row < rows, start, rows, block_units, BLOCK_UNIT, INPUTS, STEP, OVERRUNS
                )
                partial = add_product(left, right, partial, BITS)
        total += partial

    at = (tl.program_id(1) * rows + row).to(tl.int64) * outputs + column
    inside = (row < rows) & (column < outputs)
    # Splitting is a branch and not a constant, so that it needs no second binary.
    if tl.num_programs(1) > 1:
        tl.store(partials + at, total, inside)
    else:
        if bias is not None:
            total += tl.load(bias + column, column < outputs, 0.0)
        tl.store(out + at, total, inside)


@runtime.kernel("out", "weight", "scales")
def _widen(
    out: tl.tensor,  # [outputs, INPUTS]
    weight: tl.tensor,  # See `load_weights` for these four, and for the constants.
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    outputs: tl.int32,
    TILE_ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    SHIFT: tl.constexpr,
    FACTOR: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    DIVIDES: tl.constexpr,
) -> None:
    row = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    start = tl.program_id(0) * STEP
    tile = load_weights(
        weight, scales, zero_points, global_scales, row, row < outputs, start, INPUTS, STEP,
        BITS, SHIFT, FACTOR, GROUP, SPAN, DIVIDES, out.dtype.element_ty, INPUTS % STEP > 0,
    )  # fmt: skip
    k = start + tl.arange(0, STEP)[None, :]
    tl.store(out + row * INPUTS + k, tile, (row < outputs) & (k < INPUTS))


@triton.jit
def _sum_segments(
    partials: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    outputs: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tl.tensor:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    total = tl.zeros((SUM_TILE,), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        total += tl.load(partials + (segment * rows + row) * outputs + column, inside)
    if bias is not None:
        total += tl.load(bias + column, inside)
    return total


@runtime.kernel("partials", "out")
def _add_segments(
    partials: tl.tensor,  # float32 [SEGMENTS, rows, width], or twice as wide if GATED
    bias: tl.tensor,  # float32, as wide as `partials`, or None
    out: tl.tensor,  # [rows, width]
    units: tl.int32,
    UNIT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    column, width = tl.program_id(1) * SUM_TILE + tl.arange(0, SUM_TILE), units * UNIT
    inside = column < width
    if GATED:
        gate = _sum_segments(partials, bias, column, inside, 2 * width, SEGMENTS)
        up = _sum_segments(partials, bias, width + column, inside, 2 * width, SEGMENTS)
        # Gate and up are rounded as if they had been stored, as they are when the product is not
        # split.
        total = gated(gate.to(out.dtype.element_ty), up.to(out.dtype.element_ty), "SILU")
    else:
        total = _sum_segments(partials, bias, column, inside, width, SEGMENTS)
    tl.store(out + tl.program_id(0).to(tl.int64) * width + column, total, inside)


def _store_unit(width: int) -> int:
    """The unit of the output's width. Counting in it lets one binary store vectors at any width."""
    return 1 if width % STORE_WIDTH else STORE_WIDTH


class TiledLinear(Operands):
    def __init__(
        self, weight: Weight, bias: Tensor | None, output_dtype: torch.dtype, codes: Rounding | None
    ) -> None:
        super().__init__(weight, codes)
        self.bias = bias
        self.output_dtype = output_dtype
        self.outputs, self.inputs = weight.shape
        self.segments = min(cdiv(self.inputs, MIN_SEGMENT), MAX_SEGMENTS)
        self.segment = cdiv(self.inputs, self.segments * self.step) * self.step
        self._has_gated = False
        self.tilings = CODE_TILINGS if codes else TILINGS
        # Compile every tiling now, so that no batch size meets the compiler later.
        self._no_rows = pointers(weight)[0].new_empty(0, self.input_width, dtype=self.input_dtype)
        for tiling in self.tilings:
            self._launch(self._no_rows, self.weight, tiling, (0, self.segments))
        if self.widens:
            self._launch(self._no_rows, self._widened(0), TILINGS[-1], (0, self.segments))
        self._add_segments(self._no_partials(), is_gated=False)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._multiply(x)
        return self._add_segments(y, is_gated=False) if y.dim() == 3 else y

    def silu_mul(self, x: Tensor) -> Tensor:
        y = self._multiply(x)
        if not self._has_gated:  # The first call compiles both ways.
            self._add_segments(self._no_partials(), is_gated=True)
            activate(x.new_empty(0, self.outputs, dtype=self.output_dtype), Activation.SILU)
            self._has_gated = True
        return (
            self._add_segments(y, is_gated=True) if y.dim() == 3 else activate(y, Activation.SILU)
        )

    def _multiply(self, x: Tensor) -> Tensor:
        """The product, or if the grid splits it, each segment's: [segments, rows, outputs]."""
        tiling, grid = choose_grid(x.shape[-2], self.outputs, self.segments, self.tilings)
        widens_once = self.widens and x.shape[-2] >= WIDEN_ROWS and tiling is TILINGS[-1]
        weight = self._widened(self.outputs) if widens_once else self.weight
        return self._launch(x, weight, tiling, grid)

    def _widened(self, outputs: int) -> Tensor:
        """The first rows of the weight, rounded to the dtype just as a product would round them."""
        out, step = self._no_rows.new_empty(outputs, self.inputs), 2 * self.step
        runtime.launch(
            _widen,
            (cdiv(self.inputs, step), cdiv(outputs, WIDEN_TILE)),
            out,
            *pointers(self.weight),
            outputs,
            TILE_ROWS=WIDEN_TILE,
            INPUTS=self.inputs,
            STEP=step,
            **constants(self.weight, step),
        )
        return out

    def _launch(self, x: Tensor, weight: Weight, tiling: Tiling, grid: tuple[int, int]) -> Tensor:
        rows, split = x.shape[-2], grid[1] > 1
        unit, block_unit = _store_unit(self.outputs), runtime.block_unit(self.input_width)
        out = x.new_empty(0 if split else rows, self.outputs, dtype=self.output_dtype)
        partials = x.new_empty(grid[1] if split else 0, rows, self.outputs, dtype=torch.float32)
        runtime.launch(
            _multiply,
            grid,
            runtime.align(x),
            *pointers(weight),
            self.bias,
            out,
            partials,
            rows,
            self.outputs // unit,
            x.shape[-1] // block_unit,
            UNIT=unit,
            BLOCK_UNIT=block_unit,
            INPUTS=self.inputs,
            SEGMENT=self.segment,
            SEGMENTS=self.segments,
            TILE_ROWS=tiling.rows,
            TILE_COLUMNS=tiling.columns,
            **self.constants(weight, self.segment, tiling.rows, tiling.stages),
            num_warps=tiling.warps,
            maxnreg=255,  # Otherwise the assembler spills a little, to fit one more program.
        )
        return partials if split else out

    def _add_segments(self, partials: Tensor, is_gated: bool) -> Tensor:
        rows, width = partials.shape[1], self.outputs // 2 if is_gated else self.outputs
        out, unit = partials.new_empty(rows, width, dtype=self.output_dtype), _store_unit(width)
        runtime.launch(
            _add_segments,
            (rows, cdiv(width, SUM_TILE.value)),
            partials,
            self.bias,
            out,
            width // unit,
            UNIT=unit,
            SEGMENTS=self.segments,
            GATED=is_gated,
        )
        return out

    def _no_partials(self) -> Tensor:
        return self._no_rows.new_empty(self.segments, 0, self.outputs, dtype=torch.float32)


def prepare_linear(
    weight: Weight, bias: Tensor | None, output_dtype: torch.dtype, *, codes: Rounding | None = None
) -> Linear:
    return TiledLinear(weight, bias, output_dtype, codes)
