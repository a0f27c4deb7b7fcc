"""The RMS norm, alone or after a sum with the residual stream."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = activations(*x.shape)
    launch(_rms_norm, len(x), out.numpy(), x.numpy(), weight.numpy(), float(eps))
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    out = activations(*x.shape)
    arrays = out.numpy(), x.numpy(), residual.numpy(), weight.numpy()
    launch(_add_rms_norm, len(x), *arrays, float(eps), float(scale))
    return out, residual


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


@helper
def _rms_norm(
    part: int, parts: int, rows: int, out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float
) -> None:
    for row in share(rows, part, parts):
        normalise(out[row], x[row], weight, eps)


@helper
def _add_rms_norm(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    eps: float,
    scale: float,
) -> None:
    width = len(weight)
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            at, lanes = row * width + i, first(width - i)
            total = simd.fma(load(x, at, lanes, 0.0), scale, load(residual, at, lanes, 0.0))
            store(residual, at, lanes, total)
        normalise(out[row], residual[row], weight, eps)
