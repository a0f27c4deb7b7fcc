"""The short causal convolution of recurrent layers."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.activation import Curve
from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.activation import curved
from tokenshard.kernels.cpu.jit import helper, share
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.recurrent import ConvState


def causal_conv(
    x: Tensor,
    weight: Tensor,
    batch: Batch,
    state: ConvState,
    bias: Tensor | None = None,
    curve: Curve = Curve.SILU,
) -> Tensor:
    out = activations(*x.shape)
    rows = x.numpy(), batch.slots.numpy(), batch.positions.numpy()
    ring = state.entries.numpy(), state.inputs.numpy()
    launch(_convolve, len(x), out.numpy(), weight.numpy(), optional(bias), int(curve), *rows, *ring)
    # Inputs are saved by a second operation, so that none replaces an input that some row has yet
    # to read.
    launch(_keep_inputs, len(x), *rows, *ring)
    return out


@helper
def _convolve(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    curve: int,
    x: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    entries: np.ndarray,
    inputs: np.ndarray,
) -> None:
    taps, channels = weight.shape
    for row in share(rows, part, parts):
        position, ring, sums = positions[row], inputs[entries[slots[row], 0]], out[row]
        for i in range(0, channels, LANES):
            store(sums, i, first(channels - i), load(bias, i, first(len(bias) - i), 0.0))
        for back in range(min(taps - 1, position), -1, -1):
            in_batch = back <= row and slots[row - back] == slots[row]
            earlier = x[row - back] if in_batch else ring[(position - back) % len(ring)]
            tap = weight[taps - 1 - back]
            for i in range(0, channels, LANES):
                lanes = first(channels - i)
                terms = load(earlier, i, lanes, 0.0), load(tap, i, lanes, 0.0)
                store(sums, i, lanes, simd.fma(terms[0], terms[1], load(sums, i, lanes, 0.0)))
        for i in range(0, channels, LANES):
            total = load(sums, i, first(channels - i), 0.0)
            store(sums, i, first(channels - i), curved(total, curve, 1.0))


@helper
def _keep_inputs(
    part: int,
    parts: int,
    rows: int,
    x: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    entries: np.ndarray,
    inputs: np.ndarray,
) -> None:
    _, size, channels = inputs.shape
    for row in share(rows, part, parts):
        if row + size >= rows or slots[row + size] != slots[row]:
            kept = inputs[entries[slots[row], 0], positions[row] % size]
            for i in range(0, channels, LANES):
                store(kept, i, first(channels - i), load(x[row], i, first(channels - i), 0.0))
