"""Calls the CUDA kernels that DiffusionGemma needs, with its shapes, on tensors without data."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Batch, Canvases, HeadNorm, Heads, KVCache
from tokenshard.kernels.sampling import Draw

# The KV heads and head size of its sliding layers, and of its full ones.
DIFFUSION_MODELS = {"DiffusionGemma-26B": [(8, 256), (2, 512)]}
HIDDEN, QUERIES, VOCAB, MLP_WIDTH, EXPERTS, EXPERT_WIDTH = 2816, 16, 262_144, 2112, 128, 704


class DiffusionRank:
    """One rank's share, for a TP size that divides its heads."""

    def __init__(self, shapes, dtype, device, size=1, index=0):
        self.heads = [
            Heads(QUERIES // size, max(1, kv // size), dim, QUERIES // kv, 0) for kv, dim in shapes
        ]
        self.dtype, self.device, self.size = dtype, device, size
        stack = self.new(EXPERTS * 2 * EXPERT_WIDTH // size, HIDDEN, dtype=dtype)
        self.gate_up = cuda.prepare_experts_gate_up(stack, EXPERTS, Activation.GELU)

    def new(self, *shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def run(self, step):
        new, dtype, rows = self.new, self.dtype, step.sequences * step.rows_each
        slots, starts = new(rows, dtype=torch.int64), new(step.sequences + 1, dtype=torch.int64)
        batch = Batch(slots, slots, starts, step.rows_each, step.length)
        canvases, x = Canvases(starts, step.rows_each), new(rows, HIDDEN, dtype=dtype)
        for heads in self.heads:
            keys, values = (
                new(9, *shape, dtype=dtype) for shape in cuda.block_shapes(heads, 16, dtype)
            )
            cache = KVCache(keys, values, new(256, 64, dtype=torch.int32), 16)
            norm = HeadNorm(new(heads.dim), new(heads.dim), 1e-6, new(heads.dim))
            qkv = new(rows, (heads.queries + 2 * heads.kv) * heads.dim, dtype=dtype)
            queries = cuda.rope_and_cache(qkv, new(64, heads.dim), norm, heads, batch, cache)
            cuda.attention(queries, heads, heads.dim**-0.5, batch, cache, 1024, canvases)
        cuda.mix_rows(x, cuda.rms_norm(x, new(HIDDEN), 1e-6), new(4), batch, canvases)
        cuda.activate(new(rows, 2 * MLP_WIDTH // self.size, dtype=dtype), Activation.GELU)
        routes = cuda.route(new(rows, EXPERTS), 8, True, None)
        cuda.scale_routes(routes, new(EXPERTS))
        self.gate_up(x, routes)
        cuda.soft_cap(new(rows, VOCAB // self.size), 30.0)
        draw = Draw(*[new(rows)] * 5)
        cuda.softmax(new(rows, VOCAB), new(rows, dtype=torch.float64), draw, dtype)


WORKLOADS = DiffusionRank, DIFFUSION_MODELS
SWEPT = {"DiffusionGemma-26B": 1}
