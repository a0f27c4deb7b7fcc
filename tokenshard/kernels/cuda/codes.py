"""Products of 8-bit weights with the codes of their inputs, on the int8 and FP8 tensor cores.

A row of inputs is bytes: its codes, then each group's float32 scale, and then its zero point. Both
operands go to the tensor cores as they are stored, so int8 weights are held in two's complement.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.runtime import INTERPRETED
from tokenshard.kernels.cuda.weights import decode_e4m3
from tokenshard.kernels.quantised import Encoding, QuantisedWeight
from tokenshard.kernels.rounding import Rounding, are_int8_by_row
from tokenshard.utils import cdiv

# FP8 tensor cores drop low bits as they add, so each run of this many columns is summed from zero.
RUN = tl.constexpr(128)
_LINE = 128  # bytes


def multiplies_codes(weight: QuantisedWeight, roundings: Sequence[Rounding]) -> bool:
    if weight.encoding is not Encoding.E4M3:
        return are_int8_by_row(weight, roundings)
    groups = weight.group, *(input_group(rounding, weight.columns) for rounding in roundings)
    return (
        runtime.has_fp8_tensor_cores()
        and weight.global_scales is None
        and all(each.encoding is Encoding.E4M3 and each.symmetric for each in roundings)
        and all(group % RUN.value == 0 or group >= weight.columns for group in groups)
    )


def input_group(rounding: Rounding, width: int) -> int:
    """The columns that share a scale."""
    return width if rounding.is_static else min(rounding.group or width, width)


def row_bytes(rounding: Rounding, width: int) -> int:
    numbers = cdiv(width, input_group(rounding, width)) + 1
    return cdiv(4 * (cdiv(width, 4) + numbers), _LINE) * _LINE


@triton.jit
def numbers_of(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where the scales of a row of inputs begin."""
    return (row + (WIDTH + 3) // 4 * 4).to(tl.pointer_type(tl.float32))


@triton.jit
def _dot_fp8(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        a, b = decode_e4m3(a), decode_e4m3(b)
        # A run's sum is exact in float64, so the order that BLAS takes changes nothing.
        run = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        run = tl.dot(a, b)
    return run


@triton.jit
def multiply_codes(
    weight: tl.tensor,  # uint8 [rows, INPUTS]
    scales: tl.tensor,  # [rows, groups]
    row: tl.tensor,  # int64 [tile, 1]
    is_row: tl.tensor,  # [tile, 1]: whether the matrix has that row
    x: tl.tensor,  # [1, inputs]: where each row of inputs begins
    is_x: tl.tensor,  # [1, inputs]: whether there is such a row
    first: tl.tensor,  # a multiple of RUN
    LENGTH: tl.constexpr,
    INPUTS: tl.constexpr,
    IS_INT8: tl.constexpr,
    GROUP: tl.constexpr,
    INPUT_GROUP: tl.constexpr,
    HAS_ZERO_POINT: tl.constexpr,
) -> tl.tensor:
    """float32 [tile, inputs]: the product over `LENGTH` columns from the `first`, scaled."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    SCALES_RUNS: tl.constexpr = GROUP < INPUTS or INPUT_GROUP < INPUTS
    numbers, scales = numbers_of(x, INPUTS), scales + row * GROUPS
    if IS_INT8:
        weight, x = weight.to(tl.pointer_type(tl.int8)), x.to(tl.pointer_type(tl.int8))
    elif not INTERPRETED:
        weight = weight.to(tl.pointer_type(tl.float8e4nv))
        x = x.to(tl.pointer_type(tl.float8e4nv))

    total = tl.zeros((row.shape[0], x.shape[1]), tl.int32 if IS_INT8 else tl.float32)
    # A zero point multiplies the sum of each row's weights, which is the row's product with ones.
    ones, sums = tl.full((RUN, 16), 1, tl.int8), tl.zeros((row.shape[0], 16), tl.int32)
    for step in range(0, LENGTH, RUN):
        start = first + step
        k = start + tl.arange(0, RUN)
        left = tl.load(weight + row * INPUTS + k[None, :], is_row & (k[None, :] < INPUTS), 0.0)
        right = tl.load(x + k[:, None], is_x & (k[:, None] < INPUTS), 0.0)
        if IS_INT8:
            total = tl.dot(left, right, total, out_dtype=tl.int32)
            if HAS_ZERO_POINT:
                sums = tl.dot(left, ones, sums, out_dtype=tl.int32)
        elif SCALES_RUNS:
            inside = tl.minimum(start, INPUTS - 1)  # The last segment may end in runs of zeros.
            own = tl.load(scales + inside // GROUP, is_row, 0.0).to(tl.float32)
            other = tl.load(numbers + inside // INPUT_GROUP, is_x, 0.0)
            total = tl.fma(_dot_fp8(left, right) * own, other, total)
        else:
            # The compiler would hand a plain addition to the tensor cores.
            total = tl.fma(_dot_fp8(left, right), 1.0, total)

    if HAS_ZERO_POINT:
        total -= tl.max(sums, 1, keep_dims=True) * tl.load(numbers + 1, is_x, 0.0).to(tl.int32)
    result = total.to(tl.float32)
    if not SCALES_RUNS:
        result = result * tl.load(scales, is_row, 0.0).to(tl.float32) * tl.load(numbers, is_x, 0.0)
    return result
