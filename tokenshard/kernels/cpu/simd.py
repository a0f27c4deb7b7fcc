"""A vector of 16 float32 lanes for Numba code.

The lane count is the same on every CPU (LLVM maps it to one AVX-512, two AVX2 or four NEON
registers), so a sum over lanes has one order. A set of lanes is an integer with a bit for each.

Numba has no bfloat16, so arrays of uint16 stand for it: `load` widens them, and `store` rounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tokenshard.kernels.cpu.jit import HAS_BFLOAT16, inlined
from tokenshard.kernels.sampling import MASS_BITS

LANES = 16
ALL = (1 << LANES) - 1

# These exist in compiled code only.
Vector = Any
Masses = Any  # an int64 in each lane: see `MASS_BITS`

I1, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
FLOATS, DOUBLES, INTS, LONGS, FLAGS = (ir.VectorType(t, LANES) for t in (F32, F64, I32, I64, I1))
SHORTS = ir.VectorType(I16, LANES)


class _BFloat16(ir.Type):
    """LLVM has this type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat16()


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS if numba_type == VECTOR else LONGS)


VECTOR, _masses = _VectorType("float32x16"), _VectorType("int64x16")


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def spread(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    """`scalar` in every lane."""
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(I32, lanes)(None))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to element `index` of an array, counted flat from its start."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def operation(result: Any, *params: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function for compiled code.

    Arguments are cast to `params`, a scalar given for a vector is spread, and an array arrives as a
    pointer to its first element.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = []
            for param, given, value in zip(params, signature.args, args, strict=True):
                if param is types.Array:
                    value = address(context, builder, given, value, I64(0))
                elif param is VECTOR and given is not VECTOR:
                    value = spread(builder, context.cast(builder, value, given, types.float32))
                else:
                    value = context.cast(builder, value, given, param)
                values.append(value)
            return emit(builder, *values)

        # Numba reads an intrinsic's arity from its signature.
        typers = {
            1: lambda _, a: (result(a), generate),
            2: lambda _, a, b: (result(a, b), generate),
            3: lambda _, a, b, c: (result(a, b, c), generate),
            4: lambda _, a, b, c, d: (result(a, b, c, d), generate),
        }
        return intrinsic(typers[len(params)])

    return decorate


def _flags(builder: Any, lanes: Any) -> Any:
    return builder.bitcast(builder.trunc(lanes, I16), FLAGS)


def _lanes(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, I16), I64)


def _at(builder: Any, array: Any, index: Any) -> tuple[Any, Any, str]:
    """The type of 16 elements, a pointer to those at `index`, and their name in an intrinsic's."""
    stored, name = (SHORTS, "v16i16") if array.type.pointee == I16 else (FLOATS, "v16f32")
    return stored, builder.bitcast(builder.gep(array, [index]), stored.as_pointer()), name


def widen(builder: Any, shorts: Any) -> Any:
    """From bfloat16 lanes to float32."""
    bits = builder.shl(builder.zext(shorts, INTS), spread(builder, I32(16)))
    return builder.bitcast(bits, FLOATS)


def narrow(builder: Any, floats: Any) -> Any:
    """From float32 lanes to the nearest bfloat16, with ties to even."""
    if HAS_BFLOAT16:
        name, result = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BF16, LANES)
        return builder.bitcast(call(builder, name, result, floats), SHORTS)
    bits, sixteen = builder.bitcast(floats, INTS), spread(builder, I32(16))
    odd = builder.and_(builder.lshr(bits, sixteen), spread(builder, I32(1)))
    rounded = builder.add(builder.add(bits, odd), spread(builder, I32(0x7FFF)))
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    rounded = builder.select(is_nan, spread(builder, I32(0x7FC00000)), rounded)
    return builder.trunc(builder.lshr(rounded, sixteen), SHORTS)


def narrow_both(builder: Any, low: Any, high: Any) -> Any:
    """Like `narrow`, from two vectors to one of twice the lanes."""
    if HAS_BFLOAT16:
        name, result = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BF16, 2 * LANES)
        both = call(builder, name, result, high, low)
        return builder.bitcast(both, ir.VectorType(I16, 2 * LANES))
    in_order = ir.VectorType(I32, 2 * LANES)(list(range(2 * LANES)))
    return builder.shuffle_vector(narrow(builder, low), narrow(builder, high), in_order)


def _whole_or_part(builder: Any, lanes: Any) -> Any:
    """Branch on whether these are all lanes: with AVX2, a masked access is far the slower."""
    return builder.if_else(builder.icmp_signed("==", lanes, I64(ALL)), likely=True)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all lanes, by halves."""
    width = LANES
    while width > 1:
        width //= 2
        halves = [ir.VectorType(I32, width)(list(range(s, s + width))) for s in (0, width)]
        vector = combine(*(builder.shuffle_vector(vector, vector, half) for half in halves))
    return builder.extract_element(vector, I32(0))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@operation(VECTOR, VECTOR)
def splat(builder: Any, value: Any) -> Any:
    return value


@operation(VECTOR, types.Array, types.int64, types.int64, VECTOR)
def load(builder: Any, array: Any, index: Any, lanes: Any, fill: Any) -> Any:
    """`array[index + lane]` in the given lanes, `fill` in the others, which are not read."""
    stored, pointer, name = _at(builder, array, index)
    result = cgutils.alloca_once(builder, stored)
    with _whole_or_part(builder, lanes) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=2), result)
        with part:
            fill = fill if stored == FLOATS else narrow(builder, fill)
            args = pointer, I32(2), _flags(builder, lanes), fill
            builder.store(call(builder, f"llvm.masked.load.{name}.p0", stored, *args), result)
    return builder.load(result) if stored == FLOATS else widen(builder, builder.load(result))


@operation(types.void, types.Array, types.int64, types.int64, VECTOR)
def store(builder: Any, array: Any, index: Any, lanes: Any, value: Any) -> None:
    stored, pointer, name = _at(builder, array, index)
    value = value if stored == FLOATS else narrow(builder, value)
    with _whole_or_part(builder, lanes) as (whole, part):
        with whole:
            builder.store(value, pointer, align=2)
        with part:
            args = value, pointer, I32(2), _flags(builder, lanes)
            call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), *args)


def emit_prefetch(builder: Any, array: Any, index: Any) -> None:
    """Ask for the cache line of `array[index]`, which may lie outside the array."""
    line = builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))


prefetch = operation(types.void, types.Array, types.int64)(emit_prefetch)


@operation(VECTOR, VECTOR)
def round_to_bfloat16(builder: Any, value: Any) -> Any:
    return widen(builder, narrow(builder, value))


@operation(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fma.v16f32", FLOATS, a, b, c)


@operation(VECTOR, VECTOR, VECTOR)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return _larger(builder, a, b)


@operation(VECTOR, types.int64, VECTOR, VECTOR)
def where(builder: Any, lanes: Any, a: Any, b: Any) -> Any:
    return builder.select(_flags(builder, lanes), a, b)


@operation(types.int64, VECTOR, VECTOR)
def above(builder: Any, a: Any, b: Any) -> Any:
    """The lanes in which `a > b`."""
    return _lanes(builder, builder.fcmp_ordered(">", a, b))


@operation(types.int64, VECTOR, VECTOR)
def at_least(builder: Any, a: Any, b: Any) -> Any:
    """The lanes in which `a >= b`."""
    return _lanes(builder, builder.fcmp_ordered(">=", a, b))


@operation(types.float32, VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@operation(types.float32, VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda a, b: _larger(builder, a, b))


@operation(types.int64, types.int64)
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@operation(types.int64, types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, I1(0))


@operation(types.int64, types.float32)
def float_bits(builder: Any, value: Any) -> Any:
    return builder.sext(builder.bitcast(value, I32), I64)


@operation(types.int64, types.int64, types.int64)
def multiply_high(builder: Any, a: Any, b: Any) -> Any:
    """The top half of the unsigned 128-bit product."""
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


@operation(VECTOR, VECTOR, types.float64, types.float64)
def scaled_gap(builder: Any, vector: Any, origin: Any, scale: Any) -> Any:
    """`(vector - origin) * scale`, taken in float64 so that no temperature overflows it."""
    gap = builder.fsub(builder.fpext(vector, DOUBLES), spread(builder, origin))
    return builder.fptrunc(builder.fmul(gap, spread(builder, scale)), FLOATS)


@operation(_masses, VECTOR)
def masses(builder: Any, weights: Any) -> Any:
    """The integer masses of weights between 0 and 1."""
    # Adding 2**12 leaves the weight, rounded to MASS_BITS binary places, in the low bits. Unlike a
    # conversion to int64, this is a vector instruction on every CPU.
    shift = spread(builder, F64(2.0 ** (52 - MASS_BITS)))
    shifted = builder.fadd(builder.fpext(weights, DOUBLES), shift)
    return builder.sub(builder.bitcast(shifted, LONGS), builder.bitcast(shift, LONGS))


@operation(_masses, _masses, _masses)
def add_masses(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b)


@operation(types.int64, _masses)
def mass_sum(builder: Any, lanes: Any) -> Any:
    return _fold(builder, lanes, builder.add)


@operation(types.void, types.Array, types.int64, _masses)
def store_masses(builder: Any, array: Any, index: Any, lanes: Any) -> None:
    """Write all 16 into an int64 array."""
    builder.store(lanes, builder.bitcast(builder.gep(array, [index]), LONGS.as_pointer()), align=8)


@operation(VECTOR, VECTOR, VECTOR)
def _times_power_of_two(builder: Any, value: Any, exponent: Any) -> Any:
    """`exponent` holds an integer in the low bits of each lane."""
    bits = builder.shl(builder.bitcast(exponent, INTS), spread(builder, I32(23)))
    return builder.bitcast(builder.add(builder.bitcast(value, INTS), bits), FLOATS)


def _overload_operator(python: Callable[[Any, Any], Any], llvm: str) -> None:
    apply = operation(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: getattr(builder, llvm)(a, b))

    @overload(python, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # Numba wants the annotations of both to match
        return (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@inlined
def first(count: int) -> int:
    """The first `count` lanes; none if it is negative, and all if there are fewer."""
    return (1 << max(0, min(count, LANES))) - 1


@inlined
def prefetch_all(array: np.ndarray) -> None:
    """Ask for all of a contiguous array.

    A large step's activations do not fit in L2, and the processor fetches too little ahead itself.
    """
    for i in range(0, array.size, 64 // array.itemsize):
        prefetch(array, i)


ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


@inlined
def exp(x: Vector) -> Vector:
    """e to the `x <= 0`, within 2 units in the last place; 0 below -86, and NaN for NaN."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    twos = rounded - ROUNDER
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    series = splat(1 / 5040)
    for coefficient in _TAYLOR:
        series = fma(series, rest, coefficient)
    # Outside the range the maximum gives 0, or passes a NaN on.
    return where(at_least(x, -86.0), _times_power_of_two(series, rounded), maximum(0.0, x))
