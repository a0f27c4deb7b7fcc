"""The norm and the activation."""

import numpy as np
from numba import prange
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import FEW_ROWS, helper, kernel, share, threads
from tokenshard.kernels.cpu.memory import empty
from tokenshard.kernels.cpu.simd import LANES, first, load, store


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty(*x.shape)
    _add_rms_norm(out.numpy(), x.numpy(), residual.numpy(), weight.numpy(), eps, threads())
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape
    out = empty(rows, width // 2)
    _silu_mul(out.numpy(), gate_up.numpy(), threads())
    return out


@helper
def normalise(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    """The RMS norm of one row."""
    squares = simd.splat(0.0)
    for i in range(0, len(x), LANES):
        values = load(x, i, first(len(x) - i), 0.0)
        squares = simd.fma(values, values, squares)
    scale = 1.0 / np.sqrt(simd.lane_sum(squares) / len(x) + eps)
    for i in range(0, len(x), LANES):
        lanes = first(len(x) - i)
        store(out, i, lanes, load(x, i, lanes, 0.0) * scale * load(weight, i, lanes, 0.0))


@kernel
def _add_rms_norm(
    out: np.ndarray, x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float, parts: int
) -> None:
    if len(x) <= FEW_ROWS:
        for row in range(len(x)):
            _add_rms_norm_row(out[row], x[row], residual[row], weight, eps)
        return
    for part in prange(parts):
        for row in share(len(x), np.int64(part), parts):
            _add_rms_norm_row(out[row], x[row], residual[row], weight, eps)


@helper
def _add_rms_norm_row(
    out: np.ndarray, x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float
) -> None:
    for i in range(0, len(x), LANES):
        lanes = first(len(x) - i)
        store(residual, i, lanes, load(residual, i, lanes, 0.0) + load(x, i, lanes, 0.0))
    normalise(out, residual, weight, eps)


@kernel
def _silu_mul(out: np.ndarray, gate_up: np.ndarray, parts: int) -> None:
    if len(out) <= FEW_ROWS:
        for row in range(len(out)):
            _silu_mul_row(out[row], gate_up[row])
        return
    for part in prange(parts):
        for row in share(len(out), np.int64(part), parts):
            _silu_mul_row(out[row], gate_up[row])


@helper
def _silu_mul_row(out: np.ndarray, gate_up: np.ndarray) -> None:
    width = len(out)
    for i in range(0, width, LANES):
        lanes = first(width - i)
        gate, up = load(gate_up, i, lanes, 0.0), load(gate_up, width + i, lanes, 0.0)
        decay = simd.exp(0.0 - simd.maximum(gate, 0.0 - gate))
        sigmoid = simd.where(simd.above(gate, 0.0), 1.0, decay) / (decay + 1.0)
        store(out, i, lanes, gate * sigmoid * up)
