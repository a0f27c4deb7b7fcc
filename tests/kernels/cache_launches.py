"""Calls the CUDA kernels that write and read a cache of codes, on tensors that hold no data."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.cache_formats import CODES
from tokenshard.kernels.interface import Batch, Heads, KVCache
from tokenshard.kernels.latent import LatentCache

CACHES = {"fp8-cache-static": False, "fp8-cache-per-token": True}
HEADS, LATENT, ROTARY = Heads(32, 8, 128, 4, 0), 512, 64


class CacheRank:
    """Llama-3-8B's attention, and then DeepSeek's."""

    def __init__(self, per_token, dtype, device, size=1, index=0):
        self.per_token, self.dtype, self.device = per_token, dtype, device

    def new(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def scales(self, heads):
        return self.new(*(9, 2, heads, 16) if self.per_token else (2, heads), dtype=torch.float32)

    def run(self, step):
        rows, dim = step.sequences * step.rows_each, LATENT + ROTARY
        ids, starts = (self.new(n, dtype=torch.int64) for n in (rows, step.sequences + 1))
        batch = Batch(ids, ids, starts, step.rows_each, step.length)
        tables = self.new(257, 8192, dtype=torch.int32)

        blocks = (self.new(9, *shape, dtype=CODES) for shape in cuda.block_shapes(HEADS, 16, CODES))
        cache = KVCache(*blocks, tables, 16, self.scales(HEADS.kv))
        qkv = self.new(rows, (HEADS.queries + 2 * HEADS.kv) * HEADS.dim)
        rotary = self.new(step.length, HEADS.dim, dtype=torch.float32)
        queries = cuda.rope_and_cache(qkv, rotary, None, HEADS, batch, cache)
        cuda.attention(queries, HEADS, HEADS.dim**-0.5, batch, cache, None)

        cache = LatentCache(self.new(9, 16, dim, dtype=CODES), tables, 0, 1, self.scales(1), LATENT)
        cuda.cache_keys(self.new(rows, dim), batch, cache)
        cuda.attend_latents(self.new(rows, 16 * dim), LATENT, 1 / 16, None, batch, cache)


WORKLOADS = CacheRank, CACHES
SWEPT = {"fp8-cache-per-token": 1}
