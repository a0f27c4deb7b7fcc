"""The tile that multiplies int8 weights by the codes of their inputs, and sums in int32.

Both sides are widened to 16 bits, and a step takes two columns of the depth. AVX2's product of
bytes would saturate, and an input less its zero point needs nine bits. LLVM turns the same code
into `vpmaddwd` or VNNI's `vpdpwssd`, at the width that the processor has.

A row of inputs is 32-bit words: its scale and the sum of its values as float32, and then the values
as int16. A value is a code less its zero point. A panel is that of `quantised_tiles` with one
group, but a column's two codes of a step are adjacent.
"""

import contextlib
import functools
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenshard.kernels.cpu import tiles
from tokenshard.kernels.cpu.jit import callback
from tokenshard.kernels.cpu.quantised_tiles import FIRST_GROUP, Format, load_scales, read
from tokenshard.kernels.cpu.simd import F32, FLOATS, I16, I32, I64, INTS, LANES, spread
from tokenshard.kernels.cpu.tiles import PANEL_ROWS, PANEL_VECTORS, PANEL_WIDTH
from tokenshard.kernels.quantised import QuantisedWeight
from tokenshard.kernels.rounding import Rounding, are_int8_by_row
from tokenshard.utils import cdiv

SCALE, TOTAL, FIRST_VALUE = range(3)  # the words of a row of inputs
_I8 = ir.IntType(8)
_SHORTS, _PRODUCTS = (ir.VectorType(element, 2 * LANES) for element in (I16, I32))


def multiplies_codes(weight: QuantisedWeight, roundings: Sequence[Rounding]) -> bool:
    return platform.machine() == "x86_64" and are_int8_by_row(weight, roundings)


def row_words(depth: int) -> int:
    """The width of a row of inputs. Its values are written in whole vectors."""
    return FIRST_VALUE + cdiv(depth, LANES) * LANES // 2


_formats: dict[str, Format] = {}


@functools.cache
def compiled_tile(form: Format) -> Any:
    scale_dtype = str(form.scale_dtype).removeprefix("torch.")
    name = f"integer_tile_{scale_dtype}"
    _formats[name] = form

    # Numba's cache tells closures apart by their values, and only a name is the same in each run.
    def tile(
        out: Any, out_width: int, x: Any, x_width: int, panel: Any, rows: int, other: Any
    ) -> None:
        _multiply(name, (out, out_width), (x, x_width), (panel, other), rows)

    tile.__qualname__ = name
    return callback(tile, tiles.QUANTISED_TILE, compiled_tile)


@intrinsic(prefer_literal=True)
def _multiply(_: Any, name: Any, out: Any, x: Any, panels: Any, rows: Any) -> Any:
    """`tiles.QUANTISED_TILE` for one format. `out` and `x` are each a pointer and a row stride."""
    form = _formats[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (out, out_width), (x, x_width) = (cgutils.unpack_tuple(builder, arg) for arg in args[1:3])
        out, x = (builder.bitcast(pointer, F32.as_pointer()) for pointer in (out, x))
        a = builder.bitcast(builder.gep(x, [I64(FIRST_VALUE)]), I32.as_pointer()), x_width
        both = cgutils.unpack_tuple(builder, args[3])
        with builder.if_else(cgutils.is_null(builder, both[1])) as branches:
            for branch, count, most_rows in zip(branches, (1, 2), (PANEL_ROWS, 1), strict=True):
                with branch:
                    walk = functools.partial(_walk, builder, both[:count], form)
                    shape = (args[4], most_rows), a, walk, (out, out_width), count * PANEL_VECTORS
                    tiles.emit_tile(builder, *shape, cgutils.false_bit, _multiply_add)
                    for index, panel in enumerate(both[:count]):
                        sums = builder.gep(out, [I64(index * PANEL_WIDTH)]), out_width
                        _scale_sums(builder, sums, (x, x_width), panel, args[4], form)

    return types.void(name, out, x, panels, rows), generate


@contextlib.contextmanager
def _walk(builder: Any, panels: list[Any], form: Format) -> Iterator[tuple[Any, list[Any]]]:
    """A `tiles.Walk` down panels of one matrix, side by side."""
    depth = builder.load(builder.gep(builder.bitcast(panels[0], I64.as_pointer()), [I64(1)]))
    first = FIRST_GROUP + PANEL_WIDTH * form.scale_dtype.itemsize
    with tiles.rolled_loop(builder, tiles.emit_cdiv(builder, depth, I64(2))) as step:
        at, vectors = builder.add(I64(first), builder.mul(step, I64(2 * PANEL_WIDTH))), []
        for panel in panels:
            tiles.prefetch(builder, codes := builder.gep(panel, [at]))
            for start in range(0, 2 * PANEL_WIDTH, 2 * LANES):
                own = read(builder, builder.gep(codes, [I64(start)]), _I8, 2 * LANES)
                vectors.append(builder.zext(own, _SHORTS))
        yield step, vectors


def _multiply_add(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Add both products of each lane's pairs of int16 to the int32 whose bits `total` holds."""
    wide = (builder.sext(builder.bitcast(each, _SHORTS), _PRODUCTS) for each in (a, b))
    products = builder.mul(*wide)
    picks = (INTS(list(range(start, 2 * LANES, 2))) for start in (0, 1))
    pairs = builder.add(*(builder.shuffle_vector(products, products, pick) for pick in picks))
    return builder.bitcast(builder.add(builder.bitcast(total, INTS), pairs), FLOATS)


def _scale_sums(
    builder: Any, sums: tuple[Any, Any], x: tuple[Any, Any], panel: Any, rows: Any, form: Format
) -> None:
    """Turn a tile's integers into its floats, in place.

    A weight's code is 128 more than its value, so 128 times the inputs' total comes off each sum.
    A sum may have wrapped around on the way, but the difference is exact.
    """
    scales = load_scales(builder, builder.gep(panel, [I64(FIRST_GROUP)]), form.scale_dtype)
    with tiles.rolled_loop(builder, rows) as row:
        own, inputs = (
            builder.gep(start, [builder.mul(row, stride)]) for start, stride in (sums, x)
        )
        scale, total = (builder.load(builder.gep(inputs, [I64(word)])) for word in (SCALE, TOTAL))
        excess = spread(builder, builder.mul(builder.fptosi(total, I32), I32(128)), PANEL_WIDTH)
        exact = builder.sitofp(builder.sub(read(builder, own, I32), excess), scales.type)
        result = builder.fmul(builder.fmul(exact, scales), spread(builder, scale, PANEL_WIDTH))
        builder.store(result, builder.bitcast(own, result.type.as_pointer()), align=4)
