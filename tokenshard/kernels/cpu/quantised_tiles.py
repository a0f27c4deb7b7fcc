"""The tiles that widen quantised weights in registers.

A panel is bytes, in the order in which a tile reads them: a header, its columns' global scales,
and then for each group of the depth its scales, zero points and codes. A byte of 4-bit codes holds
columns `j` and `j + PANEL_WIDTH / 2`, unless they are staggered. The header begins with the address
of the tile for the panel's format. So a product compiles once for all formats, and a format
compiles once for all products.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenshard.kernels.cpu import simd, tiles
from tokenshard.kernels.cpu.jit import HAS_AVX512, callback
from tokenshard.kernels.cpu.simd import F32, FLOATS, I16, I32, I64, LANES, spread
from tokenshard.kernels.cpu.tiles import PANEL_ROWS, PANEL_VECTORS, PANEL_WIDTH, emit_cdiv
from tokenshard.kernels.quantised import (
    AS_FLOAT16,
    Encoding,
    QuantisedWeight,
)

HEADER = 64  # bytes, of which three int64 are used: the tile, the depth and the group's depth
FIRST_GROUP = HEADER + 4 * PANEL_WIDTH
_I8 = ir.IntType(8)
_HALF = PANEL_WIDTH // 2
_ROW = ir.VectorType(F32, PANEL_WIDTH)


class Format(NamedTuple):
    """All that a tile is compiled for."""

    encoding: Encoding
    scale_dtype: torch.dtype
    has_zero_points: bool
    has_global_scales: bool
    divides: bool
    rounds: bool
    pairs: bool

    @classmethod
    def of(cls, weight: QuantisedWeight, rounds: bool = False, pairs: bool = False) -> "Format":
        optional = weight.zero_points is not None, weight.global_scales is not None
        return cls(weight.encoding, weight.scales.dtype, *optional, weight.divides, rounds, pairs)

    @property
    def is_staggered(self) -> bool:
        """Whether the codes lie as `_staggered_widener` reads them."""
        return HAS_AVX512 and self[:4] == (Encoding.INT4, torch.bfloat16, False, False)

    @property
    def step_bytes(self) -> int:
        return PANEL_WIDTH * self.encoding.bits // 8

    @property
    def spare_bytes(self) -> int:
        """The padding after a group's codes, into which staggered codes run over."""
        return self.step_bytes * self.is_staggered


class Call(NamedTuple):
    """The arguments of a `tiles.QUANTISED_TILE`. `out` and `x` are a pointer and a row stride."""

    out: tuple[Any, Any]
    x: tuple[Any, Any]
    panels: list[Any]
    rows: Any


Emit = Callable[[Any, Format, Call], None]
_tiles: dict[str, tuple[Emit, Format]] = {}


@functools.cache
def compiled_tile(emit: Emit, form: Format) -> Any:
    """The `tiles.QUANTISED_TILE` whose code `emit` writes."""
    flags = "".join(str(int(flag)) for flag in form[2:])
    scales = str(form.scale_dtype).removeprefix("torch.")
    name = f"{emit.__name__}_{form.encoding.name}_{scales}_{flags}"
    _tiles[name] = emit, form

    # Numba's cache tells closures apart by their values, and only a name is the same in each run.
    def tile(
        out: Any, out_width: int, x: Any, x_width: int, panel: Any, rows: int, other: Any
    ) -> None:
        _emit_by_name(name, (out, out_width), (x, x_width), (panel, other), rows)

    tile.__qualname__ = name
    return callback(tile, tiles.QUANTISED_TILE, emit)


@intrinsic(prefer_literal=True)
def _emit_by_name(_: Any, name: Any, out: Any, x: Any, panels: Any, rows: Any) -> Any:
    emit, form = _tiles[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, x, both = (cgutils.unpack_tuple(builder, arg) for arg in args[1:4])
        out, x = ((builder.bitcast(start, F32.as_pointer()), stride) for start, stride in (out, x))
        with builder.if_else(cgutils.is_null(builder, both[1])) as branches:
            for count, branch in enumerate(branches, start=1):
                with branch:
                    emit(builder, form, Call(out, x, both[:count], args[4]))

    return types.void(name, out, x, panels, rows), generate


def emit_product(builder: Any, call: Call, x: Any, walk: tiles.Walk, *multiply_add: Any) -> None:
    """The tile of `call`, on the rows that begin at `x`. Two panels take only one row."""
    rows = call.rows, PANEL_ROWS if len(call.panels) == 1 else 1
    shape = rows, (x, call.x[1]), walk, call.out, len(call.panels) * PANEL_VECTORS
    tiles.emit_tile(builder, *shape, cgutils.false_bit, *multiply_add)


def widening_tile(builder: Any, form: Format, call: Call) -> None:
    """With no rows, this multiplies nothing, and writes the widened panel to `out`."""
    walk = functools.partial(_walk, builder, call.panels, form)
    if len(call.panels) == 1:
        with builder.if_then(builder.icmp_signed("==", call.rows, I64(0))), walk() as (step, row):
            start = builder.gep(call.out[0], [builder.mul(step, I64(PANEL_WIDTH))])
            for index, vector in enumerate(row):
                place = builder.gep(start, [I64(index * LANES)])
                builder.store(vector, builder.bitcast(place, vector.type.as_pointer()), align=4)
    x = builder.bitcast(call.x[0], (I32 if form.pairs else F32).as_pointer())
    emit_product(builder, call, x, walk)


@contextlib.contextmanager
def _walk(builder: Any, panels: list[Any], form: Format) -> Iterator[tuple[Any, list[Any]]]:
    """A `tiles.Walk` down panels of one matrix, side by side."""
    header = builder.bitcast(panels[0], I64.as_pointer())
    depth, group_depth = (builder.load(builder.gep(header, [I64(i)])) for i in (1, 2))
    per_step = 1 + form.pairs
    steps, group_steps = (emit_cdiv(builder, n, I64(per_step)) for n in (depth, group_depth))
    before_codes = PANEL_WIDTH * (form.scale_dtype.itemsize + form.has_zero_points)
    code_bytes = builder.mul(group_depth, I64(form.step_bytes))
    group_bytes = builder.add(code_bytes, I64(before_codes + form.spare_bytes))

    with tiles.rolled_loop(builder, emit_cdiv(builder, depth, group_depth)) as group:
        offset = builder.add(I64(FIRST_GROUP), builder.mul(group, group_bytes))
        starts = [builder.gep(panel, [offset]) for panel in panels]
        wideners = [_widener(builder, form, *each) for each in zip(panels, starts, strict=True)]
        first = builder.mul(group, group_steps)
        left = builder.sub(steps, first)
        count = builder.select(builder.icmp_signed("<", left, group_steps), left, group_steps)
        with tiles.rolled_loop(builder, count) as step:
            at = builder.add(I64(before_codes), builder.mul(step, I64(per_step * form.step_bytes)))
            vectors = []
            for start, widen in zip(starts, wideners, strict=True):
                tiles.prefetch(builder, codes := builder.gep(start, [at]))
                own = widen(codes)
                if form.pairs:
                    both = zip(own, widen(builder.gep(codes, [I64(form.step_bytes)])), strict=True)
                    own = [_pair(builder, *halves) for halves in both]
                elif form.rounds:
                    own = [_round_to_bfloat16(builder, vector) for vector in own]
                vectors += own
            yield builder.add(first, step), vectors


def _widener(builder: Any, form: Format, panel: Any, group: Any) -> Callable[[Any], list[Any]]:
    """Decode a group's scales. The result emits the weights of the step whose codes it is given."""
    scales = load_scales(builder, group, form.scale_dtype)
    if form.is_staggered:
        return _staggered_widener(builder, tiles.vectors_of(builder, scales))
    if form.has_global_scales:
        overall = read(builder, builder.gep(panel, [I64(HEADER)]), F32)
        scales = (builder.fdiv if form.divides else builder.fmul)(scales, overall)
    if form.has_zero_points:
        after_scales = builder.gep(group, [I64(PANEL_WIDTH * form.scale_dtype.itemsize)])
        zero_points = builder.sitofp(read(builder, after_scales, _I8), _ROW)

    def widen(codes: Any) -> list[Any]:
        values = _load_values(builder, codes, form.encoding)
        if form.has_zero_points:
            values = builder.fsub(values, zero_points)
        return tiles.vectors_of(builder, builder.fmul(values, scales))

    return widen


def _staggered_widener(builder: Any, scales: list[Any]) -> Callable[[Any], list[Any]]:
    """Widen the commonest int4 in two instructions a vector, where the general way takes three.

    A load repeats four words across the lanes for free, and each lane keeps one code of its word,
    at bit 4, 8, 12 or 16. Under the exponent of a power of two, that is the float `power + code`.
    Then `that * scale - (power + 8) * scale` is the weight. The second product is exact, because
    a bfloat16 has 8 bits and `power + 8` at most 17. A code at bit 0 would need 21, which is why
    the codes start half a byte late.
    """
    shifts = [4 + 4 * (lane // 4) for lane in range(LANES)]
    masks = simd.INTS([15 << shift for shift in shifts])
    exponents = simd.INTS([(127 + 23 - shift) << 23 for shift in shifts])
    zeros = FLOATS([-(2.0 ** (23 - shift) + 8) for shift in shifts])
    offsets = [builder.fmul(zeros, scale) for scale in scales]

    def widen(codes: Any) -> list[Any]:
        vectors = []
        for index, (scale, offset) in enumerate(zip(scales, offsets, strict=True)):
            words = read(builder, builder.gep(codes, [I64(2 * index)]), I32, 4)
            lanes = builder.shuffle_vector(words, words, simd.INTS([0, 1, 2, 3] * 4))
            sums = builder.bitcast(builder.or_(builder.and_(lanes, masks), exponents), FLOATS)
            vectors.append(simd.call(builder, "llvm.fma.v16f32", FLOATS, sums, scale, offset))
        return vectors

    return widen


def read(builder: Any, pointer: Any, element: Any, count: int = PANEL_WIDTH) -> Any:
    vector = ir.VectorType(element, count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _each(value: Any) -> Any:
    return ir.VectorType(value.type, PANEL_WIDTH)([value] * PANEL_WIDTH)


def _join(builder: Any, first: Any, second: Any) -> Any:
    both = ir.VectorType(I32, PANEL_WIDTH)(list(range(PANEL_WIDTH)))
    return builder.shuffle_vector(first, second, both)


def load_scales(builder: Any, pointer: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.uint8:
        return _load_values(builder, pointer, Encoding.E4M3)
    if dtype == torch.float16:
        return builder.fpext(read(builder, pointer, ir.HalfType()), _ROW)
    if dtype == torch.bfloat16:
        bits = builder.zext(read(builder, pointer, I16), ir.VectorType(I32, PANEL_WIDTH))
        return builder.bitcast(builder.shl(bits, _each(I32(16))), _ROW)
    return read(builder, pointer, F32)


def _load_values(builder: Any, pointer: Any, encoding: Encoding) -> Any:
    """What one depth step of a panel's codes stand for, as float32."""
    bits, word = encoding.bits, I32 if encoding.is_integer or _looks_up(encoding) else I16
    if bits == 8:
        codes = builder.zext(read(builder, pointer, _I8), ir.VectorType(word, PANEL_WIDTH))
    else:
        packed = builder.zext(read(builder, pointer, _I8, _HALF), ir.VectorType(word, _HALF))
        high = builder.lshr(packed, spread(builder, word(4), _HALF))
        if _looks_up(encoding):
            table, permute = FLOATS(encoding.values().tolist()), "llvm.x86.avx512.permvar.sf.512"
            halves = (simd.call(builder, permute, FLOATS, table, half) for half in (packed, high))
            return _join(builder, *halves)
        codes = _join(builder, builder.and_(packed, spread(builder, word(15), _HALF)), high)
    if encoding.is_integer:
        return builder.sitofp(builder.sub(codes, _each(I32(2 ** (bits - 1)))), _ROW)
    # The arithmetic shift copies the sign into the bits below it, and the mask clears those.
    shift, factor = AS_FLOAT16[encoding]
    moved = builder.ashr(builder.shl(codes, _each(I16(16 - bits))), _each(I16(16 - bits - shift)))
    masked = builder.and_(moved, _each(I16(0x8000 | (2 ** (bits - 1) - 1) << shift)))
    halves = builder.bitcast(masked, ir.VectorType(ir.HalfType(), PANEL_WIDTH))
    return builder.fmul(builder.fpext(halves, _ROW), _each(F32(factor)))


def _looks_up(encoding: Encoding) -> bool:
    """AVX-512 picks among 16 floats by each lane's low four bits, in one instruction."""
    return HAS_AVX512 and encoding.bits == 4


def _round_to_bfloat16(builder: Any, vector: Any) -> Any:
    """Veltkamp's split, which rounds to nearest even in half the work that integers take."""
    large = builder.fmul(vector, spread(builder, F32(2.0**16 + 1)))
    return builder.fadd(large, builder.fsub(vector, large))


def _pair(builder: Any, first: Any, second: Any) -> Any:
    """Two steps of the depth, rounded, as bfloat16 pairs."""
    order = ir.VectorType(I32, 2 * LANES)([i // 2 + i % 2 * LANES for i in range(2 * LANES)])
    both = simd.narrow_both(builder, first, second)
    return builder.bitcast(builder.shuffle_vector(both, both, order), simd.INTS)
