"""Calls the CUDA kernels that write and read a cache of codes, on tensors that hold no data."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.cache_formats import CODES
from tokenshard.kernels.interface import Batch, Heads, KVCache
from tokenshard.kernels.latent import LatentCache

LLAMA, QWEN3_5 = Heads(32, 8, 128, 4, 0), Heads(16, 2, 256, 8, 0)
CACHES = {
    "fp8-cache-static": (LLAMA, False),
    "fp8-cache-per-token": (LLAMA, True),
    "fp8-cache-wide-heads": (QWEN3_5, True),
}
LATENT, ROTARY = 512, 64


class CacheRank:
    """Grouped-query attention, and then DeepSeek's."""

    def __init__(self, shape, dtype, device, size=1, index=0):
        (self.heads, self.per_token), self.dtype, self.device = shape, dtype, device

    def new(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def scales(self, heads):
        return self.new(*(9, 2, heads, 16) if self.per_token else (2, heads), dtype=torch.float32)

    def run(self, step):
        heads, rows, dim = self.heads, step.sequences * step.rows_each, LATENT + ROTARY
        ids, starts = (self.new(n, dtype=torch.int64) for n in (rows, step.sequences + 1))
        batch = Batch(ids, ids, starts, step.rows_each, step.length)
        tables = self.new(257, 8192, dtype=torch.int32)

        blocks = (self.new(9, *shape, dtype=CODES) for shape in cuda.block_shapes(heads, 16, CODES))
        cache = KVCache(*blocks, tables, 16, self.scales(heads.kv))
        qkv = self.new(rows, (heads.queries + 2 * heads.kv) * heads.dim)
        rotary = self.new(step.length, heads.dim, dtype=torch.float32)
        queries = cuda.rope_and_cache(qkv, rotary, None, heads, batch, cache)
        cuda.attention(queries, heads, heads.dim**-0.5, batch, cache, None)

        cache = LatentCache(self.new(9, 16, dim, dtype=CODES), tables, 0, 1, self.scales(1), LATENT)
        cuda.cache_keys(self.new(rows, dim), batch, cache)
        cuda.attend_latents(self.new(rows, 16 * dim), LATENT, 1 / 16, None, batch, cache)


WORKLOADS = CacheRank, CACHES
SWEPT = {"fp8-cache-per-token": 1, "fp8-cache-wide-heads": 1}
