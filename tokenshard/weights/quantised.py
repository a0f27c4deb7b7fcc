"""Reads slices of a quantised matrix, as FP8, compressed-tensors and ModelOpt lay it out.

Errors are ValueErrors, with a message that continues a sentence about the weight.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.quantised import (
    ENCODINGS,
    FP8_DTYPES,
    Encoding,
    QuantisedWeight,
    Weight,
    pack_nibbles,
    unpack_nibbles,
)
from tokenshard.utils import cdiv
from tokenshard.weights.schemes import Scheme
from tokenshard.weights.stored import StoredTensor

Tensors = Mapping[str, StoredTensor]
"""The tensors that make up one weight, by what follows the weight's name in theirs."""

FLOAT_TYPES = torch.float32, torch.float16, torch.bfloat16

_MIN_GROUP = 8  # With fewer columns to a scale, the scales would outweigh what the codes save.
_PLAIN_TYPES = {1: torch.uint8, 2: torch.int16}  # by their bytes
_FP8_ENCODINGS = {dtype: encoding for encoding, dtype in FP8_DTYPES.items()}


class _Picks(NamedTuple):
    """Entries along one axis of a stored tensor."""

    span: slice  # that holds them all
    offsets: np.ndarray  # of each within the span
    is_whole: bool  # They are the span's entries, in order.

    @classmethod
    def of(cls, indices: np.ndarray) -> "_Picks":
        span = slice(int(indices.min()), int(indices.max()) + 1) if len(indices) else slice(0, 0)
        return cls(span, indices - span.start, bool((np.diff(indices) == 1).all()))

    def take(self, box: np.ndarray, axis: int) -> np.ndarray:
        return box if self.is_whole else box.take(self.offsets, axis)


class Quantised:
    """A matrix with a scale for each block."""

    @staticmethod
    def fits(tensors: Tensors, shape: tuple[int, ...], scheme: Scheme) -> bool:
        """Whether the tensors have the dtypes and shapes that `scheme` gives such a matrix."""
        scale, zero = _scale(tensors), tensors.get("_zero_point")
        if len(shape) != 2 or scale is None:
            return False
        if not (scale.dtype.is_floating_point or (scheme.is_mx and scale.dtype == torch.uint8)):
            return False
        values, is_fp4 = _values(tensors), ENCODINGS[scheme.type, scheme.bits] is Encoding.E2M1
        if "_packed" in tensors or values.dtype == torch.uint8:
            word = torch.uint8 if is_fp4 else torch.int32 if scheme.type == "int" else None
            typed = values.dtype == word
            expected = shape[0], cdiv(shape[1] * scheme.bits, 8 * values.dtype.itemsize)
        else:
            compressed = [torch.int8] if scheme.type == "int" else [] if is_fp4 else _FP8_ENCODINGS
            typed, expected = values.dtype in (*compressed, *FLOAT_TYPES), (shape[0], shape[1])
        grid = _grid(scheme, shape)
        if zero is None:
            zero_fits = scheme.symmetric
        else:
            height = cdiv(grid[0] * scheme.bits, 32) if zero.dtype == torch.int32 else grid[0]
            zero_fits = not scheme.symmetric and _same_but_for_ones(zero.shape, (height, grid[1]))
        global_sizes = [math.prod(t.shape) for t in _global_scales(tensors)]
        is_nvfp4 = is_fp4 and not scheme.is_mx
        scales_fit = _same_but_for_ones(scale.shape, grid) and global_sizes == [1] * is_nvfp4
        return typed and values.shape == expected and scales_fit and zero_fits

    def __init__(self, tensors: Tensors, shape: tuple[int, ...], scheme: Scheme) -> None:
        self._tensors, self._shape, self._scheme = tensors, shape, scheme
        self._grid, self._block = _grid(scheme, shape), block_of(scheme, shape)
        self._values = _values(tensors)
        declared = ENCODINGS[scheme.type, scheme.bits]
        self._encoding = _FP8_ENCODINGS.get(self._values.dtype, declared)
        # GPTQ may group the columns by their activations. A g_idx of all -1 was never filled in.
        groups = tensors["_g_idx"][()].long() if "_g_idx" in tensors else None
        self._column_groups = None
        if groups is not None and not (groups == -1).all():
            known = torch.isin(groups, torch.arange(self._grid[1]))
            if known.shape != shape[1:] or not known.all():
                raise ValueError("has a weight_g_idx that does not give each column a group")
            if not torch.equal(groups, torch.arange(shape[1]) // self._block[1]):
                self._column_groups = groups.numpy()
        elif scheme.reordered:
            raise ValueError("has no weight_g_idx, which the actorder in config.json calls for")

    def read(self, part: tuple[slice, ...]) -> Weight:
        """The slice in its stored form, or as float32 if the kernels have no form for it."""
        padded = (*part, slice(None), slice(None))[:2]
        rows, columns = range(self._shape[0])[padded[0]], range(self._shape[1])[padded[1]]
        group, column_blocks = self._groups(columns)
        blocks = _blocks(rows, self._block[0]), column_blocks
        is_unrounded = self._values.dtype in FLOAT_TYPES
        codes = torch.empty(len(rows), 0) if is_unrounded else self._codes(rows, columns)
        weight = self._with_scales(codes, len(columns), group, *blocks)
        zero = None if self._scheme.symmetric else self._zero_points(*blocks)
        if is_unrounded:
            weight = self._round(self._values[padded].float(), weight, zero)

        if zero is not None:
            small = zero.to(torch.int8)
            is_small = self._encoding.is_integer and torch.equal(small.float(), zero)
            weight = dataclasses.replace(weight, zero_points=small if is_small else zero)
            if not is_small:
                return weight.dequantise()
        return in_kernel_form(weight)

    def _groups(self, columns: range) -> tuple[int, _Picks]:
        """How many of these columns share each scale, and which stored scale each group has."""
        width = self._block[1]
        if self._column_groups is not None:
            return 1, _Picks.of(self._column_groups[columns.start : columns.stop])
        if columns.start // width == (columns.stop - 1) // width:
            group = len(columns)
        else:  # A slice that starts inside a group repeats the scales, for smaller groups.
            group = math.gcd(width, columns.start)
        group = max(group, 1)
        return group, _blocks(columns[::group], width)

    def _with_scales(
        self, codes: Tensor, columns: int, group: int, *blocks: _Picks
    ) -> QuantisedWeight:
        """The slice, as yet without zero points."""
        stored = _scale(self._tensors)
        assert stored is not None
        scales = _gather(stored, self._grid, *blocks)
        if stored.dtype == torch.float8_e4m3fn:
            _check_finite(scales, Encoding.E4M3, "has a weight_scale that is NaN")
        elif stored.dtype == torch.uint8:  # MXFP4's exponents. bfloat16 holds each power exactly.
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
            if scales.isnan().any():
                raise ValueError("has a weight_scale that is NaN")
        elif stored.dtype not in FLOAT_TYPES:
            scales = scales.view(stored.dtype).float()
        global_scales = None
        for tensor in _global_scales(self._tensors):
            global_scales = torch.full((scales.shape[0], 1), tensor[()].item(), dtype=torch.float32)
        return QuantisedWeight(
            self._encoding,
            columns,
            group,
            codes=codes,
            scales=scales,
            global_scales=global_scales,
            divides="_global_scale" in self._tensors,
        )

    def _codes(self, rows: range, columns: range) -> Tensor:
        stored, bits = self._values, self._scheme.bits
        is_packed = stored.dtype in (torch.int32, torch.uint8)
        per_word = 8 * stored.dtype.itemsize // bits if is_packed else 1
        words = slice(columns.start // per_word, cdiv(columns.stop, per_word))
        # A view would keep the file mapped, and change when someone overwrites it.
        read = stored[slice(rows.start, rows.stop), words]
        codes = read.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        skipped = columns.start % per_word

        if stored.dtype == torch.int8:
            if bits == 4 and ((read < -8) | (read > 7)).any():
                raise ValueError("holds values beyond the 4 bits that config.json declares")
            codes += 2 ** (bits - 1)
            codes = pack_nibbles(codes) if bits == 4 else codes
        elif not is_packed:
            _check_finite(codes, self._encoding, "holds NaN or infinity")
        elif bits == 4 and skipped:
            codes = pack_nibbles(unpack_nibbles(codes)[:, skipped : skipped + len(columns)])
        elif (width := cdiv(len(columns) * bits, 8)) < codes.shape[1]:
            codes = codes[:, skipped : skipped + width].contiguous()
        return codes

    def _zero_points(self, rows: _Picks, columns: _Picks) -> Tensor:
        """float32 [rows, groups]."""
        zero, bits = self._tensors["_zero_point"], self._scheme.bits
        if zero.dtype != torch.int32:
            return _gather(zero, self._grid, rows, columns).view(zero.dtype).float()
        # Zero points are packed down the columns, lowest bits first, and offset as codes are.
        shape = cdiv(self._grid[0] * bits, 32), self._grid[1]
        first_bits = (rows.span.start + rows.offsets) * bits
        words = _gather(zero, shape, _Picks.of(first_bits // 32), columns)
        codes = words >> torch.from_numpy(first_bits % 32).int()[:, None] & 2**bits - 1
        return (codes - 2 ** (bits - 1)).float()

    def _round(
        self, floats: Tensor, weight: QuantisedWeight, zero: Tensor | None
    ) -> QuantisedWeight:
        """The slice, with the codes that compressing its floats would have stored."""
        scales, groups = weight.float_scales(), torch.arange(weight.columns) // weight.group
        if not (scales.isfinite() & (scales != 0)).all():
            raise ValueError("has a weight_scale that is zero or not finite; calibrate it first")
        if floats.isnan().any():
            raise ValueError("holds NaN")
        values = floats / scales[:, groups]
        if zero is not None:
            values += zero[:, groups]
        return dataclasses.replace(weight, codes=nearest_codes(values, self._encoding))


def nearest_codes(values: Tensor, encoding: Encoding) -> Tensor:
    """The packed codes of a matrix that has been divided by its scales. This overwrites it."""
    if encoding is Encoding.E4M3:
        limit = torch.finfo(torch.float8_e4m3fn).max
        codes = values.clamp_(-limit, limit).to(torch.float8_e4m3fn).view(torch.uint8)
    elif encoding is Encoding.E2M1:
        codes = _nearest_e2m1(values)
    else:
        limit = 2 ** (encoding.bits - 1)
        codes = values.clamp_(-limit, limit - 1).round_().add_(limit).to(torch.uint8)
    return (pack_nibbles(codes) if encoding.bits == 4 else codes).contiguous()


def in_kernel_form(weight: QuantisedWeight) -> Weight:
    """The weight itself, or as float32 if the kernels have no form for its groups."""
    group = weight.group
    has_form = group >= _MIN_GROUP and (group % 2 == 0 or group == weight.columns)
    return weight if has_form else weight.dequantise()


@functools.lru_cache(maxsize=256)
def block_of(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns that share a scale in a matrix of this shape."""
    height, width = (min(size or n, n) for size, n in zip(scheme.block, shape, strict=True))
    return height, width


def _values(tensors: Tensors) -> StoredTensor:
    return tensors.get("_packed") or tensors[""]


def _scale(tensors: Tensors) -> StoredTensor | None:
    # Whatever its name says, FP8 checkpoints multiply by `scale_inv` too.
    return tensors.get("_scale") or tensors.get("_scale_inv")


def _global_scales(tensors: Tensors) -> list[StoredTensor]:
    """NVFP4's global scales: ModelOpt's multiplier, and compressed-tensors' divisor."""
    return [tensors[suffix] for suffix in ("_scale_2", "_global_scale") if suffix in tensors]


def _check_finite(codes: Tensor, encoding: Encoding, message: str) -> None:
    """The kernels would read the codes of NaN and infinity as large numbers."""
    unsigned = codes.numpy()
    if not unsigned.size:
        return
    if encoding is Encoding.E4M3_FNUZ:
        is_finite = unsigned.view(np.int8).min() > -128
    else:  # Codes from this one up are not finite, with either sign.
        first = 0x7F if encoding is Encoding.E4M3 else 0x7C
        is_finite = unsigned.view(np.int8).max() < first and unsigned.max() < 0x80 + first
    if not is_finite:
        raise ValueError(message)


def _nearest_e2m1(values: Tensor) -> Tensor:
    magnitudes = Encoding.E2M1.values()[:8]
    midpoints, sizes = (magnitudes[1:] + magnitudes[:-1]) / 2, values.abs()
    below, above = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above)  # A tie goes to the even code.
    return (codes + 8 * values.signbit()).to(torch.uint8)


@functools.lru_cache(maxsize=256)
def _grid(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many blocks there are, down and across. The last ones may be short."""
    return tuple(cdiv(n, size) for n, size in zip(shape, block_of(scheme, shape), strict=True))


def _same_but_for_ones(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes agree but for axes of length one, which converters keep or drop."""
    return [n for n in first if n != 1] == [n for n in second if n != 1]


@functools.lru_cache(maxsize=256)
def _blocks(indices: range, size: int) -> _Picks:
    """The block that each of these rows or columns lies in."""
    return _Picks.of(np.arange(indices.start, indices.stop, indices.step) // size)


def _gather(tensor: StoredTensor, shape: tuple[int, ...], rows: _Picks, columns: _Picks) -> Tensor:
    """`tensor.reshape(shape)[rows][:, columns]`, reading only the box around those entries.

    Entries of one byte come as uint8.
    """
    if tensor.shape == shape:
        box = tensor[rows.span, columns.span]
    else:
        spans = [
            i.span if n > 1 else slice(0, 1) for i, n in zip((rows, columns), shape, strict=True)
        ]
        long_axes = (span for span, n in zip(spans, shape, strict=True) if n > 1)
        box = tensor[tuple(next(long_axes) if n > 1 else slice(None) for n in tensor.shape)]
        box = box.reshape([span.stop - span.start for span in spans])
    # NumPy picks entries in a tenth of torch's time, but has no bfloat16 or FP8.
    plain = (box.view(_PLAIN_TYPES[box.itemsize]) if box.itemsize <= 2 else box).numpy()
    picked = torch.from_numpy(rows.take(columns.take(plain, 1), 0).copy())
    return picked.view(box.dtype) if box.itemsize == 2 else picked
