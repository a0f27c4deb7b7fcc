"""How a product reads a tile of its weights, which it widens in registers if they are quantised."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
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
def decode(
    codes: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    """The float32 values of uint8 codes. No instruction here needs a GPU that knows FP8."""
    if SHIFT is None:
        # Putting a code in the low bits of the float 2**23 adds it to that float. Converting an
        # integer is far slower.
        biased = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        values = biased - (2.0**23 + 2 ** (BITS - 1))
    else:
        wide = codes.to(tl.uint16)
        bits = (wide >> (BITS - 1) << 15) | ((wide & (2 ** (BITS - 1) - 1)) << SHIFT)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * FACTOR
    return values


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
) -> tl.tensor:
    """[tile, STEP] from column `start`, in float32 if quantised. Past the edges it is finite."""
    if scales is None:
        k = start + tl.arange(0, STEP)[None, :]
        tile = tl.load(weight + row * INPUTS + k, is_row & (k < INPUTS), 0.0)
    else:
        ROW_BYTES: tl.constexpr = (INPUTS * BITS + 7) // 8
        STEP_BYTES: tl.constexpr = STEP * BITS // 8
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        byte = start // STEP * STEP_BYTES + tl.arange(0, STEP_BYTES)[None, :]
        codes = tl.load(weight + row * ROW_BYTES + byte, is_row & (byte < ROW_BYTES), 0)
        if BITS == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        values = decode(codes, BITS, SHIFT, FACTOR).reshape(row.shape[0], STEP // SPAN, SPAN)

        group = (start + tl.arange(0, STEP // SPAN)[None, :] * SPAN) // GROUP
        at, inside = row * GROUPS + group, is_row & (group < GROUPS)
        stored = tl.load(scales + at, inside, 0)
        if stored.dtype == tl.uint8:
            scale = decode(stored, 8, E4M3_SHIFT, E4M3_FACTOR)
        else:
            scale = stored.to(tl.float32)
        if global_scales is not None:
            overall = tl.load(global_scales + row, is_row, 1.0)
            scale = tl.div_rn(scale, overall) if DIVIDES else scale * overall
        if zero_points is not None:
            values -= tl.load(zero_points + at, inside, 0).to(tl.float32)[:, :, None]
        tile = (values * scale[:, :, None]).reshape(row.shape[0], STEP)
    return tile
