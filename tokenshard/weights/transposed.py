"""Reads slices of a matrix as AWQ and GPTQ lay it out, with inputs on the first axis.

`qweight` is int32 [inputs, outputs / 8] in AWQ, and [inputs * bits / 32, outputs] in GPTQ. Both
have `scales` [groups, outputs] and int32 `qzeros` [groups, outputs * bits / 32]. Each is shown to
`Quantised` as the tensor that compressed-tensors would store.
"""

import dataclasses

import torch
from torch import Tensor

from tokenshard.kernels.quantised import QuantisedWeight, Weight, pack_nibbles, unpack_nibbles
from tokenshard.utils import cdiv
from tokenshard.weights.quantised import Quantised, Tensors
from tokenshard.weights.schemes import Layout, Scheme
from tokenshard.weights.stored import MatrixView, StoredTensor, transposed

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


class Transposed:
    @staticmethod
    def fits(tensors: Tensors, shape: tuple[int, ...], scheme: Scheme) -> bool:
        """Whether the tensors have the dtypes and shapes that `scheme` gives such a matrix."""
        words = [tensors[suffix] for suffix in ("_qweight", "_qzeros") if suffix in tensors]
        return (
            tensors.keys() - {"_qzeros", "_g_idx"} == {"_qweight", "_scales"}
            and all(len(tensor.shape) == 2 for tensor in (*words, tensors["_scales"]))
            and all(tensor.dtype == torch.int32 for tensor in words)
            and Quantised.fits(*_by_rows(tensors, shape, scheme))
        )

    def __init__(self, tensors: Tensors, shape: tuple[int, ...], scheme: Scheme) -> None:
        self._matrix = Quantised(*_by_rows(tensors, shape, scheme))
        self._symmetric = scheme.symmetric

    def read(self, part: tuple[slice, ...]) -> Weight:
        weight = self._matrix.read(part)
        if not (self._symmetric and isinstance(weight, QuantisedWeight)):
            return weight
        # A symmetric scheme stores zero points too. Products are faster without them.
        is_shifted = weight.zero_points is not None and weight.zero_points.any()
        return weight if is_shifted else dataclasses.replace(weight, zero_points=None)


def _by_rows(
    tensors: Tensors, shape: tuple[int, ...], scheme: Scheme
) -> tuple[Tensors, tuple[int, ...], Scheme]:
    views: dict[str, StoredTensor] = {"_scale": transposed(tensors["_scales"])}
    if scheme.layout is Layout.AWQ:
        views[""] = _awq_values(tensors["_qweight"])
    else:
        views["_packed"] = transposed(tensors["_qweight"])
    if "_g_idx" in tensors:
        views["_g_idx"] = tensors["_g_idx"]
    if "_qzeros" in tensors:
        views["_zero_point"] = transposed(tensors["_qzeros"], lambda w: _plain_zeros(w, scheme))
        return views, shape, scheme._replace(symmetric=False)
    return views, shape, scheme


def _awq_values(stored: StoredTensor) -> MatrixView:
    """int8 [outputs, inputs]."""

    def read(rows: slice, columns: slice) -> Tensor:
        codes = _awq_codes(stored[columns, slice(rows.start // 8, cdiv(rows.stop, 8))])
        first = rows.start % 8
        return codes[:, first : first + rows.stop - rows.start].view(torch.int8).T - 8

    return MatrixView(stored, (8 * stored.shape[1], stored.shape[0]), read)


def _awq_codes(words: Tensor) -> Tensor:
    """uint8 [rows, 8 * words], in the order of the outputs."""
    return (
        unpack_nibbles(_as(words, torch.uint8)).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
    )


def _plain_zeros(words: Tensor, scheme: Scheme) -> Tensor:
    """Words that hold the zero points' codes themselves, lowest bits first."""
    ones = 0x11111111 if scheme.bits == 4 else 0x01010101
    match scheme.layout:
        case Layout.AWQ:
            return _as(pack_nibbles(_awq_codes(words)), torch.int32)
        case Layout.GPTQ_MODEL:
            return words + ones
        case Layout.GPTQ:
            # The top bit of each field is added apart, so that no carry reaches the next field.
            low_bits = ones * (2 ** (scheme.bits - 1) - 1)
            return ((words & low_bits) + ones) ^ (words & ~low_bits)
    return words


def _as(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row as another type. `view` alone refuses the strides of some slices."""
    width = matrix.shape[1] * matrix.itemsize // dtype.itemsize
    flat = matrix.new_empty(matrix.numel()).copy_(matrix.flatten())
    return flat.view(dtype).view(len(matrix), width)
