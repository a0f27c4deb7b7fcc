"""Sums of two activations: plain, gated, or weighted by the kind of row."""

import torch
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Batch, Canvases
from tokenshard.utils import cdiv

GATED_TILE = tl.constexpr(512)
MIX_TILE = tl.constexpr(1024)


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@runtime.kernel("x", "y", "out")
def _add_gated(
    x: tl.tensor,  # [rows, WIDTH], as are `y` and `out`
    y: tl.tensor,
    gates: tl.tensor,  # float32 [rows]
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * GATED_TILE + tl.arange(0, GATED_TILE)
    at, inside = row * WIDTH + column, column < WIDTH
    weight = tl.div_rn(1.0, 1 + tl.exp(-tl.load(gates + row)))
    term = weight * tl.load(y + at, inside).to(tl.float32)
    tl.store(out + at, tl.load(x + at, inside).to(tl.float32) + term, inside)


def add_gated(x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    grid = rows, cdiv(width, GATED_TILE.value)
    runtime.launch(_add_gated, grid, runtime.align(x), runtime.align(y), gates, out, WIDTH=width)
    return out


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
    column = tl.program_id(1) * MIX_TILE + tl.arange(0, MIX_TILE)
    at, inside = row * WIDTH + column, column < WIDTH
    factors += tl.where(tl.load(canvas_starts + tl.load(slots + row)) >= 0, 2, 0)
    total = tl.load(x + at, inside).to(tl.float32) * tl.load(factors)
    total += tl.load(y + at, inside).to(tl.float32) * tl.load(factors + 1)
    tl.store(out + at, total, inside)


def mix_rows(x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    tensors = runtime.align(x), runtime.align(y), out, factors, batch.slots, canvases.starts
    runtime.launch(_mix_rows, (rows, cdiv(width, MIX_TILE.value)), *tensors, WIDTH=width)
    return out
