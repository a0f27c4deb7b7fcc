"""The operations that DiffusionGemma and its sampler add. See `Kernels`."""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.elementwise import normalise, sigmoid
from tokenshard.kernels.cpu.jit import helper, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.interface import Batch, Canvases, Routes
from tokenshard.kernels.sampling import Draw


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = activations(*x.shape)
    launch(_rms_norm, len(x), out.numpy(), x.numpy(), weight.numpy(), float(eps))
    return out


@helper
def _rms_norm(
    part: int, parts: int, rows: int, out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float
) -> None:
    for row in share(rows, part, parts):
        normalise(out[row], x[row], weight, eps)


def mix_rows(x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases) -> Tensor:
    out = activations(*x.shape)
    tensors = out, x, y, factors, batch.slots, canvases.starts
    launch(_mix_rows, len(x), *(tensor.numpy() for tensor in tensors))
    return out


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


def scale_routes(routes: Routes, scales: Tensor) -> None:
    tensors = routes.weights, routes.experts, scales
    launch(_scale_routes, len(routes.weights), *(tensor.numpy() for tensor in tensors))


@helper
def _scale_routes(
    part: int, parts: int, rows: int, weights: np.ndarray, experts: np.ndarray, scales: np.ndarray
) -> None:
    for row in share(rows, part, parts):
        for choice in range(weights.shape[1]):
            weights[row, choice] *= scales[experts[row, choice]]


def soft_cap(logits: Tensor, cap: float) -> None:
    launch(_soft_cap, len(logits), logits.numpy(), float(cap))


@helper
def _soft_cap(part: int, parts: int, rows: int, logits: np.ndarray, cap: float) -> None:
    width = logits.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            half_tanh = sigmoid(load(logits[row], i, lanes, 0.0) * (2 / cap)) - 0.5
            store(logits[row], i, lanes, half_tanh * (2 * cap))


def softmax(
    scores: Tensor, temperature: Tensor, draw: Draw, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out, entropy = activations(*scores.shape), torch.empty(len(scores))
    tensors = out, entropy, scores, temperature, draw.peak, draw.log_mass
    launch(_softmax, len(scores), *(tensor.contiguous().numpy() for tensor in tensors))
    return out, entropy


@helper
def _softmax(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    entropy: np.ndarray,
    scores: np.ndarray,
    temperature: np.ndarray,
    peak: np.ndarray,
    log_mass: np.ndarray,
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        total, origin, scale = simd.splat(0.0), np.float64(peak[row]), 1 / temperature[row]
        for i in range(0, width, LANES):
            lanes = first(width - i)
            gaps = simd.scaled_gap(load(scores[row], i, lanes, -np.inf), origin, scale)
            shares = simd.exp(gaps - log_mass[row])
            store(out[row], i, lanes, shares)
            terms = shares * (log_mass[row] - gaps)
            total = total + simd.where(simd.above(shares, 0.0), terms, 0.0)
        entropy[row] = simd.lane_sum(total)
