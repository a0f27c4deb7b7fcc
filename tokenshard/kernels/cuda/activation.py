"""The activations, and the soft cap on logits."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cuda import runtime
from tokenshard.utils import cdiv

TILE = tl.constexpr(1024)
GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))
SQRT_HALF = tl.constexpr(math.sqrt(0.5))


def constants_of(activation: Activation) -> dict[str, str | float | None]:
    """The constants that `gated` takes."""
    limit = activation.limit if activation.limit < math.inf else None
    return {
        "CURVE": activation.curve.name,
        "SLOPE": activation.slope,
        "LIMIT": limit,
        "UP_SHIFT": activation.shift,
    }


@triton.jit
def capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`."""
    return (tl.div_rn(1.0, 1 + tl.exp(x * (-2 / CAP))) - 0.5) * (2 * CAP)


@triton.jit
def curved(x: tl.tensor, CURVE: tl.constexpr, SLOPE: tl.constexpr = 1.0) -> tl.tensor:
    """`CURVE` is the name of a `Curve`, and `x` is float32."""
    if CURVE == "SILU":
        x = tl.div_rn(x, 1 + tl.exp(x * -SLOPE))
    elif CURVE == "GELU_TANH":
        x = tl.div_rn(x, 1 + tl.exp(-(x * (x * x * 0.044715 + 1) * GELU_SLOPE)))
    elif CURVE == "GELU_ERF":
        x = x * 0.5 * (1 + tl.erf(x * SQRT_HALF))
    elif CURVE == "SQUARED_RELU":
        x = tl.where(x < 0, 0.0, x * x)
    elif CURVE == "SIGMOID":
        x = tl.div_rn(1.0, 1 + tl.exp(-x))
    return x


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    CURVE: tl.constexpr,  # Triton 3.6 cannot take a string as a default.
    SLOPE: tl.constexpr = 1.0,
    LIMIT: tl.constexpr = None,
    UP_SHIFT: tl.constexpr = 0.0,
) -> tl.tensor:
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT is not None:  # Unlike `tl.minimum`, these comparisons pass a NaN on.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if UP_SHIFT != 0:
        up += UP_SHIFT
    return curved(gate, CURVE, SLOPE) * up


@runtime.kernel("x", "ups", "out")
def _activate(
    x: tl.tensor,  # [rows, STRIDE], whose first WIDTH columns are read
    ups: tl.tensor,  # [rows, STRIDE], whose last WIDTH columns are read; or None
    out: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CURVE: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_SHIFT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    value = tl.load(x + row * STRIDE + column, inside).to(tl.float32)
    if ups is None:
        value = curved(value, CURVE, SLOPE)
    else:
        up = tl.load(ups + row * STRIDE + (STRIDE - WIDTH) + column, inside)
        value = gated(value, up, CURVE, SLOPE, LIMIT, UP_SHIFT)
    tl.store(out + row * WIDTH + column, value, inside)


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    x, (rows, stride) = runtime.align(x), x.shape
    width = stride // activation.inputs if up is None else stride
    ups, out = x if up is None else runtime.align(up), x.new_empty(rows, width)
    runtime.launch(
        _activate,
        (rows, cdiv(width, TILE.value)),
        x,
        ups if activation.gated else None,
        out,
        WIDTH=width,
        STRIDE=stride,
        **constants_of(activation),
    )
    return out


@runtime.kernel()
def _soft_cap(logits: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    tl.store(logits + at, capped(tl.load(logits + at, inside), CAP), inside)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    runtime.launch(_soft_cap, (rows, cdiv(width, TILE.value)), logits, WIDTH=width, CAP=cap)
    return logits
