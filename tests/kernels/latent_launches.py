"""Calls latent attention's CUDA kernels with published shapes, on tensors that hold no data."""

from dataclasses import dataclass

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.interface import Batch, SigmoidRouter
from tokenshard.kernels.latent import LatentCache, PairRope, PrefixNorm

KV_RANK, ROTARY, EXPERTS, INDEX_HEADS, INDEX_DIM = 512, 64, 256, 32, 128


@dataclass(frozen=True)
class Latent:
    heads: int
    query_rank: int
    plain_dim: int
    value_dim: int
    top_k: int | None
    groups: tuple[int, int]


LATENTS = {
    "GLM-5": Latent(64, 2048, 192, 256, 2048, (1, 1)),
    "DeepSeek-V3": Latent(128, 1536, 128, 128, None, (8, 4)),
}


class LatentRank:
    """One rank's attention and router. Half the ranks, or a lone one, split each cache."""

    def __init__(self, model, dtype, device, size=1, index=0):
        self.model, self.dtype, self.device = model, dtype, device
        self.heads, self.ranks = model.heads // size, max(1, size // 2)
        self.rank = index % self.ranks

    def new(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def floats(self, *shape):
        return self.new(*shape, dtype=torch.float32)

    def cached(self, dim, norm, rope, batch):
        tables = self.new(257, 8192, dtype=torch.int32)
        cache = LatentCache(self.new(9, 16 // self.ranks, dim), tables, self.rank, self.ranks)
        keys = cuda.norm_and_rotate(self.new(len(batch.slots), dim), dim, norm, rope, batch)
        cuda.cache_keys(keys, batch, cache)
        return cache

    def select(self, rope, batch):
        rows, k, vector = len(batch.slots), self.model.top_k, self.floats(INDEX_DIM)
        cache = self.cached(INDEX_DIM, PrefixNorm(vector, vector, 1e-6), rope, batch)
        queries = self.new(rows, INDEX_HEADS * INDEX_DIM)
        queries = cuda.norm_and_rotate(queries, INDEX_DIM, None, rope, batch)
        own = cuda.index_candidates(queries, self.floats(rows, INDEX_HEADS), k, batch, cache)
        return cuda.keep_best(own.repeat(1, self.ranks), k, self.rank)

    def run(self, step):
        model, heads, rows = self.model, self.heads, step.sequences * step.rows_each
        ids, rotary = self.new(rows, dtype=torch.int64), self.floats(step.length, ROTARY)
        batch = Batch(ids, ids, ids, step.rows_each, step.length)
        rank, dim = model.query_rank, model.plain_dim + ROTARY
        norm = PrefixNorm(self.floats(rank), None, 1e-6)
        cuda.norm_and_rotate(self.new(rows, rank), rank, norm, None, batch)
        selected = self.select(PairRope(rotary, 0), batch) if model.top_k else None

        norm, rope = PrefixNorm(self.floats(KV_RANK), None, 1e-6), PairRope(rotary, KV_RANK)
        cache = self.cached(KV_RANK + ROTARY, norm, rope, batch)
        rope = PairRope(rotary, model.plain_dim)
        queries = cuda.norm_and_rotate(self.new(rows, heads * dim), dim, None, rope, batch)
        queries = cuda.multiply_heads(queries, self.new(heads, model.plain_dim, KV_RANK))
        gathered = queries.repeat(1, self.ranks)
        partials = cuda.attend_latents(gathered, KV_RANK, 1 / 16, selected, batch, cache)
        if self.ranks > 1:
            partials = cuda.merge_partials(partials, heads * self.ranks, KV_RANK)
        latents = cuda.finish_partials(partials, heads, KV_RANK, self.dtype)
        cuda.multiply_heads(latents, self.new(heads, KV_RANK, model.value_dim))
        router = SigmoidRouter(self.floats(EXPERTS), *model.groups, 2.5)
        cuda.route(self.floats(rows, EXPERTS), 8, True, None, router)


WORKLOADS = LatentRank, LATENTS
SWEPT = {"GLM-5": 8}
