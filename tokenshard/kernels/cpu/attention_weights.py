"""Attention's weights: the exponentials of one query's scores, before they are divided."""

import math
from typing import Any

import numpy as np

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.bfloat16 import store_pairs
from tokenshard.kernels.cpu.jit import helper, inlined
from tokenshard.kernels.cpu.simd import ALL, FLOATS, I32, INTS, LANES, VECTOR, first, load, store

_BIAS = 127  # of a float32's exponent
# 2 ** x for x within a half of zero, to a relative 1.1e-4. bfloat16 itself rounds by up to 4e-3.
_CUBIC = 0.0550089, 0.2422110, 0.6932829


@helper
def weigh(row: np.ndarray, start: int, stop: int, scale: float, sink: float) -> float:
    """Turn the scores `row[start:stop]` into weights, and return their sum with the sink's."""
    peak, total = _peak(row, start, stop), simd.splat(0.0)
    for i in range(start // LANES * LANES, stop, LANES):
        weights = simd.exp((load(row, i, ALL, 0.0) - peak) * scale)
        store(row, i, ALL, weights)
        total = total + weights
    return simd.lane_sum(total) + _sink_weight(sink, peak * scale)


@helper
def weigh_as_pairs(row: np.ndarray, start: int, stop: int, scale: float, sink: float) -> float:
    """Like `weigh`, in bfloat16: the weight of score `i` goes into the pair `row[i // 2]`."""
    peak, total = _peak(row, start, stop), simd.splat(0.0)
    factor = np.float32(scale / math.log(2))
    for i in range(start // LANES * LANES, stop, LANES):
        weights = _coarse_exp2((load(row, i, ALL, 0.0) - peak) * factor)
        store_pairs(row, i // 2, weights)
        total = total + weights
    return simd.lane_sum(total) + _sink_weight(sink, peak * scale)


@inlined
def _sink_weight(sink: float, peak: float) -> float:
    """A sink far above the peak overflows to infinity, which rightly makes the output zero."""
    return math.exp(sink - peak) if sink != -np.inf else 0.0


@inlined
def _peak(row: np.ndarray, start: int, stop: int) -> float:
    """The best score. The rest of the first and last vectors is set to minus infinity."""
    low, last = start // LANES * LANES, stop // LANES * LANES
    store(row, low, first(start - low), -np.inf)
    store(row, last, ~first(stop - last), -np.inf)
    # Two running maxima, since each must wait for its last result.
    even, odd = load(row, last, ALL, 0.0), load(row, low, ALL, 0.0)
    for i in range(low, last, 2 * LANES):
        even = simd.maximum(load(row, i, ALL, 0.0), even)
        odd = simd.maximum(load(row, i + LANES, ALL, 0.0), odd)
    return simd.lane_max(simd.maximum(even, odd))


@inlined
def _coarse_exp2(x: simd.Vector) -> simd.Vector:
    """2 to the `x <= 0`, well enough for bfloat16; 0 below -126.5, and NaN for NaN."""
    x = simd.maximum(-float(_BIAS), x)
    biased = x + (simd.ROUNDER + _BIAS)
    rest = x - (biased - (simd.ROUNDER + _BIAS))
    series = simd.fma(simd.fma(simd.fma(rest, _CUBIC[0], _CUBIC[1]), rest, _CUBIC[2]), rest, 1.0)
    return series * _as_exponent(biased)


@simd.operation(VECTOR, VECTOR)
def _as_exponent(builder: Any, biased: Any) -> Any:
    """The power of two whose exponent field stands in the low bits of `biased`."""
    bits = builder.shl(builder.bitcast(biased, INTS), simd.spread(builder, I32(23)))
    return builder.bitcast(bits, FLOATS)
