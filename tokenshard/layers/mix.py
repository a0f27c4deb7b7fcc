"""Weighted sums of two activations, whose weights may tell a diffusion canvas from causal rows."""

import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch, Canvases
from tokenshard.layers.context import Context
from tokenshard.weights.parameters import TensorSlice, Vector


class Mix:
    """`a * x + b * y`, with `factors` a and b for causal rows, and then those for a canvas."""

    def __init__(self, context: Context, factors: Tensor) -> None:
        slots = len(next(iter(context.pools.values())).block_tables)
        all_causal = Canvases(torch.full((slots,), -1, device=context.device), 0)
        self._kernels, self._factors = context.kernels, factors
        self._canvases = context.canvases or all_causal

    def __call__(self, x: Tensor, y: Tensor, batch: Batch) -> Tensor:
        return self._kernels.mix_rows(x, y, self._factors, batch, self._canvases)


class ScaledSum(Mix):
    """`(x + y) * scalar`, where causal rows and canvas rows may each have a weight of their own."""

    def __init__(self, context: Context, causal: str, canvas: str) -> None:
        parts = [TensorSlice.of(name, (1,)) for name in (causal, causal, canvas, canvas)]
        super().__init__(context, context.add(Vector(parts, context.device)).tensor)
