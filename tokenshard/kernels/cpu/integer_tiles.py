"""The tile that multiplies int8 weights by the codes of their inputs, and sums in int32.

With AVX-512 VNNI, a step multiplies four bytes of the depth. AVX2's product of bytes would
saturate, so elsewhere both sides are widened to 16 bits and a step takes two. The sums are exact
either way.

A row of inputs is 32-bit words: its scale, its zero point and the sum of its codes less that zero
point, as float32, and then the codes. A panel is that of `quantised_tiles` with one group, but a
column's codes of one step are adjacent, and each column's sum of codes stands in the place of its
global scale.
"""

import contextlib
import functools
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from tokenshard.kernels.cpu import simd, tiles
from tokenshard.kernels.cpu.jit import HAS_VNNI
from tokenshard.kernels.cpu.quantised_tiles import (
    FIRST_GROUP,
    HEADER,
    Call,
    Format,
    emit_product,
    load_scales,
    read,
)
from tokenshard.kernels.cpu.simd import FLOATS, I16, I32, I64, INTS, LANES, spread
from tokenshard.kernels.cpu.tiles import PANEL_WIDTH
from tokenshard.kernels.quantised import QuantisedWeight
from tokenshard.kernels.rounding import Rounding, are_int8_by_row
from tokenshard.utils import cdiv

SCALE, ZERO_POINT, TOTAL, FIRST_CODE = range(4)  # the words of a row of inputs
STEP = 4 if HAS_VNNI else 2  # codes in a word
_I8 = ir.IntType(8)
_SHORTS, _PRODUCTS = (ir.VectorType(element, 2 * LANES) for element in (I16, I32))


def multiplies_codes(weight: QuantisedWeight, roundings: Sequence[Rounding]) -> bool:
    return platform.machine() == "x86_64" and are_int8_by_row(weight, roundings)


def row_words(depth: int) -> int:
    """The width of a row of inputs. Its codes are written in whole vectors."""
    return FIRST_CODE + cdiv(depth, LANES) * LANES // STEP


def integer_tile(builder: Any, form: Format, call: Call) -> None:
    codes = builder.bitcast(builder.gep(call.x[0], [I64(FIRST_CODE)]), I32.as_pointer())
    walk = functools.partial(_walk, builder, call.panels, form)
    emit_product(builder, call, codes, walk, _multiply_add)
    for index, panel in enumerate(call.panels):
        sums = builder.gep(call.out[0], [I64(index * PANEL_WIDTH)]), call.out[1]
        _scale_sums(builder, sums, call.x, panel, call.rows, form)


@contextlib.contextmanager
def _walk(builder: Any, panels: list[Any], form: Format) -> Iterator[tuple[Any, list[Any]]]:
    """A `tiles.Walk` down panels of one matrix, side by side."""
    depth = builder.load(builder.gep(builder.bitcast(panels[0], I64.as_pointer()), [I64(1)]))
    first = FIRST_GROUP + PANEL_WIDTH * form.scale_dtype.itemsize
    with tiles.rolled_loop(builder, tiles.emit_cdiv(builder, depth, I64(STEP))) as step:
        at, vectors = builder.add(I64(first), builder.mul(step, I64(STEP * PANEL_WIDTH))), []
        for panel in panels:
            for start in range(0, STEP * PANEL_WIDTH, STEP * LANES):
                codes = builder.gep(panel, [builder.add(at, I64(start))])
                if not start % 64:  # once for each cache line
                    tiles.prefetch(builder, codes)
                own = read(builder, codes, _I8, STEP * LANES)
                vectors.append(own if HAS_VNNI else builder.zext(own, _SHORTS))
        yield step, vectors


def _multiply_add(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Add the products of each lane's codes to the int32 whose bits `total` holds."""
    total = builder.bitcast(total, INTS)
    if HAS_VNNI:
        operands = total, builder.bitcast(b, INTS), a
        total = simd.call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, *operands)
        return builder.bitcast(total, FLOATS)
    # LLVM turns this into `vpmaddwd`, or into `vpdpwssd` if the processor has AVX-VNNI.
    wide = (builder.sext(builder.bitcast(each, _SHORTS), _PRODUCTS) for each in (a, b))
    products = builder.mul(*wide)
    picks = (INTS(list(range(start, 2 * LANES, 2))) for start in (0, 1))
    pairs = builder.add(*(builder.shuffle_vector(products, products, pick) for pick in picks))
    return builder.bitcast(builder.add(total, pairs), FLOATS)


def _scale_sums(
    builder: Any, sums: tuple[Any, Any], x: tuple[Any, Any], panel: Any, rows: Any, form: Format
) -> None:
    """Turn a tile's integers into its floats, in place.

    A weight's code is 128 more than its value, and an input's is its zero point more. So 128 times
    the inputs' total comes off each sum, and the zero point times the column's sum of codes. A sum
    may have wrapped around on the way, but the difference is exact.
    """
    scales = load_scales(builder, builder.gep(panel, [I64(FIRST_GROUP)]), form.scale_dtype)
    column_sums = read(builder, builder.gep(panel, [I64(HEADER)]), I32)
    with tiles.rolled_loop(builder, rows) as row:
        own, inputs = (
            builder.gep(start, [builder.mul(row, stride)]) for start, stride in (sums, x)
        )
        scale, zero, total = (
            builder.load(builder.gep(inputs, [I64(word)])) for word in (SCALE, ZERO_POINT, TOTAL)
        )
        excess = builder.add(
            spread(builder, builder.mul(builder.fptosi(total, I32), I32(128)), PANEL_WIDTH),
            builder.mul(spread(builder, builder.fptosi(zero, I32), PANEL_WIDTH), column_sums),
        )
        exact = builder.sitofp(builder.sub(read(builder, own, I32), excess), scales.type)
        result = builder.fmul(builder.fmul(exact, scales), spread(builder, scale, PANEL_WIDTH))
        builder.store(result, builder.bitcast(own, result.type.as_pointer()), align=4)
