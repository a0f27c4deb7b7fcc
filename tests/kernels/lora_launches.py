"""Calls the adapters' CUDA kernels with a real model's shapes, on tensors that hold no data."""

import torch

from tests.kernels.expert_launches import MIXTURES, ExpertsRank
from tokenshard.collectives.columns import split
from tokenshard.kernels import cuda
from tokenshard.kernels.lora import LowRankShape, Product

SLOTS, RANK, VOCAB, QKV = 4, 32, 151_936, (4096, 512, 512)


class LoRARank(ExpertsRank):
    """One rank's terms of the embedding, of q, k and v, and of the experts."""

    def __init__(self, mixture, dtype, device, size=1, index=0):
        super().__init__(mixture, dtype, device, size, index)
        totals = mixture.width, mixture.hidden, *QKV
        width, hidden, *qkv = (split(total, size)[index] for total in totals)
        shapes = [
            LowRankShape(Product.EMBEDDING, VOCAB, (hidden,)),
            LowRankShape(Product.LINEAR, mixture.hidden, tuple(qkv)),
            LowRankShape(Product.EXPERTS_UP, mixture.hidden, (width, width), mixture.experts),
            LowRankShape(Product.EXPERTS_DOWN, mixture.width, (hidden,), mixture.experts),
        ]
        self.terms = {s: cuda.prepare_low_rank(s, SLOTS, RANK, dtype, device) for s in shapes}

    def run(self, step):
        mixture, rows = self.mixture, step.sequences * step.rows_each
        logits = self.new(rows, mixture.experts, dtype=torch.float32)
        routes = cuda.route(logits, mixture.k, mixture.renormalise, None)
        tables = self.new(rows, dtype=torch.int64), self.new(step.sequences, dtype=torch.int32)
        by_row = cuda.group_by_adapter(*tables, SLOTS)
        by_choice = cuda.group_by_adapter(*tables, SLOTS, mixture.experts, routes)
        x = self.new(rows, mixture.hidden)
        inputs = self.new(rows, dtype=torch.int32), x, x, self.new(rows, mixture.k * mixture.width)
        for (shape, term), own in zip(self.terms.items(), inputs, strict=True):
            is_up = shape.product is Product.EXPERTS_UP
            y = self.gate_up.unfused(x, routes) if is_up else self.new(rows, sum(shape.widths))
            term(y, own, by_row if shape.matrices == 1 else by_choice)


ADAPTED = {"Qwen3-30B-A3B-LoRA": MIXTURES["Qwen3-30B-A3B"]}
WORKLOADS, SWEPT = (LoRARank, ADAPTED), {"Qwen3-30B-A3B-LoRA": 2}
