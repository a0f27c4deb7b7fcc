"""The inner loop of every matrix product: a tile of sums that stays in registers.

Each sum is one chain of fused multiply-adds, taken in order of depth. Its bits therefore depend
neither on the tile's shape nor on its place in the tile. Both operands may also be bfloat16 pairs,
and a step of the depth is then a pair.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenshard.kernels.cpu.bfloat16 import multiply_add
from tokenshard.kernels.cpu.cache_formats import emit_widen
from tokenshard.kernels.cpu.jit import HAS_AVX512
from tokenshard.kernels.cpu.simd import F32, FLOATS, I32, I64, LANES, address, emit_prefetch, spread

# Tile shapes, in rows and vectors, that nearly fill the register file.
PANEL_ROWS, PANEL_VECTORS = (12, 2) if HAS_AVX512 else (6, 1)
PANEL_WIDTH = PANEL_VECTORS * LANES
CACHE_ROWS, CACHE_VECTORS = (6, 4) if HAS_AVX512 else (6, 1)

_PREFETCH_BYTES = 2048
_GROUP = 6  # rows that are addressed from one register

# What a quantised panel's own tile takes: `out` and its width, `x` and its width, the panel, the
# rows, and for `two_panel_row` a second panel. For `widen_panel` there are no rows.
QUANTISED_TILE = types.void(*[types.voidptr, types.int64] * 3, types.voidptr)
_QUANTISED_TILE = ir.FunctionType(ir.VoidType(), [*[cgutils.voidptr_t, I64] * 3, cgutils.voidptr_t])

# Emits a loop over the depth. Its body gets the step, and the vectors of `b` at that step.
Walk = Callable[[], contextlib.AbstractContextManager[tuple[Any, list[Any]]]]


@contextlib.contextmanager
def rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that LLVM may not unroll. Tuned for Zen it would, and then spill the sums."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop_id = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop_id.operands = loop_id, hint  # LLVM requires a loop's id to begin with itself.
    last.terminator.set_metadata("llvm.loop", loop_id)


def emit_cdiv(builder: Any, a: Any, b: Any) -> Any:
    return builder.udiv(builder.add(a, builder.sub(b, I64(1))), b)


def _opaque(builder: Any, value: Any) -> Any:
    """The same value, but LLVM cannot tell how it came about.

    Otherwise LLVM would derive each row's address from the last row's, by an addition that competes
    with the multiplications. With an opaque offset, the load adds it for free.
    """
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", "=r,0", [value], side_effect=False)


def emit_tile(
    builder: Any,
    rows: tuple[Any, int],
    a: tuple[Any, Any],
    b: Walk,
    c: tuple[Any, Any],
    vectors: int,
    accumulate: Any,
    multiply_add: Callable[[Any, Any, Any, Any], Any] = multiply_add,
) -> None:
    """Emit `c (+)= a @ b`, unrolled once for each row count.

    `rows` is the count and its limit; `a` and `c` are each a pointer and a row stride.
    """
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows[0], done)
    for count in range(1, rows[1] + 1):
        block = builder.append_basic_block(f"tile.{count}")
        switch.add_case(I64(count), block)
        builder.position_at_end(block)

        row_bytes = builder.mul(a[1], I64(4))
        offsets = [_opaque(builder, builder.mul(row_bytes, I64(r))) for r in range(_GROUP + 1)]
        c_rows = [builder.gep(c[0], [builder.mul(c[1], I64(r))]) for r in range(count)]
        cells = [
            builder.bitcast(builder.gep(row, [I64(v * LANES)]), FLOATS.as_pointer())
            for row in c_rows
            for v in range(vectors)
        ]
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in cells]
        with builder.if_then(accumulate):
            for total, cell in zip(sums, cells, strict=True):
                builder.store(builder.load(cell, align=4), total)

        with b() as (step, b_vectors):
            group = _opaque(builder, builder.bitcast(builder.gep(a[0], [step]), cgutils.voidptr_t))
            for r in range(count):
                if r and not r % _GROUP:
                    group = _opaque(builder, builder.gep(group, [offsets[_GROUP]]))
                element = builder.gep(group, [offsets[r % _GROUP]]) if r % _GROUP else group
                factor = spread(builder, builder.load(builder.bitcast(element, a[0].type)))
                for total, vector in zip(sums[r * vectors :], b_vectors, strict=False):
                    builder.store(multiply_add(builder, factor, vector, builder.load(total)), total)

        for total, cell in zip(sums, cells, strict=True):
            builder.store(builder.load(total), cell, align=4)
        builder.branch(done)
    builder.position_at_end(done)


def prefetch(builder: Any, pointer: Any) -> None:
    """Hardware prefetch stops at each page boundary, which starves a one-row product."""
    emit_prefetch(builder, builder.bitcast(pointer, cgutils.voidptr_t), I64(_PREFETCH_BYTES))


def _next_panel(builder: Any, panel: Any, turn: Any, depth: Any) -> tuple[Any, Any]:
    """Where a tile starts to fetch the panel after its own, and how far a step takes it on.

    Of the tiles that share a panel, only the first would wait for memory, and memory would idle
    during the others. So each of them fetches a share of the next panel. A tile that is alone
    fetches the cache line that `prefetch` leaves out.
    """
    index, count = turn
    size = builder.mul(panel.nitems, panel.itemsize)
    share = builder.add(size, builder.udiv(builder.mul(size, index), count))
    is_alone = builder.icmp_signed("==", count, I64(1))
    start = builder.select(is_alone, I64(_PREFETCH_BYTES + 64), share)
    first = builder.gep(builder.bitcast(panel.data, cgutils.voidptr_t), [start])
    return first, emit_cdiv(builder, size, builder.or_(builder.mul(count, depth), I64(1)))


def _load_panel_row(builder: Any, pointer: Any, dtype: Any) -> list[Any]:
    """One depth step of a panel, as float32 or pairs. See `matmul.pack` for the storage types."""

    def read(element: Any, count: int) -> Any:
        vector = ir.VectorType(element, count)
        return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=2)

    floats = ir.VectorType(F32, PANEL_WIDTH)
    if dtype == types.float32:
        row = read(F32, PANEL_WIDTH)
    elif dtype == types.uint32:
        row = read(I32, PANEL_WIDTH)
    elif dtype == types.int16:
        row = builder.fpext(read(ir.HalfType(), PANEL_WIDTH), floats)
    else:
        half = PANEL_WIDTH // 2
        pairs = read(I32, half)
        low = builder.shl(pairs, spread(builder, I32(16), half))
        high = builder.and_(pairs, spread(builder, I32(-65536), half))
        both = ir.VectorType(I32, PANEL_WIDTH)(list(range(PANEL_WIDTH)))
        row = builder.bitcast(builder.shuffle_vector(low, high, both), floats)
    return vectors_of(builder, row)


def vectors_of(builder: Any, row: Any) -> list[Any]:
    """One depth step of a panel, cut into vectors."""
    starts = range(0, PANEL_WIDTH, LANES)
    picks = [ir.VectorType(I32, LANES)(list(range(start, start + LANES))) for start in starts]
    return [builder.shuffle_vector(row, row, pick) for pick in picks]


def _call_quantised_tile(builder: Any, arrays: list[Any], rows: Any) -> None:
    """A quantised panel begins with the address of its tile. `arrays` are out, x and the panels."""
    out, x, panel, *second = (builder.bitcast(a.data, cgutils.voidptr_t) for a in arrays)
    out_width, x_width = (builder.extract_value(array.shape, 1) for array in arrays[:2])
    tile = builder.load(builder.bitcast(panel, _QUANTISED_TILE.as_pointer().as_pointer()))
    builder.call(tile, [out, out_width, x, x_width, panel, rows, *(second or [panel.type(None)])])


@intrinsic
def two_panel_row(_: Any, out: Any, x: Any, first: Any, second: Any) -> Any:
    """The first row of `x` times two quantised panels, in the first two rows of `out`.

    With one panel, each step of such a row would wait for the sums of the last.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        typed = zip(signature.args, args, strict=True)
        arrays = [context.make_array(kind)(context, builder, array) for kind, array in typed]
        _call_quantised_tile(builder, arrays, I64(1))

    return types.void(out, x, first, second), generate


@intrinsic
def widen_panel(_: Any, out: Any, panel: Any) -> Any:
    """Write a quantised panel to `out` [depth, PANEL_WIDTH], as its tile would multiply it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        typed = zip(signature.args, args, strict=True)
        out, panel = (context.make_array(kind)(context, builder, array) for kind, array in typed)
        _call_quantised_tile(builder, [out, out, panel], I64(0))

    return types.void(out, panel), generate


@intrinsic
def panel_tile(_: Any, out: Any, x: Any, panel: Any, rows: Any, turn: Any) -> Any:
    """`out[:rows, :PANEL_WIDTH] = x[:rows, : len(panel)] @ panel`, for up to PANEL_ROWS rows.

    `turn` is this tile's index among those that use the panel one after another, their count, and
    the panel as it lies among the weights, where the next one follows it.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = [
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(signature.args[:3], args, strict=False)
        ]
        out_width, x_width, panel_width = (builder.extract_value(a.shape, 1) for a in arrays)
        if panel.dtype == types.uint8:
            _call_quantised_tile(builder, arrays, args[3])
            return
        depth = builder.extract_value(arrays[2].shape, 0)
        *place, stored = cgutils.unpack_tuple(builder, args[4])
        stored = context.make_array(turn[2])(context, builder, stored)
        ahead, pace = _next_panel(builder, stored, place, depth)

        @contextlib.contextmanager
        def walk() -> Iterator[tuple[Any, list[Any]]]:
            with rolled_loop(builder, depth) as step:
                pointer = builder.gep(arrays[2].data, [builder.mul(step, panel_width)])
                prefetch(builder, pointer)
                emit_prefetch(builder, ahead, builder.mul(step, pace))
                yield step, _load_panel_row(builder, pointer, panel.dtype)

        a, c = (arrays[1].data, x_width), (arrays[0].data, out_width)
        count = args[3], PANEL_ROWS
        emit_tile(builder, count, a, walk, c, PANEL_VECTORS, cgutils.false_bit)

    turn = types.Tuple([types.int64, types.int64, turn[2]])
    return types.void(out, x, panel, types.int64, turn), generate


@intrinsic
def cache_tile(_: Any, c: Any, a: Any, b: Any, rows: Any, depth: Any, accumulate: Any) -> Any:
    """`c (+)= a @ b` for up to CACHE_ROWS rows and CACHE_VECTORS vectors.

    `c` and `a` are (array, offset, row stride). `depth` is (spans, steps in each), and `b` is
    (array, starts, stride): vector `v` at step `k` of span `s` begins at element
    `starts[s, v] + k * stride`. So each vector, and each span, may lie in its own KV block.
    If `b` holds pairs, then `a` is read as pairs too, and any narrower elements of `b` are widened.
    With a fourth item in `b`, the memory that many elements past each vector is fetched as well.
    """
    dtype = b[0].dtype
    widens = dtype.bitwidth < 32

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def unpack(index: int) -> list[Any]:
            kinds, values = signature.args[index], cgutils.unpack_tuple(builder, args[index])
            return [address(context, builder, kinds[0], values[0], I64(0)), *values[1:]]

        c_data, c_offset, c_stride = unpack(0)
        a_data, a_offset, a_stride = unpack(1)
        b_data, starts, b_stride, *ahead = unpack(2)
        starts = address(context, builder, b[1], starts, I64(0))
        spans, steps = cgutils.unpack_tuple(builder, args[4])

        def read(starts: list[Any], k: Any) -> list[Any]:
            origin = builder.gep(b_data, [builder.mul(k, b_stride)])
            for start in starts if ahead else ():
                emit_prefetch(builder, builder.gep(origin, ahead), start)
            words = ir.VectorType(b_data.type.pointee, LANES).as_pointer()
            pointers = (builder.bitcast(builder.gep(origin, [start]), words) for start in starts)
            vectors = [builder.load(pointer, align=dtype.bitwidth // 8) for pointer in pointers]
            return [emit_widen(builder, vector, dtype) for vector in vectors] if widens else vectors

        @contextlib.contextmanager
        def walk() -> Iterator[tuple[Any, list[Any]]]:
            with rolled_loop(builder, spans) as span:
                row = builder.gep(starts, [builder.mul(span, I64(CACHE_VECTORS))])
                own = [builder.load(builder.gep(row, [I64(v)])) for v in range(CACHE_VECTORS)]
                with rolled_loop(builder, steps) as k:
                    yield builder.add(builder.mul(span, steps), k), read(own, k)

        a_words = a_data if widens else builder.bitcast(a_data, b_data.type)
        a_rows = builder.gep(a_words, [a_offset]), a_stride
        c_rows = builder.gep(c_data, [c_offset]), c_stride
        count = args[3], CACHE_ROWS
        emit_tile(builder, count, a_rows, walk, c_rows, CACHE_VECTORS, args[5])

    return types.void(c, a, b, types.int64, types.UniTuple(types.int64, 2), types.boolean), generate
