"""The formats that a weight is stored in. Each checks its tensors, and reads any slice.

A format raises ValueError, with a message that continues a sentence about the weight.
"""

import functools
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor

from tokenshard.kernels.quantised import Weight
from tokenshard.utils import cdiv
from tokenshard.weights.quantised import FLOAT_TYPES, Quantised, Tensors, block_of
from tokenshard.weights.schemes import Layout, Scheme, Schemes
from tokenshard.weights.stored import Blank, MatrixView, StoredTensor
from tokenshard.weights.transposed import Transposed

VALUES = "_packed", "_qweight", "_blocks", ""
"""What follows a weight's name in the name of the tensor that holds its values or codes."""

SUFFIXES = (
    *(*VALUES, "_scale", "_scales", "_scale_inv", "_scale_2", "_global_scale"),
    *("_zero_point", "_qzeros", "_g_idx", "_shape"),
)
"""What follows a weight's name in the names of the tensors that make it up."""


class Format(Protocol):
    def read(self, part: tuple[slice, ...]) -> Weight:
        """`part`, for which little else is read from disk. Floats may be a view of the file."""


def format_of(
    layer: Collection[str], tensors: Tensors, shape: tuple[int, ...], schemes: Schemes | None
) -> Format:
    """`layer` holds the names by which config.json may refer to the weight's layer."""
    if tensors.keys() == {""}:
        return Floats(tensors[""], shape)
    found = _Found(tensors)
    if schemes is None:
        raise ValueError(f"is stored as {found}, but config.json has no quantization_config")

    targeted = schemes.of_layer(layer)
    if "_blocks" in tensors:
        tensors = _from_blocks(tensors, found)
    if values_of(tensors) is tensors.get("") and tensors[""].dtype in FLOAT_TYPES:
        if schemes.floats == "unrounded" and not schemes.mentions(layer):
            raise ValueError(
                f"is stored as {found}, but neither the targets nor the ignore list in config.json "
                f"match {' or '.join(sorted(layer))}, so its scheme is not known"
            )
        if schemes.floats == "final" or (schemes.floats == "unrounded" and targeted is None):
            return Floats(tensors[""], shape)
        if schemes.floats is None:
            raise ValueError(f"is stored as {found}, but config.json says that it is compressed")
        # Floats do not show how many bits they are to be rounded to, so only the targets can tell.
        candidates = [targeted] if targeted else []
    else:
        candidates = list(schemes.declared)
    if "_zero_point" in tensors and all(scheme.symmetric for scheme in candidates):
        # Some releases of compressed-tensors write zero points for a symmetric scheme, all of them
        # zero.
        tensors = {key: tensor for key, tensor in tensors.items() if key != "_zero_point"}

    kind = Transposed if "_qweight" in tensors else Quantised
    headers = tuple([(key, t.dtype, t.shape) for key, t in tensors.items()])
    fitting = _fitting(headers, shape, tuple(candidates), targeted)
    if len(fitting) != 1:
        raise ValueError(
            f"is stored as {found}, which fits {'several' if fitting else 'none'} of the schemes "
            f"that config.json declares for a {list(shape)} matrix"
        )
    return kind(tensors, shape, fitting[0])


@functools.lru_cache(maxsize=256)
def _fitting(
    headers: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...],
    shape: tuple[int, ...],
    candidates: tuple[Scheme, ...],
    targeted: Scheme | None,
) -> list[Scheme]:
    """The schemes that give such tensors, but only one of any that would read them alike."""
    tensors = {key: Blank(dtype, stored_shape) for key, dtype, stored_shape in headers}
    is_transposed = "_qweight" in tensors
    kind = Transposed if is_transposed else Quantised
    laid_out = [s for s in candidates if (s.layout is not Layout.ROWS) == is_transposed]
    fitting = [scheme for scheme in laid_out if kind.fits(tensors, shape, scheme)]
    if targeted and targeted in fitting:
        return [targeted]
    return list({s._replace(block=block_of(s, shape)): s for s in reversed(fitting)}.values())


class _Found:
    """Describes a weight's tensors, once a message needs that."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __str__(self) -> str:
        return ", ".join(f"weight{k} {t.dtype} {list(t.shape)}" for k, t in self._tensors.items())


def values_of(tensors: Tensors) -> StoredTensor:
    return tensors[next(filter(tensors.__contains__, VALUES))]


def has_unpacked_values(tensors: Tensors) -> bool:
    """Whether each value is an element of a tensor. A packed format fixes the order of the axes."""
    values = values_of(tensors)
    return values is tensors.get("") and values.dtype not in (torch.uint8, torch.int32)


def _from_blocks(tensors: Tensors, found: _Found) -> Tensors:
    """MXFP4's `_blocks` are [rows, groups, 16], which is a packed matrix with one more axis."""
    blocks = tensors["_blocks"]
    if tensors.keys() != {"_blocks", "_scales"} or blocks.shape[2:] != (16,):
        raise ValueError(f"is stored as {found}, and not as blocks of 16 bytes with their scales")

    def read(rows: slice, columns: slice) -> Tensor:
        whole = blocks[rows, slice(columns.start // 16, cdiv(columns.stop, 16))].flatten(1)
        return whole[:, columns.start % 16 :][:, : columns.stop - columns.start]

    packed = MatrixView(blocks, (blocks.shape[0], 16 * blocks.shape[1]), read)
    return {"_packed": packed, "_scale": tensors["_scales"]}


class Floats:
    """One tensor of 16- or 32-bit floats, which keeps its dtype."""

    def __init__(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ValueError(
                f"has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ValueError(f"is {tensor.dtype}, not a 16- or 32-bit float, and has no scale")
        self._tensor = tensor

    def read(self, part: tuple[slice, ...]) -> Tensor:
        return self._tensor[part]
