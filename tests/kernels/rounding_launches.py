"""Calls the rounding of inputs with GLM-5's widths, on tensors that hold no data."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.interface import Routes
from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Rounding

ROUNDINGS = {
    "GLM-5-inputs": (
        Rounding(Encoding.INT8, symmetric=False),
        Rounding(Encoding.E4M3, group=128, power_of_two=True),
        Rounding(Encoding.E4M3, is_static=True),
        Rounding(Encoding.E2M1, group=16),
    )
}
HIDDEN, EXPERTS, K = 6144, 256, 8


class RoundingRank:
    def __init__(self, roundings, dtype, device, size=1, index=0):
        self._roundings, self._dtype, self._device = roundings, dtype, device

    def run(self, step):
        def new(dtype, *shape):
            return torch.empty(shape, dtype=dtype, device=self._device)

        rows, scales = step.sequences * step.rows_each, new(torch.float32, EXPERTS, 2)
        experts, x = new(torch.int32, rows, K), new(self._dtype, rows, HIDDEN)
        routes = Routes(experts, new(torch.float32, rows, K), experts, experts)
        for rounding in self._roundings:
            cuda.round_inputs(x, rounding, scales, HIDDEN)
        cuda.round_inputs(x, self._roundings[-1], scales, HIDDEN, routes)


WORKLOADS = RoundingRank, ROUNDINGS
SWEPT = {"GLM-5-inputs": 1}
