"""Rounds keys and values on their way into a cache, and widens them on their way out.

Numba has no 16-bit floats, so an array of uint16 stands for bfloat16, and one of int16 for float16.
`kernels.cache_formats` describes the codes and their scales.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from torch import Tensor

from tokenshard.kernels.cache_formats import LARGEST, NAN_CODE, SCALE_OF_ZEROS, are_per_token
from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined
from tokenshard.kernels.cpu.simd import F32, I16, I32, LANES, first, load, store

_AS_INTEGERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_SCALES = np.empty((0, 0, 0, 0), np.float32)
_FLOAT16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
_INLINED = {"forceinline": True, "_nrt": False, "error_model": "numpy"}


def as_elements(cached: Tensor) -> np.ndarray:
    return cached.view(_AS_INTEGERS.get(cached.dtype, cached.dtype)).numpy()


def as_scales(scales: Tensor | None) -> np.ndarray:
    """Always [blocks, 2, heads, positions]. Static scales have one block of one position."""
    if scales is None:
        return _NO_SCALES
    return scales.numpy() if are_per_token(scales) else scales.numpy()[None, :, :, None]


@inlined
def is_per_token(scales: np.ndarray) -> bool:
    return scales.shape[3] > 1


@inlined
def scale_at(scales: np.ndarray, at: tuple[int, int, int, int]) -> np.float32:
    """`at` is the block, 0 for a key or 1 for a value, the head, and the place in the block."""
    if is_per_token(scales):
        return scales[at]
    return scales[0, at[1], at[2], 0] if len(scales) else np.float32(1)


@helper
def write(
    out: np.ndarray, x: np.ndarray, scales: np.ndarray, at: tuple[int, int, int, int]
) -> None:
    """Round one head's key or value to the format of `out`. `at` is as in `scale_at`."""
    if is_per_token(scales):
        largest = simd.splat(0.0)
        for i in range(0, len(x), LANES):
            values = load(x, i, first(len(x) - i), 0.0)
            largest = simd.maximum(simd.maximum(values, 0.0 - values), largest)
        scale = simd.lane_max(largest) / np.float32(LARGEST)
        scales[at] = scale if scale else SCALE_OF_ZEROS
    _encode(out, x, scale_at(scales, at))


def read(out: np.ndarray, stored: np.ndarray, scale: np.float32) -> None:
    """Widen `stored` to float32. Only codes have a scale. This exists in compiled code only."""


def _encode(out: np.ndarray, x: np.ndarray, scale: np.float32) -> None:
    """The inverse of `read`. An infinite key could score minus infinity, so it becomes NaN."""


@overload(read, jit_options=_INLINED)
def _read_for(out, stored, scale):  # type: ignore[no-untyped-def]  # Numba compares annotations.
    def by_element(out, stored, scale):  # type: ignore[no-untyped-def]
        for i in range(len(stored)):
            out[i] = _widen(stored[i]) * scale

    def by_vector(out, stored, scale):  # type: ignore[no-untyped-def]
        for i in range(0, len(stored), LANES):
            lanes = first(len(stored) - i)
            store(out, i, lanes, load(stored, i, lanes, 0.0))

    return by_element if stored.dtype in (types.uint8, types.int16) else by_vector


@overload(_encode, jit_options=_INLINED)
def _encode_for(out, x, scale):  # type: ignore[no-untyped-def]
    def to_codes(out, x, scale):  # type: ignore[no-untyped-def]
        for i in range(len(x)):
            out[i] = _nearest_code(x[i] / scale) if abs(x[i]) < np.inf else NAN_CODE

    def to_float16(out, x, scale):  # type: ignore[no-untyped-def]
        for i in range(len(x)):
            out[i] = _float16_bits(x[i] if abs(x[i]) < _FLOAT16_OVERFLOW else np.nan)

    def by_vector(out, x, scale):  # type: ignore[no-untyped-def]
        for i in range(0, len(x), LANES):
            values = load(x, i, first(len(x) - i), 0.0)
            store(out, i, first(len(x) - i), simd.fma(values, 0.0, values))

    return {types.uint8: to_codes, types.int16: to_float16}.get(out.dtype, by_vector)


@inlined
def _nearest_code(value: float) -> int:
    size = np.minimum(abs(value), np.float32(LARGEST))
    bits = simd.float_bits(size)
    # Of a float32's 23 binary places, three are kept. Its exponent's bias is 120 more than E4M3's.
    code = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    if size < 2.0**-6:  # Subnormal codes count steps of 2**-9, which is the last place of 2**14.
        code = simd.float_bits(size + np.float32(2**14)) & 15
    return code | (simd.float_bits(value) >> 24 & 0x80)


@simd.operation(types.int16, types.float32)
def _float16_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


def emit_widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """Emit the float32 value of an element of Numba type `dtype`, or of a vector of them."""

    def of(element: Any) -> Any:
        is_vector = isinstance(stored.type, ir.VectorType)
        return ir.VectorType(element, stored.type.count) if is_vector else element

    def from_float16(bits: Any) -> Any:
        return builder.fpext(builder.bitcast(bits, of(ir.HalfType())), of(F32))

    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, of(I32)), of(I32)(16)), of(F32))
    if dtype == types.int16:
        return from_float16(stored)
    # As in `AS_FLOAT16`, but the code of NaN carries into the exponent's top bit, and stays NaN.
    shorts = of(I16)
    bits = builder.and_(builder.shl(builder.sext(stored, shorts), shorts(7)), shorts(~0x4000))
    carry = builder.and_(builder.add(bits, shorts(0x80)), shorts(0x4000))
    return builder.fmul(from_float16(builder.or_(bits, carry)), of(F32)(256.0))


@intrinsic
def _widen(_: Any, stored: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_widen(builder, args[0], stored)

    return types.float32(stored), generate
