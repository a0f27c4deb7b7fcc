"""Panels of quantised weights, as `quantised_tiles` and `integer_tiles` read them."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import memory
from tokenshard.kernels.cpu.integer_tiles import STEP, integer_tile
from tokenshard.kernels.cpu.quantised_tiles import (
    FIRST_GROUP,
    HEADER,
    Format,
    compiled_tile,
    widening_tile,
)
from tokenshard.kernels.cpu.tiles import PANEL_WIDTH
from tokenshard.kernels.quantised import (
    QuantisedWeight,
    pack_nibbles,
    unpack_nibbles,
)
from tokenshard.utils import cdiv


def pack(
    weight: QuantisedWeight, rounds: bool, pairs: bool, on_codes: bool, into: np.ndarray | None
) -> np.ndarray:
    """uint8 [panels, 1, bytes] for a matrix of whole panels. `Precision` explains the flags."""
    count, groups, depth = len(weight) // PANEL_WIDTH, weight.scales.shape[1], _group_depth(weight)
    size, form = FIRST_GROUP + groups * sum(_group_bytes(weight)), Format.of(weight, rounds, pairs)
    packed = memory.floats(count * size // 4).view(np.uint8) if into is None else into
    header, global_scales, scales, zero_points, codes = _sections(packed, weight, count)

    tile = compiled_tile(integer_tile if on_codes else widening_tile, form)
    header[:, :3] = torch.tensor([tile.address, weight.columns, depth])
    if weight.global_scales is not None:
        global_scales.copy_(weight.global_scales.view(count, PANEL_WIDTH))
    for section, tensor in (scales, weight.scales), (zero_points, weight.zero_points):
        if tensor is not None:
            section.copy_(tensor.view(count, PANEL_WIDTH, groups).mT)

    by_row = unpack_nibbles(weight.codes) if weight.encoding.bits == 4 else weight.codes
    if on_codes:
        sums = by_row.sum(1, dtype=torch.int32)
        global_scales.view(torch.int32).copy_(sums.view(count, PANEL_WIDTH))
    if spare := groups * depth - by_row.shape[1]:
        by_row = torch.nn.functional.pad(by_row, (0, spare))
    stream = codes
    if weight.encoding.bits == 4:
        stream = codes.new_zeros(count, groups, 2 * codes.shape[2])
    in_place = _by_row(stream, form, depth, on_codes)
    in_place.copy_(by_row.view(in_place.shape))
    if weight.encoding.bits == 4:
        codes.copy_(pack_nibbles(stream.flatten(0, 1)).view(codes.shape))
    return packed.reshape(count, 1, size)


def unpack(packed: np.ndarray, like: QuantisedWeight, on_codes: bool) -> QuantisedWeight:
    """The inverse of `pack`, for a matrix that had the layout of `like`."""
    _, global_scales, scales, zero_points, codes = _sections(packed, like, len(packed))
    stream = unpack_nibbles(codes) if like.encoding.bits == 4 else codes
    in_place = _by_row(stream, Format.of(like), _group_depth(like), on_codes)
    padded_depth = like.scales.shape[1] * _group_depth(like)
    by_row = in_place.reshape(len(packed) * PANEL_WIDTH, padded_depth)[:, : like.columns]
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


def _by_row(stream: Tensor, form: Format, depth: int, on_codes: bool) -> Tensor:
    """View the groups' codes, one to an element, as [panels, *columns, groups, *depth]."""
    start = int(form.is_staggered)
    steps = stream[:, :, start : start + depth * PANEL_WIDTH]
    if on_codes:
        return steps.unflatten(2, (depth // STEP, PANEL_WIDTH, STEP)).permute(0, 3, 1, 2, 4)
    if form.is_staggered:
        return steps.unflatten(2, (depth, 4, 2, 4)).permute(0, 4, 5, 3, 1, 2)
    per_byte = 8 // form.encoding.bits
    return steps.unflatten(2, (depth, PANEL_WIDTH // per_byte, per_byte)).permute(0, 4, 3, 1, 2)


def _group_depth(weight: QuantisedWeight) -> int:
    """The depth that shares one scale. It holds whole pairs, and a lone group whole `STEP`s."""
    unit = STEP if weight.scales.shape[1] == 1 else 2
    return unit * cdiv(weight.group, unit)


def _group_bytes(weight: QuantisedWeight) -> list[int]:
    """The sizes of a group's scales, zero points and codes."""
    form = Format.of(weight)
    codes = _group_depth(weight) * form.step_bytes + form.spare_bytes
    return [PANEL_WIDTH * weight.scales.itemsize, PANEL_WIDTH * form.has_zero_points, codes]


def _sections(packed: np.ndarray, weight: QuantisedWeight, count: int) -> tuple[Tensor, ...]:
    """Views of the panels' headers, global scales, scales, zero points and codes."""
    sizes, groups = _group_bytes(weight), weight.scales.shape[1]
    size = FIRST_GROUP + groups * sum(sizes)
    # NumPy gives an empty array strides of zero, which torch cannot view as another type.
    flat = torch.from_numpy(packed) if count else torch.empty(0, dtype=torch.uint8)
    panels = flat.view(count, size)
    scales, zero_points, codes = panels[:, FIRST_GROUP:].unflatten(1, (groups, -1)).split(sizes, 2)
    return (
        panels[:, :HEADER].view(torch.int64),
        panels[:, HEADER:FIRST_GROUP].view(torch.float32),
        scales.view(weight.scales.dtype),
        zero_points.view(torch.int8),
        codes,
    )
