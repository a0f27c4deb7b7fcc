"""The `quantization` setting on a float model: compressed-tensors' FP8_DYNAMIC and W8A8.

A weight has a scale for each output. That depends on one row alone, so any rank finds the same.
"""

import contextlib
import math
import re
from pathlib import Path

import torch
from torch import Tensor

from tokenshard.kernels.quantised import Encoding, QuantisedWeight, Weight
from tokenshard.kernels.rounding import Grid
from tokenshard.weights.mapper import is_stack
from tokenshard.weights.names import Rename
from tokenshard.weights.quantised import in_kernel_form, nearest_codes
from tokenshard.weights.stored import open_tensors

ENCODINGS = {"fp8": Encoding.E4M3, "int8": Encoding.INT8}

# Exports leave these as floats: embeddings, the head, routers, and gates with one logit for
# each head or expert.
_IGNORED = re.compile(
    r"(^|\.)(lm_head|embed_(tokens\w*|positions)|gate|router(\.proj)?|shared_expert_gate"
    r"|in_proj_(a|b|ba)|weights_proj)\.weight$"
)


def is_rounded(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and name.endswith(".weight") and not _IGNORED.search(name)


def quantise(rows: Tensor, columns: range, encoding: Encoding) -> Weight:
    """These columns of whole rows, with the codes and scales that an export would store.

    As in compressed-tensors, each step is rounded to the dtype of `rows`.
    """
    grid = Grid.of(encoding)
    # CUDA would multiply by the inverse of a plain number, which can change the last bit.
    scales = rows.abs().amax(1, keepdim=True) / rows.new_full((1,), (grid.high - grid.low) / 2)
    scales.masked_fill_(scales == 0, torch.finfo(rows.dtype).eps)
    codes = nearest_codes(rows[:, columns.start : columns.stop] / scales, encoding)
    # With one dtype for all scales, weights that were sent in different dtypes share a product.
    group = max(len(columns), 1)
    return in_kernel_form(QuantisedWeight(encoding, len(columns), group, codes, scales.float()))


def bytes_saved(paths: list[Path], rename: Rename) -> int:
    """How much smaller than these files an export would be."""
    saved = 0
    with contextlib.ExitStack() as stack:
        for tensor in open_tensors(paths, stack):
            name, shape = rename(tensor.name), tensor.shape
            if name and (is_rounded(name, shape) or is_stack(name)):
                size = tensor.dtype.itemsize
                saved += math.prod(shape) * (size - 1) - math.prod(shape[:-1]) * size
    return saved
