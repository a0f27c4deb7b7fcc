"""The gated activations, and the soft cap on logits."""

import math

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store


def silu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    return _gated(gate_up, gelu=True)


def _gated(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, width = gate_up.shape
    out = activations(rows, width // 2)
    launch(_act_mul, rows, out.numpy(), gate_up.numpy(), int(gelu))
    return out


def sigmoid_mul(gate: Tensor, x: Tensor) -> Tensor:
    out = activations(*x.shape)
    launch(_sigmoid_mul, len(x), out.numpy(), gate.numpy(), x.numpy())
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    launch(_soft_cap, len(logits), logits.numpy(), float(cap))
    return logits


@inlined
def sigmoid(x: simd.Vector) -> simd.Vector:
    decay = simd.exp(0.0 - simd.maximum(x, 0.0 - x))
    return simd.where(simd.above(x, 0.0), 1.0, decay) / (decay + 1.0)


@inlined
def activate(x: simd.Vector, gelu: int) -> simd.Vector:
    """SiLU, or GELU's tanh approximation, which is also `x` times a sigmoid."""
    if gelu:
        return x * sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
    return x * sigmoid(x)


@helper
def _act_mul(
    part: int, parts: int, rows: int, out: np.ndarray, gate_up: np.ndarray, gelu: int
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            gate, up = load(gate_up[row], i, lanes, 0.0), load(gate_up[row], width + i, lanes, 0.0)
            store(out[row], i, lanes, activate(gate, gelu) * up)


@helper
def _sigmoid_mul(
    part: int, parts: int, rows: int, out: np.ndarray, gate: np.ndarray, x: np.ndarray
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            gated = sigmoid(load(gate[row], i, lanes, 0.0)) * load(x[row], i, lanes, 0.0)
            store(out[row], i, lanes, gated)


@helper
def _soft_cap(part: int, parts: int, rows: int, logits: np.ndarray, cap: float) -> None:
    width = logits.shape[1]
    for row in share(rows, part, parts):
        for i in range(0, width, LANES):
            lanes = first(width - i)
            half_tanh = sigmoid(load(logits[row], i, lanes, 0.0) * (2 / cap)) - 0.5
            store(logits[row], i, lanes, half_tanh * (2 * cap))
