"""Gives Triton's interpreter the arithmetic of an H100's tensor cores, bit for bit.

They add 16 half-precision products at a time, or 32 of FP8, and cut off each term at the last
place of the largest. So a sum's bits depend on which terms meet in one instruction, as they do not
in plain float32. The model is the `mmasim` package. Products in float32 use no tensor cores.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tokenshard.kernels.cuda import codes, runtime

INSTRUCTIONS = {  # by Triton's name for the operands' type. FP8 codes are held as bytes.
    "fp16": ("k16.f32.f16.f16", torch.float16),
    "bf16": ("k16.f32.bf16.bf16", torch.bfloat16),
    "uint8": ("k32.f32.e4m3.e4m3", torch.float8_e4m3fn),
}


@functools.cache
def _instruction(name):
    from mmasim.nv_ptx.sim import WGMMA

    return WGMMA("Hopper", f"m64n8{name}")


def _multiply(a, b, total):
    name, dtype = INSTRUCTIONS[a.dtype.name]
    left, right, result = a.handle.data, b.handle.data, total.copy()
    # Padding is most of a small test's tiles, and the model is slow. Equal rows give equal sums.
    rows, row_of = _distinct(left, result)
    columns, column_of = _distinct(right.T, result.T)
    left, right = (torch.from_numpy(x.copy()).view(dtype) for x in (left[rows], right[:, columns]))
    result = _instruction(name)(left, right, torch.from_numpy(result[np.ix_(rows, columns)]))
    handle = interpreter.TensorHandle(result.numpy()[np.ix_(row_of, column_of)], tl.float32)
    return tl.tensor(handle, tl.block_type(tl.float32, list(total.shape)))


def _distinct(operand, total):
    """The index of each distinct row of the two, and for every row, which of those it equals."""
    seen = {}
    places = [
        seen.setdefault(x.tobytes() + y.tobytes(), len(seen))
        for x, y in zip(operand, total, strict=True)
    ]
    return np.unique(places, return_index=True)[1], places


@contextlib.contextmanager
def on_tensor_cores(on_product):
    """Model the kernels' products meanwhile. `on_product` is told whether each was modelled."""
    plain = runtime.dot.rewrite()

    def dot(a, b, total):
        is_modelled = a.dtype.name in INSTRUCTIONS
        on_product(is_modelled)
        return _multiply(a, b, total.handle.data) if is_modelled else plain(a, b, total)

    def dot_fp8(a, b):
        return _multiply(a, b, np.zeros((len(a.handle.data), b.handle.data.shape[1]), np.float32))

    with (
        mock.patch.object(runtime.dot, "rewrite", lambda: dot),
        mock.patch.object(codes._dot_fp8, "rewrite", lambda: dot_fp8),
    ):
        yield
