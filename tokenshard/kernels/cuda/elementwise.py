"""The residual norm and the gated activation."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.utils import cdiv

SILU_TILE = tl.constexpr(1024)
GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


@runtime.kernel("x", "residual", "weight", "out")
def _add_rms_norm(
    x: tl.tensor,  # [blocks, rows, block_units * UNIT]
    residual: tl.tensor,  # [rows, HIDDEN], as is `out`; or None
    weight: tl.tensor,  # float32 [HIDDEN]
    out: tl.tensor,
    eps: tl.float32,
    block_units: tl.int32,
    UNIT: tl.constexpr,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    inside = column < HIDDEN
    row, block = tl.program_id(0).to(tl.int64), block_units * UNIT
    at, skipped = row * HIDDEN + column, column // block * (tl.num_programs(0) - 1)
    total = tl.load(x + (row + skipped) * block + column, inside, 0.0).to(tl.float32) * SCALE
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
        # Normalise the sum as it is stored, which is what the next layer will add to.
        stored = total.to(residual.dtype.element_ty)
        total = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / HIDDEN + eps)
    if residual is not None:
        tl.store(residual + at, stored, inside)
    tl.store(out + at, total * scale * tl.load(weight + column, inside), inside)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
) -> Tensor:
    updated = runtime.align(residual)
    out = _norm(x, updated, weight, eps, scale)
    if updated is not residual:
        # Unlike the method, the operator also runs on fake CUDA tensors in a CPU build of torch.
        torch.ops.aten.copy_(residual, updated)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, None, weight, eps, 1.0)


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float) -> Tensor:
    rows, hidden = x.shape[-2], len(weight)
    unit, out = runtime.block_unit(hidden), x.new_empty(rows, hidden)
    tile = triton.next_power_of_2(hidden)
    runtime.launch(
        _add_rms_norm,
        (rows,),
        runtime.align(x),
        residual,
        runtime.align(weight),
        out,
        eps,
        x.shape[-1] // unit,
        UNIT=unit,
        SCALE=scale,
        HIDDEN=hidden,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr = False) -> tl.tensor:
    """With SiLU, or with GELU's tanh approximation, which is also `gate` times a sigmoid."""
    gate = gate.to(tl.float32)
    logit = gate * (gate * gate * 0.044715 + 1) * GELU_SLOPE if GELU else gate
    return tl.div_rn(gate, 1 + tl.exp(-logit)) * up.to(tl.float32)


@runtime.kernel("gate_up", "out")
def _act_mul(
    gate_up: tl.tensor,  # [rows, 2 * WIDTH]
    out: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * SILU_TILE + tl.arange(0, SILU_TILE)
    inside = column < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + column, inside)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, inside)
    tl.store(out + row * WIDTH + column, gated(gate, up, GELU), inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=True)


def _gated(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows, cdiv(width, SILU_TILE.value))
    runtime.launch(_act_mul, grid, runtime.align(gate_up), out, WIDTH=width, GELU=gelu)
    return out


@runtime.kernel("gate", "x", "out")
def _sigmoid_mul(
    gate: tl.tensor,  # [rows, WIDTH], as are `x` and `out`
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.program_id(1) * SILU_TILE + tl.arange(0, SILU_TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    divisor = 1 + tl.exp(-tl.load(gate + at, inside).to(tl.float32))
    tl.store(out + at, tl.div_rn(tl.load(x + at, inside).to(tl.float32), divisor), inside)


def sigmoid_mul(gate: Tensor, x: Tensor) -> Tensor:
    rows, width = x.shape
    out, grid = x.new_empty(rows, width), (rows, triton.cdiv(width, SILU_TILE.value))
    runtime.launch(_sigmoid_mul, grid, runtime.align(gate), runtime.align(x), out, WIDTH=width)
    return out
