"""Rounds a product's inputs. A program takes one long group of a row, or many short ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels import rounding as definition
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.codes import input_group, numbers_of, row_bytes
from tokenshard.kernels.cuda.weights import E4M3_FACTOR as FLOAT16_FACTOR
from tokenshard.kernels.cuda.weights import E4M3_SHIFT
from tokenshard.kernels.interface import Routes
from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Grid, Rounding
from tokenshard.utils import cdiv

TILE = 1024
E4M3_HIGH, E4M3_FACTOR, E4M3_LEAST = map(tl.constexpr, definition.E4M3[1:])
LEAST_SCALE = tl.constexpr(definition.LEAST_SCALE)
LEAST_E4M3_SCALE = tl.constexpr(definition.LEAST_E4M3_SCALE)


@triton.jit
def _power_of_two_below(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _nearest(
    x: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr, FACTOR: tl.constexpr, LEAST: tl.constexpr
) -> tl.tensor:
    """The nearest value of a `Grid`. NaN stays NaN."""
    x = tl.where(x > HIGH, HIGH, tl.where(x < LOW, LOW, x))
    offset = tl.maximum(_power_of_two_below(x) * FACTOR, LEAST)
    offset = tl.where(x < 0, -offset, offset)
    return (x + offset) - offset


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The operator is two units in the last place off, and that would move a code."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def _load(
    x: tl.tensor, column: tl.tensor, inside: tl.tensor, block: tl.tensor, x_rows: tl.tensor
) -> tl.tensor:
    """Columns of the row that begins at `x`, in a matrix that lies in blocks of columns."""
    skipped = (column // block).to(tl.int64) * (x_rows - 1) * block
    return tl.load(x + skipped + column, inside, 0.0).to(tl.float32)


@triton.jit
def _encode(values: tl.tensor, IS_INT8: tl.constexpr) -> tl.tensor:
    """The bytes of values that int8 or E4M3 holds exactly."""
    if IS_INT8:
        bits = values.to(tl.int32)
    else:
        half = (values * (1 / FLOAT16_FACTOR)).to(tl.float16).to(tl.uint16, bitcast=True)
        bits = (half >> 15 << 7) | (half >> E4M3_SHIFT & 127)
    return bits.to(tl.uint8)


@runtime.kernel("x", "out")
def _round_inputs(
    x: tl.tensor,  # [blocks, choices / COPIES, block_units * UNIT], with COLUMNS in all
    out: tl.tensor,  # [choices, COLUMNS], or uint8 [choices, ROW_BYTES]
    scales: tl.tensor,  # float32 [experts, 2]
    experts: tl.tensor,  # int32 [choices], or None
    block_units: tl.int32,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BYTES: tl.constexpr,  # None, unless the result is codes
    COPIES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    IS_STATIC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    IS_NVFP4: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    MAX_MAGNITUDE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    FACTOR: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:
    choice, block = tl.program_id(0).to(tl.int64), block_units * UNIT
    x_rows = tl.num_programs(0) // COPIES
    x += choice // COPIES * block
    starts = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]) * GROUP
    if experts is not None:
        scales += 2 * tl.load(experts + choice)
    zeros = tl.zeros((GROUPS, 1), tl.float32)
    scale, zero = zeros + tl.load(scales), zeros + tl.load(scales + 1)

    if not IS_STATIC:
        high, negated_low = zeros, zeros
        for step in range(0, GROUP, SPAN):
            within = step + tl.arange(0, SPAN)[None, :]
            inside = (within < GROUP) & (starts + within < WIDTH)
            values = _load(x, starts + within, inside, block, x_rows)
            high = tl.maximum(high, tl.max(values, 1, keep_dims=True))
            negated_low = tl.maximum(negated_low, tl.max(-values, 1, keep_dims=True))
        if SYMMETRIC:
            magnitude = tl.minimum(tl.maximum(high, negated_low), MAX_MAGNITUDE)
            found = _divide(magnitude, zeros + (HIGH - LOW) / 2)
        else:
            found = _divide(high + negated_low, zeros + (HIGH - LOW))
        if IS_NVFP4:
            found = _nearest(scale * found, -E4M3_HIGH, E4M3_HIGH, E4M3_FACTOR, E4M3_LEAST)
            scale = _divide(tl.where(found > 0, found, LEAST_E4M3_SCALE), scale)
        else:
            if POWER_OF_TWO:
                below = _power_of_two_below(found)
                found = tl.where(found > below, below * 2, below)
            scale = tl.where(found > 0, found, LEAST_SCALE)
        if not SYMMETRIC:
            zero = _nearest(_divide(negated_low, scale) + LOW, LOW, HIGH, FACTOR, LEAST)

    nans = tl.zeros((GROUPS, SPAN), tl.float32)
    for step in range(0, GROUP, SPAN):
        within = step + tl.arange(0, SPAN)[None, :]
        column = starts + within
        inside = (within < GROUP) & (column < COLUMNS)
        values = _load(x, column, inside, block, x_rows)
        codes = _nearest(_divide(values, scale) + zero, LOW, HIGH, FACTOR, LEAST)
        if ROW_BYTES is None:
            rounded = tl.where(column < WIDTH, (codes - zero) * scale, values)
            tl.store(out + choice * COLUMNS + column, rounded, inside)
        else:
            tl.store(out + choice * ROW_BYTES + column, _encode(codes, FACTOR == 0), inside)
            nans += codes * 0

    if ROW_BYTES is not None:
        # int8 has no code for NaN, so the group's scale carries it.
        numbers = numbers_of(out + choice * ROW_BYTES, WIDTH) + starts // GROUP
        tl.store(numbers, scale + tl.sum(nans, 1, keep_dims=True), starts < WIDTH)
        if not SYMMETRIC:
            tl.store(numbers + 1, zero, starts < WIDTH)


def round_inputs(
    x: Tensor,
    rounding: Rounding,
    scales: Tensor,
    width: int,
    routes: Routes | None = None,
    as_codes: bool = False,
) -> Tensor:
    rows, given = x.shape[-2], x.shape[-1] * (len(x) if x.dim() == 3 else 1)
    k, columns = (routes.weights.shape[1], width) if routes else (1, given)
    inputs_per_row, unit = given // columns, runtime.block_unit(columns)
    group = TILE if rounding.is_static and not as_codes else input_group(rounding, width)
    span = min(triton.next_power_of_2(group), TILE)
    size, dtype = (row_bytes(rounding, width), torch.uint8) if as_codes else (columns, x.dtype)
    out, grid = x.new_empty(rows, k * size, dtype=dtype), Grid.of(rounding.encoding)
    runtime.launch(
        _round_inputs,
        (rows * k, cdiv(columns, TILE // span * group)),
        runtime.align(x),
        out,
        scales,
        routes.experts if routes else None,
        x.shape[-1] // inputs_per_row // unit,
        UNIT=unit,
        COLUMNS=columns,
        WIDTH=width,
        ROW_BYTES=size if as_codes else None,
        COPIES=k // inputs_per_row,
        GROUP=group,
        GROUPS=TILE // span,
        SPAN=span,
        IS_STATIC=rounding.is_static,
        SYMMETRIC=rounding.symmetric,
        IS_NVFP4=rounding.encoding is Encoding.E2M1,
        POWER_OF_TWO=rounding.power_of_two,
        MAX_MAGNITUDE=rounding.max_magnitude,
        LOW=grid.low,
        HIGH=grid.high,
        FACTOR=grid.factor,
        LEAST=grid.least,
    )
    return out
