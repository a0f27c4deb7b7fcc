"""The gated activations, and the soft cap on logits."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.utils import cdiv

TILE = tl.constexpr(1024)
GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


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
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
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
    grid = (rows, cdiv(width, TILE.value))
    runtime.launch(_act_mul, grid, runtime.align(gate_up), out, WIDTH=width, GELU=gelu)
    return out


@runtime.kernel("gate", "x", "out")
def _sigmoid_mul(
    gate: tl.tensor,  # [rows, WIDTH], as are `x` and `out`
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    divisor = 1 + tl.exp(-tl.load(gate + at, inside).to(tl.float32))
    tl.store(out + at, tl.div_rn(tl.load(x + at, inside).to(tl.float32), divisor), inside)


def sigmoid_mul(gate: Tensor, x: Tensor) -> Tensor:
    rows, width = x.shape
    out, grid = x.new_empty(rows, width), (rows, triton.cdiv(width, TILE.value))
    runtime.launch(_sigmoid_mul, grid, runtime.align(gate), runtime.align(x), out, WIDTH=width)
    return out


@runtime.kernel()
def _soft_cap(logits: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    half_tanh = tl.div_rn(1.0, 1 + tl.exp(tl.load(logits + at, inside) * (-2 / CAP))) - 0.5
    tl.store(logits + at, half_tanh * (2 * CAP), inside)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    runtime.launch(_soft_cap, (rows, cdiv(width, TILE.value)), logits, WIDTH=width, CAP=cap)
    return logits
