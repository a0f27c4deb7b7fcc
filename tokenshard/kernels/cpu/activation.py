"""The activations, and the soft cap on logits."""

import math

import numpy as np
from torch import Tensor

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store

# With t = 1 / (1 + z / 2), this polynomial in t is log(erfc(z) / t) + z * z, to within 1.2e-7. It
# is the Chebyshev fit of Press et al., Numerical Recipes, section 6.2.
_ERFC = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    width = x.shape[1] // activation.inputs if up is None else x.shape[1]
    out = activations(len(x), width)
    arrays = out.numpy(), x.numpy(), (x if up is None else up).numpy()
    launch(_activate, len(x), *arrays, int(activation.gated), *terms_of(activation))
    return out


def terms_of(activation: Activation) -> tuple[int, float, float, float]:
    """The operands that `gated` takes."""
    numbers = float(activation.slope), float(activation.limit), float(activation.shift)
    return int(activation.curve), *numbers


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    launch(_soft_cap, len(logits), logits.numpy(), float(cap))
    return logits


@inlined
def sigmoid(x: simd.Vector) -> simd.Vector:
    decay = simd.exp(0.0 - simd.maximum(x, 0.0 - x))
    return simd.where(simd.above(x, 0.0), 1.0, decay) / (decay + 1.0)


@inlined
def capped(x: simd.Vector, cap: float) -> simd.Vector:
    """`cap * tanh(x / cap)`."""
    return (sigmoid(x * (2 / cap)) - 0.5) * (2 * cap)


@inlined
def curved(x: simd.Vector, curve: int, slope: float) -> simd.Vector:
    if curve == Curve.SILU:
        return x * sigmoid(x * slope)
    if curve == Curve.GELU_TANH:
        return x * sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    if curve == Curve.GELU_ERF:
        return x * _normal_cdf(x)
    if curve == Curve.SQUARED_RELU:
        return simd.maximum(0.0, x) * simd.maximum(0.0, x)
    return sigmoid(x) if curve == Curve.SIGMOID else x


@inlined
def gated(
    gate: simd.Vector, up: simd.Vector, curve: int, slope: float, limit: float, shift: float
) -> simd.Vector:
    gate = simd.where(simd.above(gate, limit), limit, gate)
    up = simd.maximum(-limit, simd.where(simd.above(up, limit), limit, up))
    return curved(gate, curve, slope) * (up + shift if shift else up)


@inlined
def _normal_cdf(x: simd.Vector) -> simd.Vector:
    t = 1.0 / simd.fma(simd.maximum(x, 0.0 - x), math.sqrt(1 / 8), 1.0)
    series = simd.splat(0.0)
    for coefficient in _ERFC:
        series = simd.fma(series, t, coefficient)
    tail = t * 0.5 * simd.exp(simd.fma(x * -0.5, x, series))
    return simd.where(simd.above(x, 0.0), 1.0 - tail, tail)


@helper
def _activate(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    ups: np.ndarray,  # Each row's last columns are read.
    is_gated: int,
    curve: int,
    slope: float,
    limit: float,
    shift: float,
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            value = load(x[row], i, lanes, 0.0)
            if is_gated:
                up = load(ups[row], ups.shape[1] - width + i, lanes, 0.0)
                store(out[row], i, lanes, gated(value, up, curve, slope, limit, shift))
            else:
                store(out[row], i, lanes, curved(value, curve, slope))


@helper
def _soft_cap(part: int, parts: int, rows: int, logits: np.ndarray, cap: float) -> None:
    width = logits.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            store(logits[row], i, lanes, capped(load(logits[row], i, lanes, 0.0), cap))
