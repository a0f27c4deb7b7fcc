"""Calls the experts' CUDA kernels with real models' shapes, on tensors that hold no data."""

from dataclasses import dataclass

import torch

from tokenshard.collectives.columns import split
from tokenshard.kernels import cuda
from tokenshard.kernels.activation import Activation


@dataclass(frozen=True)
class Mixture:
    hidden: int
    width: int
    experts: int
    k: int
    renormalise: bool = True


MIXTURES = {
    "Granite-1B-A400M": Mixture(1024, 512, 32, 8),
    "Qwen3-30B-A3B": Mixture(2048, 768, 128, 8),
    "Qwen3.5-35B-A3B": Mixture(2048, 512, 256, 8),
}


class ExpertsRank:
    """One rank's share of a layer of experts, in exact numerics."""

    def __init__(self, mixture, dtype, device, size=1, index=0, codes=None):
        self.mixture, self.dtype, self.device = mixture, dtype, device
        width, hidden = (split(total, size)[index] for total in (mixture.width, mixture.hidden))
        count = mixture.experts
        self.gate_up = cuda.prepare_experts_gate_up(
            self.weight(count * 2 * width, mixture.hidden), count, Activation.SILU, codes=codes
        )
        self.down = cuda.prepare_experts_down(
            self.weight(count * hidden, mixture.width), count, codes=codes
        )

    def new(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def weight(self, rows, columns):
        return self.new(rows, columns)

    def inputs(self, rows, width, routes=None):
        return self.new(rows, (self.mixture.k if routes else 1) * width)

    def run(self, step):
        mixture, rows = self.mixture, step.sequences * step.rows_each
        logits = self.new(rows, mixture.experts, dtype=torch.float32)
        log = self.new(rows, mixture.k, dtype=torch.int32)
        routes = cuda.route(logits, mixture.k, mixture.renormalise, log)
        self.gate_up(self.inputs(rows, mixture.hidden), routes)
        out = self.down(self.inputs(rows, mixture.width, routes), routes)
        cuda.add_gated(out, out, self.new(rows, 1, dtype=torch.float32))


WORKLOADS = ExpertsRank, MIXTURES
SWEPT = {"Qwen3-30B-A3B": 2}
