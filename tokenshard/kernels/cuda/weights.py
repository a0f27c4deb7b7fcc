"""How a product reads a tile of its weights, which it widens in registers if they are quantised."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.runtime import INTERPRETED
from tokenshard.kernels.quantised import AS_FLOAT16, Encoding, QuantisedWeight, Weight
from tokenshard.utils import cdiv

E4M3_SHIFT, E4M3_FACTOR = map(tl.constexpr, AS_FLOAT16[Encoding.E4M3])


def aligned(weight: Weight) -> Weight:
    if isinstance(weight, QuantisedWeight):
        return weight.map(runtime.align)
    return runtime.align(weight)


def pointers(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The first four arguments of `load_weights`."""
    if isinstance(weight, QuantisedWeight):
        return weight.codes, weight.scales, weight.zero_points, weight.global_scales
    return weight, None, None, None


def constants(weight: Weight, step: int) -> dict[str, Any]:
    """The constants of `load_weights` that describe the format."""
    if not isinstance(weight, QuantisedWeight):
        return dict.fromkeys(["BITS", "SHIFT", "FACTOR", "GROUP", "SPAN", "DIVIDES"])
    shift, factor = AS_FLOAT16.get(weight.encoding, (None, None))
    group = weight.group if weight.group < weight.columns else cdiv(weight.columns, step) * step
    return {
        "BITS": weight.encoding.bits,
        "SHIFT": shift,
        "FACTOR": factor,
        "GROUP": group,
        "SPAN": math.gcd(group, step),
        "DIVIDES": weight.divides,
    }


@triton.jit
def _pairs(codes: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """uint32 words that hold two adjacent codes, each `SHIFT` bits above the bottom of its half.

    One instruction then serves both. Beside a 4-bit code lie stray bits, which the caller masks.
    """
    if BITS == 4:
        pairs = codes.to(tl.uint32) * (0x1001 << SHIFT)
    else:
        first, second = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
        pairs = (first.to(tl.uint32) | second.to(tl.uint32) << 16) << SHIFT
    return pairs


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _by_row(BITS: tl.constexpr, is_row: tl.tensor) -> tl.tensor:
    """A constant that the compiler cannot fold, which saves instructions in two ways.

    It lies in a register, so one instruction can apply it with another constant. And Triton then
    widens whole vectors of codes in each thread, not the scattered bytes that a product wants.
    """
    return tl.where(is_row, BITS, 0).to(tl.uint32)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    if runtime.compiles_for(89):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        wide = codes.to(tl.uint16)
        bits = (wide >> 7 << 15) | ((wide & 0x7F) << E4M3_SHIFT)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * E4M3_FACTOR
    return values


@triton.jit
def divide_e4m3(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`tl.div_rn` for E4M3 values, in three instructions each while the divisor stays the same."""
    inverse = tl.div_rn(1.0, divisor)
    estimate = values * inverse
    error = runtime.fma(estimate, tl.where(inverse == 0, 0.0, -divisor), values)
    return runtime.fma(error, inverse, estimate)


@triton.jit
def _integers(
    codes: tl.tensor,
    zero_points: tl.tensor,  # [tile, spans], or None
    is_row: tl.tensor,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """[tile, spans, SPAN]: the values of integer codes, less their zero points, exactly.

    Putting a code in the low bits of a float whose last place is 1 adds it to that float.
    Converting an integer is far slower.
    """
    ORIGIN: tl.constexpr = 128 if HALF.is_bf16() else 1024
    origins = _by_row(0x43004300 if HALF.is_bf16() else 0x64006400, is_row)
    biased = _halves(_pairs(codes, BITS, 0) & (2**BITS - 1) * 0x10001 | origins, HALF)
    if INTERPRETED:  # It has no arithmetic in bfloat16.
        biased = biased.to(tl.float32)
    zero = tl.full((1, 1), ORIGIN + 2 ** (BITS - 1), tl.float32)
    if zero_points is not None:
        zero = zero + zero_points.to(tl.float32)
    biased = biased.reshape(biased.shape[0], biased.shape[1] // SPAN, SPAN)
    return biased - zero.to(biased.dtype)[:, :, None]


@triton.jit
def _floats(
    codes: tl.tensor, is_row: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """float16: the values of float codes, divided by their factor in `AS_FLOAT16`."""
    signs = _pairs(codes, BITS, 16 - BITS) & 0x80008000
    sizes = _pairs(codes, BITS, SHIFT) & _by_row(((2 ** (BITS - 1) - 1) << SHIFT) * 0x10001, is_row)
    return _halves(signs | sizes, tl.float16)


@triton.jit
def _float_scales(
    stored: tl.tensor,
    global_scales: tl.tensor,
    row: tl.tensor,
    DIVIDES: tl.constexpr,
    FACTOR: tl.constexpr,
) -> tl.tensor:
    """`QuantisedWeight.float_scales` times a power of two, which changes no rounding."""
    scale = decode_e4m3(stored) if stored.dtype == tl.uint8 else stored.to(tl.float32)
    if global_scales is None:
        scale *= FACTOR
    elif DIVIDES:
        divisor = tl.load(global_scales + row) * (1 / FACTOR)
        scale = (
            divide_e4m3(scale, divisor) if stored.dtype == tl.uint8 else tl.div_rn(scale, divisor)
        )
    else:
        scale *= tl.load(global_scales + row) * FACTOR
    return scale


@triton.jit
def load_weights(
    weight: tl.tensor,  # [rows, INPUTS], or the codes of a `QuantisedWeight`
    scales: tl.tensor,  # These three are that class's too, or None.
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    row: tl.tensor,  # int64 [tile, 1]
    is_row: tl.tensor,  # [tile, 1]: whether the matrix has that row
    start: tl.tensor,  # a multiple of STEP
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    SHIFT: tl.constexpr,  # With FACTOR, the encoding's entry in `AS_FLOAT16`; None for integers.
    FACTOR: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # the most columns of a step that always share a scale
    DIVIDES: tl.constexpr,
    DTYPE: tl.constexpr,
    OVERRUNS: tl.constexpr,  # whether any step passes the last column
) -> tl.tensor:
    """[tile, STEP] of `DTYPE`, from column `start`. Past the last column it is finite."""
    if scales is None:
        if row.shape[0] > 64 and not runtime.compiles_wide():
            # No registers are left for the rows' masks, so missing rows repeat the first.
            row, is_row = tl.where(is_row, row, 0), True
        k = start + tl.arange(0, STEP)[None, :]
        tile = tl.load(weight + row * INPUTS + k, (k < INPUTS) & is_row, 0.0)
    else:
        ROW_BYTES: tl.constexpr = (INPUTS * BITS + 7) // 8
        STEP_BYTES: tl.constexpr = STEP * BITS // 8
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        SPANS: tl.constexpr = STEP // SPAN
        # Masks cost instructions in every turn, so rows that the matrix lacks repeat its first.
        row, step = tl.where(is_row, row, 0), tl.cast(start, tl.uint32) // STEP
        byte, first_byte = tl.arange(0, STEP_BYTES)[None, :], (step * STEP_BYTES).to(tl.int32)
        at = weight + row * ROW_BYTES + byte + first_byte
        codes = tl.load(at, first_byte + byte < ROW_BYTES, 0) if OVERRUNS else tl.load(at)
        group = ((step * SPANS + tl.arange(0, SPANS)[None, :]) // (GROUP // SPAN)).to(tl.int32)
        group = row * GROUPS + (tl.minimum(group, GROUPS - 1) if OVERRUNS else group)
        stored = tl.load(scales + group)

        if SHIFT is None:
            # A product of two half floats is exact in float32, so it may as well be rounded at
            # once. But bfloat16 has no room for an 8-bit code.
            HAS_ROOM: tl.constexpr = DTYPE.is_fp16() or (DTYPE.is_bf16() and BITS == 4)
            IN_DTYPE: tl.constexpr = HAS_ROOM and stored.dtype == DTYPE and global_scales is None
            HALF: tl.constexpr = DTYPE if IN_DTYPE else tl.float16
            zero = None if zero_points is None else tl.load(zero_points + group)
            values = _integers(codes, zero, is_row, BITS, SPAN, HALF)
            if IN_DTYPE and not INTERPRETED:
                scale = stored
            else:
                scale = _float_scales(stored, global_scales, row, DIVIDES, 1.0)
        elif SHIFT == E4M3_SHIFT and FACTOR == E4M3_FACTOR and runtime.compiles_for(89):
            values = decode_e4m3(codes)
            scale = _float_scales(stored, global_scales, row, DIVIDES, 1.0)
        else:
            values = _floats(codes, is_row, BITS, SHIFT)
            scale = _float_scales(stored, global_scales, row, DIVIDES, FACTOR)
        values = values.reshape(row.shape[0], SPANS, SPAN).to(scale.dtype)
        tile = (values * scale[:, :, None]).reshape(row.shape[0], STEP)
    return tile.to(DTYPE)
