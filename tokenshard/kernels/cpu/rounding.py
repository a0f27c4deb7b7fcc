"""Rounds a product's inputs. Every number is a vector, which keeps the arithmetic in float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.integer_tiles import (
    FIRST_CODE,
    SCALE,
    STEP,
    TOTAL,
    ZERO_POINT,
    row_words,
)
from tokenshard.kernels.cpu.jit import helper, inlined, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, VECTOR, above, first, load, store, where
from tokenshard.kernels.interface import Routes
from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import E4M3, LEAST_E4M3_SCALE, LEAST_SCALE, Grid, Rounding

_STATIC, _SYMMETRIC, _ASYMMETRIC, _POWER_OF_TWO, _NVFP4 = range(5)
_E4M3 = tuple(E4M3)
_NO_EXPERTS = np.zeros(0, np.int32)


def round_inputs(
    x: Tensor,
    rounding: Rounding,
    scales: Tensor,
    width: int,
    routes: Routes | None = None,
    as_codes: bool = False,
) -> Tensor:
    rows, k = routes.weights.shape if routes else (len(x), 1)
    columns = width if routes else x.shape[1]
    words = row_words(width) if as_codes else columns
    out = activations(rows, k * words)
    launch(
        _round_inputs,
        rows,
        out.numpy().reshape(rows * k, words),
        x.numpy().reshape(rows * x.shape[1] // columns, columns),
        scales.numpy(),
        routes.experts.numpy().reshape(-1) if routes else _NO_EXPERTS,
        k,
        k * columns // x.shape[1],
        width,
        int(as_codes),
        width if as_codes else rounding.group or width,
        _method(rounding),
        float(rounding.max_magnitude),
        *Grid.of(rounding.encoding),
    )
    return out


def _method(rounding: Rounding) -> int:
    if rounding.is_static:
        return _STATIC
    if rounding.encoding is Encoding.E2M1:
        return _NVFP4
    if rounding.power_of_two:
        return _POWER_OF_TWO
    return _SYMMETRIC if rounding.symmetric else _ASYMMETRIC


@simd.operation(VECTOR, VECTOR)
def _power_of_two_below(builder: Any, x: Any) -> Any:
    exponents = simd.spread(builder, simd.I32(0x7F800000))
    return builder.bitcast(builder.and_(builder.bitcast(x, simd.INTS), exponents), simd.FLOATS)


@simd.operation(types.void, types.Array, types.int64, VECTOR)
def _store_codes(builder: Any, words: Any, index: Any, values: Any) -> None:
    """Write 16 whole numbers, `STEP` to a word."""
    shifted = builder.fadd(values, simd.spread(builder, simd.F32(simd.ROUNDER)))
    narrow = ir.VectorType(ir.IntType(32 // STEP), LANES)
    codes = builder.trunc(builder.bitcast(shifted, simd.INTS), narrow)
    builder.store(codes, builder.bitcast(builder.gep(words, [index]), narrow.as_pointer()), align=4)


@inlined
def _nearest(x: simd.Vector, grid: tuple[float, float, float, float]) -> simd.Vector:
    """The nearest value of a `Grid`. NaN stays NaN."""
    low, high, factor, least = grid
    x = where(above(x, high), high, where(above(low, x), low, x))
    offset = simd.maximum(_power_of_two_below(x) * factor, least)
    offset = where(above(0.0, x), 0.0 - offset, offset)
    return (x + offset) - offset


@inlined
def _dynamic_scale(
    x: np.ndarray,
    method: int,
    max_magnitude: float,
    global_scale: simd.Vector,
    grid: tuple[float, float, float, float],
) -> tuple[simd.Vector, simd.Vector]:
    """The scale and the zero point of one group of columns."""
    highs, negated_lows = simd.splat(0.0), simd.splat(0.0)
    for i in range(0, len(x), LANES):
        values = load(x, i, first(len(x) - i), 0.0)
        highs, negated_lows = simd.maximum(values, highs), simd.maximum(0.0 - values, negated_lows)
    high, negated_low = simd.splat(simd.lane_max(highs)), simd.splat(simd.lane_max(negated_lows))
    if method == _ASYMMETRIC:
        scale = (high + negated_low) / (grid[1] - grid[0])
        scale = where(above(scale, 0.0), scale, LEAST_SCALE)
        return scale, _nearest(negated_low / scale + grid[0], grid)

    magnitude = simd.maximum(high, negated_low)
    magnitude = where(above(magnitude, max_magnitude), max_magnitude, magnitude)
    scale = magnitude / ((grid[1] - grid[0]) / 2)
    if method == _NVFP4:
        scale = _nearest(global_scale * scale, _E4M3)
        return where(above(scale, 0.0), scale, LEAST_E4M3_SCALE) / global_scale, simd.splat(0.0)
    if method == _POWER_OF_TWO:
        below = _power_of_two_below(scale)
        scale = where(above(scale, below), below * 2.0, below)
    return where(above(scale, 0.0), scale, LEAST_SCALE), simd.splat(0.0)


@inlined
def _write_codes(
    target: np.ndarray,
    source: np.ndarray,
    scale: simd.Vector,
    zero: simd.Vector,
    grid: tuple[float, float, float, float],
) -> None:
    """A row as `integer_tiles` reads it. No code stands for NaN, so the row's scale carries it."""
    totals = simd.splat(0.0)
    for i in range(0, len(source), LANES):
        codes = _nearest(load(source, i, first(len(source) - i), 0.0) / scale + zero, grid)
        _store_codes(target, FIRST_CODE + i // STEP, codes)
        totals = totals + (codes - zero)
    total = simd.lane_sum(totals)
    target[SCALE], target[TOTAL] = simd.lane_max(scale), total
    target[ZERO_POINT] = simd.lane_max(zero)
    if np.isnan(total):
        target[SCALE], target[ZERO_POINT], target[TOTAL] = total, 0, 0


@helper
def _round_inputs(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,  # [rows * k, columns], or as wide as a row of codes
    x: np.ndarray,  # [rows * k / copies, columns]
    scales: np.ndarray,
    experts: np.ndarray,
    k: int,
    copies: int,
    width: int,
    as_codes: int,
    group: int,
    method: int,
    max_magnitude: float,
    low: float,
    high: float,
    factor: float,
    least: float,
) -> None:
    grid, columns = (low, high, factor, least), x.shape[1]
    for choice in share(rows * k, part, parts):
        source, target = x[choice // copies], out[choice]
        own = scales[experts[choice] if len(experts) else 0]
        for start in range(0, width, group):
            stop = min(start + group, width)
            scale, zero = simd.splat(own[0]), simd.splat(own[1])
            if method != _STATIC:
                scale, zero = _dynamic_scale(source[start:stop], method, max_magnitude, scale, grid)
            if as_codes:
                _write_codes(target, source, scale, zero, grid)
                continue
            for i in range(start, stop, LANES):
                lanes = first(stop - i)
                codes = _nearest(load(source, i, lanes, 0.0) / scale + zero, grid)
                store(target, i, lanes, (codes - zero) * scale)
        for i in range(width, columns, LANES):
            store(target, i, first(columns - i), load(source, i, first(columns - i), 0.0))
