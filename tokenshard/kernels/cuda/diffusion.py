"""The operations that DiffusionGemma and its sampler add. See `Kernels`."""

import torch
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Batch, Canvases, Routes
from tokenshard.kernels.sampling import Draw
from tokenshard.utils import cdiv

TILE = tl.constexpr(1024)
SOFTMAX_TILE = tl.constexpr(4096)


@runtime.kernel("x", "y", "out")
def _mix_rows(
    x: tl.tensor,  # [rows, WIDTH], as are `y` and `out`
    y: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    slots: tl.tensor,
    canvas_starts: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = row * WIDTH + column, column < WIDTH
    factors += tl.where(tl.load(canvas_starts + tl.load(slots + row)) >= 0, 2, 0)
    total = tl.load(x + at, inside).to(tl.float32) * tl.load(factors)
    total += tl.load(y + at, inside).to(tl.float32) * tl.load(factors + 1)
    tl.store(out + at, total, inside)


def mix_rows(x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    tensors = runtime.align(x), runtime.align(y), out, factors, batch.slots, canvases.starts
    runtime.launch(_mix_rows, (rows, cdiv(width, TILE.value)), *tensors, WIDTH=width)
    return out


@runtime.kernel()
def _scale_routes(
    weights: tl.tensor, experts: tl.tensor, scales: tl.tensor, choices: tl.int32
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = at < choices
    scale = tl.load(scales + tl.load(experts + at, inside, 0))
    tl.store(weights + at, tl.load(weights + at, inside) * scale, inside)


def scale_routes(routes: Routes, scales: Tensor) -> None:
    choices = routes.weights.numel()
    grid = (cdiv(choices, TILE.value),)
    runtime.launch(_scale_routes, grid, routes.weights, routes.experts, scales, choices)


@runtime.kernel()
def _soft_cap(logits: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    half_tanh = tl.div_rn(1.0, 1 + tl.exp(tl.load(logits + at, inside) * (-2 / CAP))) - 0.5
    tl.store(logits + at, half_tanh * (2 * CAP), inside)


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    runtime.launch(_soft_cap, (rows, cdiv(width, TILE.value)), logits, WIDTH=width, CAP=cap)


@runtime.kernel("out")
def _softmax(
    scores: tl.tensor,
    out: tl.tensor,  # [rows, VOCAB]
    entropy: tl.tensor,
    temperature: tl.tensor,
    peaks: tl.tensor,
    log_masses: tl.tensor,
    stride: tl.int32,
    VOCAB: tl.constexpr,
) -> None:
    """One program walks a whole row, so the order of its sum follows from the vocabulary alone."""
    row = tl.program_id(0).to(tl.int64)
    peak, log_mass = tl.load(peaks + row).to(tl.float64), tl.load(log_masses + row)
    scale = 1 / tl.load(temperature + row)
    total = tl.zeros((SOFTMAX_TILE,), tl.float32)
    for first in range(0, VOCAB, SOFTMAX_TILE):
        column = first + tl.arange(0, SOFTMAX_TILE)
        score = tl.load(scores + row * stride + column, column < VOCAB, -float("inf"))
        surprise = log_mass - ((score.to(tl.float64) - peak) * scale).to(tl.float32)
        shares = tl.exp(-surprise)
        tl.store(out + row * VOCAB + column, shares, column < VOCAB)
        total += tl.where(shares > 0, shares * surprise, 0.0)
    tl.store(entropy + row, tl.sum(total))


def softmax(
    scores: Tensor, temperature: Tensor, draw: Draw, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, vocab = scores.shape
    out, entropy = scores.new_empty(rows, vocab, dtype=dtype), scores.new_empty(rows)
    tensors = scores, out, entropy, temperature, draw.peak, draw.log_mass
    runtime.launch(_softmax, (rows,), *tensors, scores.stride(0), VOCAB=vocab, num_warps=16)
    return out, entropy
