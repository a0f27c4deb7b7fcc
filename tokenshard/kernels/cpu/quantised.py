"""Panels of quantised weights, and the tiles that widen them in registers.

A panel is bytes, in the order in which a tile reads them: a header, its columns' global scales,
and then for each group of the depth its scales, zero points and codes. The header begins with the
address of the tile for the panel's format. So a product compiles once for all formats, and a
format compiles once for all products.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from tokenshard.kernels.cpu import memory, simd, tiles
from tokenshard.kernels.cpu.jit import HAS_AVX512, callback
from tokenshard.kernels.cpu.simd import F32, FLOATS, I16, I32, I64, LANES, spread
from tokenshard.kernels.cpu.tiles import PANEL_ROWS, PANEL_VECTORS, PANEL_WIDTH
from tokenshard.kernels.quantised import (
    AS_FLOAT16,
    Encoding,
    QuantisedWeight,
    pack_nibbles,
    unpack_nibbles,
)
from tokenshard.schema.arithmetic import cdiv

_I8 = ir.IntType(8)
_HEADER = 64  # bytes, of which three int64 are used: the tile, the depth and the group's depth
_FIRST_GROUP = _HEADER + 4 * PANEL_WIDTH
_HALF = PANEL_WIDTH // 2
_ROW = ir.VectorType(F32, PANEL_WIDTH)


class _Format(NamedTuple):
    """All that a tile is compiled for."""

    encoding: Encoding
    scale_dtype: torch.dtype
    has_zero_points: bool
    has_global_scales: bool
    divides: bool
    rounds: bool
    pairs: bool


_formats: dict[str, _Format] = {}


def pack(
    weight: QuantisedWeight, rounds: bool, pairs: bool, into: np.ndarray | None = None
) -> np.ndarray:
    """uint8 [panels, 1, bytes] for a matrix of whole panels. `Precision` explains the flags.

    A byte of 4-bit codes holds columns `j` and `j + PANEL_WIDTH / 2` of a panel.
    """
    count, groups, depth = len(weight) // PANEL_WIDTH, weight.scales.shape[1], _group_depth(weight)
    size = _FIRST_GROUP + groups * sum(_group_bytes(weight))
    packed = memory.floats(count * size // 4).view(np.uint8) if into is None else into
    header, global_scales, scales, zero_points, codes = _sections(packed, weight, count)

    optional = weight.zero_points is not None, weight.global_scales is not None
    tile = _tile(
        _Format(weight.encoding, weight.scales.dtype, *optional, weight.divides, rounds, pairs)
    )
    header[:, :3] = torch.tensor([tile.address, weight.columns, depth])
    if weight.global_scales is not None:
        global_scales.copy_(weight.global_scales.view(count, PANEL_WIDTH))
    for section, tensor in (scales, weight.scales), (zero_points, weight.zero_points):
        if tensor is not None:
            section.copy_(tensor.view(count, PANEL_WIDTH, groups).mT)

    by_row = unpack_nibbles(weight.codes) if weight.encoding.bits == 4 else weight.codes
    if spare := groups * depth - by_row.shape[1]:
        by_row = torch.nn.functional.pad(by_row, (0, spare))
    by_panel = by_row.view(count, PANEL_WIDTH, groups, depth)
    if weight.encoding.bits == 4:
        by_panel = by_panel[:, :_HALF] | by_panel[:, _HALF:] << 4
    codes.copy_(by_panel.permute(0, 2, 3, 1))
    return packed.reshape(count, 1, size)


def unpack(packed: np.ndarray, like: QuantisedWeight) -> QuantisedWeight:
    """The inverse of `pack`, for a matrix that had the layout of `like`."""
    _, global_scales, scales, zero_points, codes = _sections(packed, like, len(packed))
    if like.encoding.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=3)
    by_row = codes.permute(0, 3, 1, 2).flatten(0, 1).flatten(1)[:, : like.columns]
    found = {
        "codes": pack_nibbles(by_row) if like.encoding.bits == 4 else by_row,
        "scales": scales.mT.flatten(0, 1),
        "zero_points": zero_points.mT.flatten(0, 1),
        "global_scales": global_scales.reshape(-1, 1),
    }
    own: dict[str, Any] = {
        name: found[name].clone(memory_format=torch.contiguous_format) for name in like.tensors
    }
    return dataclasses.replace(like, **own)


def _group_depth(weight: QuantisedWeight) -> int:
    """It is even, so that a group holds whole pairs."""
    return 2 * cdiv(weight.group, 2)


def _group_bytes(weight: QuantisedWeight) -> list[int]:
    """The sizes of a group's scales, zero points and codes."""
    codes = _group_depth(weight) * weight.encoding.bits // 8
    return [
        PANEL_WIDTH * n for n in (weight.scales.itemsize, weight.zero_points is not None, codes)
    ]


def _sections(packed: np.ndarray, weight: QuantisedWeight, count: int) -> tuple[Tensor, ...]:
    """Views of the panels' headers, global scales, scales, zero points and codes."""
    sizes, groups = _group_bytes(weight), weight.scales.shape[1]
    size = _FIRST_GROUP + groups * sum(sizes)
    # NumPy gives an empty array strides of zero, which torch cannot view as another type.
    flat = torch.from_numpy(packed) if count else torch.empty(0, dtype=torch.uint8)
    panels = flat.view(count, size)
    scales, zero_points, codes = panels[:, _FIRST_GROUP:].unflatten(1, (groups, -1)).split(sizes, 2)
    return (
        panels[:, :_HEADER].view(torch.int64),
        panels[:, _HEADER:_FIRST_GROUP].view(torch.float32),
        scales.view(weight.scales.dtype),
        zero_points.view(torch.int8),
        codes.unflatten(2, (_group_depth(weight), PANEL_WIDTH * weight.encoding.bits // 8)),
    )


@functools.cache
def _tile(form: _Format) -> Any:
    flags = "".join(str(int(flag)) for flag in form[2:])
    name = f"tile_{form.encoding.name}_{str(form.scale_dtype).removeprefix('torch.')}_{flags}"
    _formats[name] = form

    # Numba's cache tells closures apart by their values, and only a name is the same in each run.
    def tile(out: Any, out_width: int, x: Any, x_width: int, panel: Any, rows: int) -> None:
        _multiply(name, (out, out_width), (x, x_width), panel, rows)

    tile.__qualname__ = name
    return callback(tile, tiles.QUANTISED_TILE, _tile)


@intrinsic(prefer_literal=True)
def _multiply(_: Any, name: Any, out: Any, x: Any, panel: Any, rows: Any) -> Any:
    """`tiles.panel_tile` for one format. `out` and `x` are each a pointer and a row stride."""
    form = _formats[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (out, out_width), (x, x_width) = (cgutils.unpack_tuple(builder, arg) for arg in args[1:3])
        a = builder.bitcast(x, (I32 if form.pairs else F32).as_pointer()), x_width
        c = builder.bitcast(out, F32.as_pointer()), out_width
        walk = functools.partial(_walk, builder, args[3], form)
        count = args[4], PANEL_ROWS
        tiles.emit_tile(builder, count, a, walk, c, PANEL_VECTORS, cgutils.false_bit)

    return types.void(name, out, x, panel, rows), generate


@contextlib.contextmanager
def _walk(builder: Any, panel: Any, form: _Format) -> Iterator[tuple[Any, list[Any]]]:
    """A `tiles.Walk` down a panel, which decodes the scales once for each group."""

    def after(pointer: Any, count: Any, size: int = 1) -> Any:
        return builder.gep(pointer, [builder.mul(count, I64(size))])

    header = builder.bitcast(panel, I64.as_pointer())
    depth, group_depth = (builder.load(builder.gep(header, [I64(i)])) for i in (1, 2))
    per_step, row_bytes = 1 + form.pairs, PANEL_WIDTH * form.encoding.bits // 8
    steps, group_steps = (_cdiv(builder, n, I64(per_step)) for n in (depth, group_depth))
    scale_bytes = PANEL_WIDTH * form.scale_dtype.itemsize
    before_codes = I64(scale_bytes + PANEL_WIDTH * form.has_zero_points)
    group_bytes = builder.add(before_codes, builder.mul(group_depth, I64(row_bytes)))

    with tiles.rolled_loop(builder, _cdiv(builder, depth, group_depth)) as group:
        start = after(after(panel, I64(_FIRST_GROUP)), builder.mul(group, group_bytes))
        scales = _load_scales(builder, start, form.scale_dtype)
        if form.has_global_scales:
            overall = _read(builder, after(panel, I64(_HEADER)), F32)
            scales = (builder.fdiv if form.divides else builder.fmul)(scales, overall)
        if form.has_zero_points:
            zero_points = builder.sitofp(_read(builder, after(start, I64(scale_bytes)), _I8), _ROW)

        def widen(pointer: Any) -> list[Any]:
            values = _load_values(builder, pointer, form.encoding)
            if form.has_zero_points:
                values = builder.fsub(values, zero_points)
            return tiles.vectors_of(builder, builder.fmul(values, scales))

        first = builder.mul(group, group_steps)
        left = builder.sub(steps, first)
        count = builder.select(builder.icmp_signed("<", left, group_steps), left, group_steps)
        with tiles.rolled_loop(builder, count) as step:
            codes = after(after(start, before_codes), step, per_step * row_bytes)
            tiles.prefetch(builder, codes)
            vectors = widen(codes)
            if form.pairs:
                both = zip(vectors, widen(after(codes, I64(row_bytes))), strict=True)
                vectors = [_pair(builder, *halves) for halves in both]
            elif form.rounds:
                vectors = [_round_to_bfloat16(builder, vector) for vector in vectors]
            yield builder.add(first, step), vectors


def _cdiv(builder: Any, a: Any, b: Any) -> Any:
    return builder.udiv(builder.add(a, builder.sub(b, I64(1))), b)


def _read(builder: Any, pointer: Any, element: Any, count: int = PANEL_WIDTH) -> Any:
    vector = ir.VectorType(element, count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _each(value: Any) -> Any:
    return ir.VectorType(value.type, PANEL_WIDTH)([value] * PANEL_WIDTH)


def _join(builder: Any, first: Any, second: Any) -> Any:
    both = ir.VectorType(I32, PANEL_WIDTH)(list(range(PANEL_WIDTH)))
    return builder.shuffle_vector(first, second, both)


def _load_scales(builder: Any, pointer: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.uint8:
        return _load_values(builder, pointer, Encoding.E4M3)
    if dtype == torch.float16:
        return builder.fpext(_read(builder, pointer, ir.HalfType()), _ROW)
    if dtype == torch.bfloat16:
        bits = builder.zext(_read(builder, pointer, I16), ir.VectorType(I32, PANEL_WIDTH))
        return builder.bitcast(builder.shl(bits, _each(I32(16))), _ROW)
    return _read(builder, pointer, F32)


def _load_values(builder: Any, pointer: Any, encoding: Encoding) -> Any:
    """What one depth step of a panel's codes stand for, as float32."""
    bits, word = encoding.bits, I32 if encoding.is_integer or _looks_up(encoding) else I16
    if bits == 8:
        codes = builder.zext(_read(builder, pointer, _I8), ir.VectorType(word, PANEL_WIDTH))
    else:
        packed = builder.zext(_read(builder, pointer, _I8, _HALF), ir.VectorType(word, _HALF))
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
    halves = simd.narrow(builder, first), simd.narrow(builder, second)
    return builder.bitcast(builder.shuffle_vector(*halves, order), simd.INTS)
