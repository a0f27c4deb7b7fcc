"""The RMS norm and the layer norm, alone or after a sum with the residual stream."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined, share
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.simd import LANES, first, load, store


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    out = activations(*x.shape)
    arrays = out.numpy(), x.numpy(), weight.numpy(), optional(bias)
    launch(_rms_norm, len(x), *arrays, float(eps), groups)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out = activations(*x.shape)
    arrays = out.numpy(), x.numpy(), residual.numpy(), weight.numpy(), optional(bias)
    launch(_add_rms_norm, len(x), *arrays, float(eps), float(scale))
    return out, residual


@inlined
def sum_of_squares(x: np.ndarray) -> float:
    squares = simd.splat(0.0)
    for i in range(0, len(x), LANES):
        values = load(x, i, first(len(x) - i), 0.0)
        squares = simd.fma(values, values, squares)
    return simd.lane_sum(squares)


@inlined
def sum_of(x: np.ndarray) -> float:
    total = simd.splat(0.0)
    for i in range(0, len(x), LANES):
        total = total + load(x, i, first(len(x) - i), 0.0)
    return simd.lane_sum(total)


@helper
def divide_by_rms(
    out: np.ndarray, x: np.ndarray, weight: np.ndarray, mean_square: float, eps: float
) -> None:
    scale = 1.0 / np.sqrt(mean_square + eps)
    for i in range(0, len(x), LANES):
        lanes = first(len(x) - i)
        store(out, i, lanes, load(x, i, lanes, 0.0) * scale * load(weight, i, lanes, 0.0))


@helper
def normalise(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    """The RMS norm of one row."""
    divide_by_rms(out, x, weight, sum_of_squares(x) / len(x), eps)


@helper
def _norm(out: np.ndarray, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> None:
    """The RMS norm of one row, or its layer norm if `bias` is not empty."""
    if len(bias):
        mean = sum_of(x) / len(x)
        for i in range(0, len(x), LANES):
            store(out, i, first(len(x) - i), load(x, i, first(len(x) - i), 0.0) - mean)
    normalise(out, out if len(bias) else x, weight, eps)
    for i in range(0, len(bias), LANES):
        lanes = first(len(bias) - i)
        store(out, i, lanes, load(out, i, lanes, 0.0) + load(bias, i, lanes, 0.0))


@helper
def _rms_norm(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    groups: int,
) -> None:
    size = len(weight) // groups
    for row in share(rows, part, parts):
        for start in range(0, len(weight), size):
            end = start + size
            _norm(out[row][start:end], x[row][start:end], weight[start:end], bias[start:end], eps)


@helper
def _add_rms_norm(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    scale: float,
) -> None:
    width = len(weight)
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            at, lanes = row * width + i, first(width - i)
            total = simd.fma(load(x, at, lanes, 0.0), scale, load(residual, at, lanes, 0.0))
            store(residual, at, lanes, total)
        _norm(out[row], residual[row], weight, bias, eps)
