"""Products in bfloat16. Activations stay float32, and are rounded on their way into a product.

The processor's dot-product instruction takes two steps of a sum's depth at once. So its operands
are arrays of *pairs*: each uint32 holds two bfloat16 values that are adjacent in depth. Kernels
move a pair as if it were one float32, and only `multiply_add` looks inside.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import HAS_BFLOAT16, inlined
from tokenshard.kernels.cpu.simd import FLOATS, I32, INTS, LANES, VECTOR, first, load, store

_PAIRS = ir.VectorType(simd.BF16, 2 * LANES)


def as_words(tensor: Tensor) -> np.ndarray:
    """The tensor's memory, with bfloat16 as pairs along the last axis."""
    return (tensor.view(torch.uint32) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def multiply_add(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Emit `total + a * b` for vectors of floats, or of pairs, whose second halves go first."""
    if a.type == FLOATS:
        return simd.call(builder, "llvm.fma.v16f32", FLOATS, a, b, total)
    if HAS_BFLOAT16:
        pairs = builder.bitcast(a, _PAIRS), builder.bitcast(b, _PAIRS)
        return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    for half in (1, 0):
        total = multiply_add(builder, _half(builder, a, half), _half(builder, b, half), total)
    return total


def _half(builder: Any, pairs: Any, half: int) -> Any:
    if half:
        return builder.bitcast(builder.and_(pairs, simd.spread(builder, I32(-65536))), FLOATS)
    return builder.bitcast(builder.shl(pairs, simd.spread(builder, I32(16))), FLOATS)


@simd.operation(types.int64, types.Array)
def per_word(builder: Any, array: Any) -> Any:
    """How many values an element of this array holds. It is a constant, so a test of it is free."""
    return simd.I64(2 if array.type.pointee == I32 else 1)


@simd.operation(VECTOR, VECTOR, types.boolean)
def half_of(builder: Any, words: Any, second: Any) -> Any:
    """The first or second value of each pair."""
    pairs = builder.bitcast(words, INTS)
    return builder.select(second, _half(builder, pairs, 1), _half(builder, pairs, 0))


@simd.operation(types.void, types.Array, types.int64, VECTOR)
def store_pairs(builder: Any, array: Any, index: Any, values: Any) -> None:
    """Round 16 values, and write them as 8 pairs into an array of 32-bit elements."""
    pointer = builder.bitcast(builder.gep(array, [index]), simd.SHORTS.as_pointer())
    builder.store(simd.narrow(builder, values), pointer, align=4)


@simd.operation(VECTOR, VECTOR, VECTOR)
def _pair_up(builder: Any, low: Any, high: Any) -> Any:
    """32 values, rounded, as 16 pairs."""
    return builder.bitcast(simd.narrow_both(builder, low, high), FLOATS)


@inlined
def to_words(out: np.ndarray, x: np.ndarray) -> None:
    """Copy a row of float32, as pairs if `out` holds pairs. An odd last value pairs with zero."""
    size = per_word(out)
    for i in range(0, len(x), size * LANES):
        words = load(x, i, first(len(x) - i), 0.0)
        if size == 2:
            words = _pair_up(words, load(x, i + LANES, first(len(x) - i - LANES), 0.0))
        store(out, i // size, first(len(out) - i // size), words)


@inlined
def to_operands(out: np.ndarray, x: np.ndarray, rounds: int) -> None:
    """Like `to_words`. If it `rounds`, float32 words are rounded to bfloat16 as well."""
    if per_word(out) == 2 or not rounds:
        to_words(out, x)
        return
    for i in range(0, len(x), LANES):
        lanes = first(len(x) - i)
        store(out, i, lanes, simd.round_to_bfloat16(load(x, i, lanes, 0.0)))
