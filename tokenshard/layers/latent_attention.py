"""Multi-head latent attention (MLA), its sparse indexer, and context parallelism for both.

Attention is absorbed, in prefill as in decode: the key half of `kv_b_proj` multiplies the queries,
the heads attend to the cached latents themselves, and the value half multiplies the result. The
expanded form would give other bits.

Heads are split over the ranks, but every head reads the same latents. Without context parallelism
each rank therefore caches them all. With it, the ranks of a subgroup take the positions in turn.
Each attends to its own positions for all the subgroup's heads, and sends the partial softmaxes to
the heads' ranks. `kernels.latent` says why that keeps the bits.
"""

from typing import Annotated, NamedTuple

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.collectives.columns import gather_columns, scatter_columns
from tokenshard.collectives.group import Subgroup
from tokenshard.kernels.interface import Batch, Kernels, Layer
from tokenshard.kernels.latent import LatentCache, PairRope, PrefixNorm
from tokenshard.layers.adapters import Term, absorbed_sites
from tokenshard.layers.attention import head_columns
from tokenshard.layers.cache_format import CacheFormat
from tokenshard.layers.context import Context
from tokenshard.layers.linear import (
    Columns,
    Projection,
    RowParallelLinear,
    projection,
    replicated_logits,
)
from tokenshard.layers.rotary import Rope
from tokenshard.layers.rounding import Rounder
from tokenshard.protocol.kv_cache import CacheScheme
from tokenshard.weights.parameters import HeadMatrices, TensorSlice

LATENT_STATE, INDEX_STATE = "latent_attention", "indexer"
# transformers gives this epsilon to the norms inside attention, whatever the config says.
_EPS = 1e-6


class LatentShape(msgspec.Struct, frozen=True, kw_only=True):
    heads: Positive
    query_rank: Positive | None  # None if queries come straight from the hidden state
    kv_rank: Positive
    plain_dim: Positive  # the part of a query or key head that does not rotate
    rotary_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    value_dim: Positive
    scale: float
    bias: bool


class IndexerShape(msgspec.Struct, frozen=True, kw_only=True):
    heads: Positive
    dim: Positive
    top_k: Positive


class Attended(NamedTuple):
    output: Tensor
    selected: Tensor | None  # the positions that each row saw, if an indexer chose them


class _CachedKeys:
    """One normed and rotated key for each position, in this rank's share of a pool."""

    def __init__(
        self,
        context: Context,
        state: str,
        dim: int,
        norm: PrefixNorm,
        rope: PairRope,
        stored: CacheFormat,
    ) -> None:
        self._kernels, self._dim, self._norm, self._rope = context.kernels, dim, norm, rope
        self._pool, self.peers = context.pools[state], Subgroup(context.group, context.dcp_size)
        self._format, positions = stored, self._pool.block_size // self.peers.size
        self._index = self._pool.add_layer(*stored.fields([(positions, dim)], positions))

    @property
    def cache(self) -> LatentCache:
        fields, peers = self._pool.layer(self._index), self.peers
        scales, tables = self._format.scales(fields), self._pool.block_tables
        return LatentCache(fields[0], tables, peers.rank, peers.size, scales, self._rope.start)

    def store(self, keys: Tensor, batch: Batch, round_keys: Layer | None = None) -> None:
        keys = self._kernels.norm_and_rotate(keys, self._dim, self._norm, self._rope, batch)
        self._kernels.cache_keys(round_keys(keys) if round_keys else keys, batch, self.cache)


class Indexer:
    """Chooses the `top_k` positions that each row attends to. A tie goes to the earlier one.

    Every rank has all its heads, so each score is computed whole on the rank that holds its key.
    The model also divides the scores by two constants, which cannot change their order.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        query_rank: int,
        shape: IndexerShape,
        rotary: Tensor,
    ) -> None:
        self._kernels, self._dim, self._rope = context.kernels, shape.dim, PairRope(rotary, 0)
        self._k = min(shape.top_k, context.max_length)
        self._queries = _replicated(context, f"{name}.wq_b", query_rank, shape.heads * shape.dim)
        self._key = _replicated(context, f"{name}.wk", hidden, shape.dim)
        self._weights = replicated_logits(context, f"{name}.weights_proj", hidden, shape.heads)
        weight, bias = (context.vector(f"{name}.k_norm.{n}", shape.dim) for n in ("weight", "bias"))
        norm = PrefixNorm(weight, bias, _EPS)
        # Neither a checkpoint's scheme for the cache nor vLLM's setting covers the indexer's keys.
        stored = CacheFormat(context, CacheScheme(), name, 1, slice(0, 1))
        self._keys = _CachedKeys(context, INDEX_STATE, shape.dim, norm, self._rope, stored)

    def cache(self, x: Tensor, batch: Batch) -> None:
        self._keys.store(self._key(x), batch)

    def select(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        kernels, k, peers, cache = self._kernels, self._k, self._keys.peers, self._keys.cache
        queries = self._queries(query_latent)
        queries = kernels.norm_and_rotate(queries, self._dim, None, self._rope, batch)
        candidates = kernels.index_candidates(queries, self._weights(x), k, batch, cache)
        if peers.size == 1:
            return candidates
        # The best k of all positions are among the best k of each rank.
        words = _gather(kernels, peers, candidates.view(torch.float32), [2 * k] * peers.size)
        return kernels.keep_best(words.view(torch.int64), k, peers.rank)


class LatentAttention:
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        shape: LatentShape,
        rope: Rope,
        indexer: IndexerShape | None,
    ) -> None:
        self._kernels, self._shape, rotary = context.kernels, shape, context.rotary_table(rope)
        self._rope = PairRope(rotary, shape.plain_dim)
        own, rank = context.own_columns(shape.heads), shape.query_rank

        def own_heads(part: str, dim: int) -> Columns:
            return Columns(f"{name}.{part}", shape.heads * dim, head_columns(own, dim))

        def norm(part: str, size: int) -> PrefixNorm:
            return PrefixNorm(context.vector(f"{name}.{part}.weight", size), None, _EPS)

        self._query_down = self._indexer = None
        if rank:
            self._query_down = _replicated(context, f"{name}.q_a_proj", hidden, rank, shape.bias)
            self._query_norm = norm("q_a_layernorm", rank)
            if indexer:
                self._indexer = Indexer(context, f"{name}.indexer", hidden, rank, indexer, rotary)
        queries = own_heads("q_b_proj" if rank else "q_proj", shape.plain_dim + shape.rotary_dim)
        self._queries = projection(context, rank or hidden, [queries])

        dim = shape.kv_rank + shape.rotary_dim
        self._latent = _replicated(context, f"{name}.kv_a_proj_with_mqa", hidden, dim, shape.bias)
        key_norm, key_rope = norm("kv_a_layernorm", shape.kv_rank), PairRope(rotary, shape.kv_rank)
        stored = CacheFormat(context, context.kv_cache, name, 1, slice(0, 1))
        self._keys = _CachedKeys(context, LATENT_STATE, dim, key_norm, key_rope, stored)
        up = own_heads("kv_b_proj", shape.plain_dim + shape.value_dim)
        part = TensorSlice.of(f"{up.name}.weight", (up.total, shape.kv_rank), up.own)
        self._up = context.add(
            HeadMatrices(
                part,
                shape.plain_dim,
                shape.value_dim,
                lambda rounding: Rounder(context, [rounding], shape.kv_rank),
            )
        )
        sites = absorbed_sites(part, shape.plain_dim, shape.value_dim, shape.rotary_dim)
        self._key_term, self._value_term = (Term(context.adapters, site) for site in sites)

        peers = self._keys.peers
        self._peer_heads = context.widths(shape.heads)[peers.first : peers.first + peers.size]
        values = shape.heads * shape.value_dim
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", values, hidden, shape.bias, unit=shape.value_dim
        )

    def cache(self, x: Tensor, batch: Batch) -> None:
        """Store the rows' latents, and their keys for the indexer."""
        # A latent is the input of `kv_b_proj`, so it is cached as that layer would round it.
        self._keys.store(self._latent(x), batch, self._up.round_inputs)
        if self._indexer:
            self._indexer.cache(x, batch)

    def attend(self, x: Tensor, selected: Tensor | None, batch: Batch) -> Attended:
        """A layer without an indexer sees what an earlier one `selected`, or else everything."""
        kernels, shape, query_latent = self._kernels, self._shape, x
        if self._query_down:
            low = self._query_down(x)
            query_latent = kernels.norm_and_rotate(low, low.shape[1], self._query_norm, None, batch)
        if self._indexer:
            selected = self._indexer.select(x, query_latent, batch)
        dim = shape.plain_dim + shape.rotary_dim
        queries = kernels.norm_and_rotate(self._queries(query_latent), dim, None, self._rope, batch)
        absorbed = self._key_term.add_to(kernels.multiply_heads(queries, self._up.keys), queries)
        latents = self._attend_latents(absorbed, selected, batch)
        values = self._value_term.add_to(kernels.multiply_heads(latents, self._up.values), latents)
        return Attended(self._out(values), selected)

    def _attend_latents(self, queries: Tensor, selected: Tensor | None, batch: Batch) -> Tensor:
        kernels, peers, heads = self._kernels, self._keys.peers, self._peer_heads
        rank, scale, cache = self._shape.kv_rank, self._shape.scale, self._keys.cache
        if peers.size > 1:
            queries = _gather(kernels, peers, queries, [n * cache.keys.shape[2] for n in heads])
        partials = kernels.attend_latents(queries, rank, scale, selected, batch, cache)
        if peers.size > 1:
            merged = kernels.merge_partials(partials, sum(heads), rank)
            widths = [n * merged.shape[1] // sum(heads) for n in heads]
            partials = kernels.run_torch(
                lambda x: scatter_columns(peers, x, widths), merged, peers.size * widths[peers.rank]
            )
        return kernels.finish_partials(partials, heads[peers.rank], rank, queries.dtype)


def _replicated(
    context: Context, name: str, inputs: int, outputs: int, bias: bool = False
) -> Projection:
    """A projection that is small enough for each rank to compute whole, which saves a gather."""
    return projection(context, inputs, [Columns(name, outputs)], bias=bias)


def _gather(kernels: Kernels, peers: Subgroup, x: Tensor, widths: list[int]) -> Tensor:
    return kernels.run_torch(lambda x: gather_columns(peers, x, widths), x, sum(widths))
