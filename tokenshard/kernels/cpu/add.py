"""Sums of two activations: plain, gated, or weighted by the kind of row."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.activation import sigmoid
from tokenshard.kernels.cpu.jit import helper, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.interface import Batch, Canvases


def add(x: Tensor, y: Tensor) -> Tensor:
    out = activations(*x.shape)
    launch(_add, len(x), out.numpy(), x.numpy(), y.numpy())
    return out


def add_gated(x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    out = activations(*x.shape)
    launch(_add_gated, len(x), out.numpy(), x.numpy(), y.numpy(), gates.numpy())
    return out


def mix_rows(x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases) -> Tensor:
    out = activations(*x.shape)
    tensors = out, x, y, factors, batch.slots, canvases.starts
    launch(_mix_rows, len(x), *(tensor.numpy() for tensor in tensors))
    return out


@helper
def _add(part: int, parts: int, rows: int, out: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    for row in share(rows, part, parts):
        for i in range(out.shape[1]):
            out[row, i] = x[row, i] + y[row, i]


@helper
def _add_gated(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    gates: np.ndarray,
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        weight = sigmoid(simd.splat(gates[row, 0]))
        for i in range(0, width, LANES):
            lanes = first(width - i)
            total = simd.fma(load(y[row], i, lanes, 0.0), weight, load(x[row], i, lanes, 0.0))
            store(out[row], i, lanes, total)


@helper
def _mix_rows(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    factors: np.ndarray,
    slots: np.ndarray,
    canvas_starts: np.ndarray,
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        pair = 2 if canvas_starts[slots[row]] >= 0 else 0
        for i in range(0, width, LANES):
            lanes = first(width - i)
            term = load(y[row], i, lanes, 0.0) * factors[pair + 1]
            store(out[row], i, lanes, simd.fma(load(x[row], i, lanes, 0.0), factors[pair], term))
