"""Attention over latents. `kernels.latent` has the order of sums.

A program serves one stripe of one row, for a tile of heads that share its loads of keys. The
stripes also spread a decode step over the GPU. One binary serves prefill, decode, and every number
of heads and ranks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels import latent
from tokenshard.kernels.cache_formats import are_per_token
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.cache_formats import decode, for_cache, load_scale
from tokenshard.kernels.cuda.indexer import NO_CANDIDATE, SCAN, STRIPES
from tokenshard.kernels.cuda.keys import key_token
from tokenshard.kernels.cuda.latent import cache_row, paging, scales_of_row, tile_for
from tokenshard.kernels.cuda.runtime import dot
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import LatentCache
from tokenshard.utils import cdiv

TILE_HEADS, TILE_KEYS = tl.constexpr(16), tl.constexpr(32)
NO_PEAK, PARTIAL_EXTRA = tl.constexpr(latent.NO_PEAK), tl.constexpr(latent.PARTIAL_EXTRA)


@triton.jit
def _find_stripe(
    selected: tl.tensor, stripe: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a stripe starts and ends among a row's candidates."""
    start, end = stripe * 0, stripe * 0
    for first in range(0, K, SCAN):
        place = first + tl.arange(0, SCAN)
        candidate = tl.load(selected + place, place < K, NO_CANDIDATE)
        stripes = tl.where(candidate > NO_CANDIDATE, key_token(candidate) % STRIPES, STRIPES)
        start += tl.sum((stripes < stripe).to(tl.int32))
        end += tl.sum((stripes <= stripe).to(tl.int32))
    return start, end


@runtime.kernel("queries", "out", "cache")
def _attend_latents(
    queries: tl.tensor,  # [rows, heads, DIM]
    out: tl.tensor,  # float32 [rows, stripes, heads, VALUE + PARTIAL_EXTRA]
    selected: tl.tensor,  # int64 [rows, K], or None
    heads: tl.int32,
    cache: tl.tensor,  # [blocks, BLOCK_SIZE / ranks, DIM]
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    max_blocks: tl.int32,
    rank: tl.int32,
    ranks: tl.int32,
    scales: tl.tensor,  # as in `LatentCache`
    SCALE: tl.constexpr,
    K: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    TILE_REST: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    head_tiles = tl.cdiv(heads, TILE_HEADS)
    row, stripe = (tl.program_id(0) // head_tiles).to(tl.int64), rank + tl.program_id(1) * ranks
    head = tl.program_id(0) % head_tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    table = block_tables + tl.load(slots + row) * max_blocks
    if selected is not None:
        start, end = _find_stripe(selected + row * K, stripe, K)
    else:
        start, end = 0, (tl.load(positions + row).to(tl.int32) + STRIPES - stripe) // STRIPES

    # A key is the value and then a rotary part. Apart, each fills a tile without padding.
    i, j = tl.arange(0, TILE_VALUE)[None, :], VALUE + tl.arange(0, TILE_REST)[None, :]
    queries += (row * heads + head) * DIM
    query = tl.load(queries + i, (head < heads) & (i < VALUE), 0.0)
    query_rest = tl.load(queries + j, (head < heads) & (j < DIM), 0.0)
    peak = tl.full((TILE_HEADS, 1), NO_PEAK, tl.float32)
    weight = tl.zeros((TILE_HEADS, 1), tl.float32)
    total = tl.zeros((TILE_HEADS, TILE_VALUE), tl.float32)
    for tile in range(start, end, TILE_KEYS):
        place = tile + tl.arange(0, TILE_KEYS)
        wanted = place < end
        if selected is not None:
            position = key_token(tl.load(selected + row * K + place, wanted, 0))
        else:
            position = place * STRIPES + stripe
        at = cache_row(table, position, wanted, ranks, BLOCK_SIZE)[:, None]
        key = cache + at * DIM
        value = tl.load(key + i, wanted[:, None] & (i < VALUE), 0.0)
        rest = tl.load(key + j, wanted[:, None] & (j < DIM), 0.0)
        if scales is not None:
            of_latent, of_rest = scales_of_row(
                scales, at, position[:, None], ranks, BLOCK_SIZE, PER_TOKEN
            )
            value = decode(value, load_scale(of_latent, wanted[:, None], PER_TOKEN))
            rest = decode(rest, load_scale(of_rest, wanted[:, None], PER_TOKEN))
        value, rest = value.to(query.dtype), rest.to(query.dtype)
        scores = dot(query, tl.trans(value), tl.zeros((TILE_HEADS, TILE_KEYS), tl.float32))
        scores = dot(query_rest, tl.trans(rest), scores)
        scores = tl.where(wanted[None, :], scores * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)[:, None]
        total = dot(shares.to(value.dtype), value, total * fade)

    out += ((row * tl.num_programs(1) + tl.program_id(1)) * heads + head) * (VALUE + PARTIAL_EXTRA)
    tl.store(out + i, total, (head < heads) & (i < VALUE))
    tl.store(out + VALUE, weight, head < heads)
    tl.store(out + VALUE + 1, peak, head < heads)


def attend_latents(
    queries: Tensor,
    value_dim: int,
    scale: float,
    selected: Tensor | None,
    batch: Batch,
    cache: LatentCache,
) -> Tensor:
    queries = for_cache(queries, cache.keys)
    rows, dim = len(queries), cache.keys.shape[2]
    stripes, heads = STRIPES.value // cache.ranks, queries.shape[1] // dim
    width = stripes * heads * (value_dim + latent.PARTIAL_EXTRA)
    out = queries.new_empty(rows, width, dtype=torch.float32)
    runtime.launch(
        _attend_latents,
        (rows * cdiv(heads, TILE_HEADS.value), stripes),
        runtime.align(queries),
        out,
        selected,
        heads,
        *paging(batch, cache),
        cache.scales,
        SCALE=scale * math.log2(math.e),
        K=0 if selected is None else selected.shape[1],
        DIM=dim,
        VALUE=value_dim,
        BLOCK_SIZE=cache.block_size,
        TILE_VALUE=tile_for(value_dim),
        TILE_REST=tile_for(dim - value_dim),
        PER_TOKEN=are_per_token(cache.scales),
        num_warps=4 if cache.scales is None else 8,  # Widening codes takes more registers.
        num_stages=3 if queries.itemsize == 2 else 1,
    )
    return out


@runtime.kernel("partials", "out")
def _merge_partials(
    partials: tl.tensor,  # float32 [rows, 2 ** LEVELS, heads, VALUE + PARTIAL_EXTRA]
    out: tl.tensor,  # [rows, heads, VALUE], with PARTIAL_EXTRA more columns unless it is FINAL
    LEVELS: tl.constexpr,
    FINAL: tl.constexpr,
    VALUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    part, i = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, TILE)[None, :]
    partials += (((row << LEVELS) + part) * heads + head) * (VALUE + PARTIAL_EXTRA)
    total = tl.load(partials + i, i < VALUE, 0.0)
    weight, peak = tl.load(partials + VALUE), tl.load(partials + VALUE + 1)
    for level in tl.static_range(LEVELS):
        # Each sum has two terms, so it has the same bits however the tile is spread over threads.
        peaks = tl.reshape(peak, (2, 1 << LEVELS - 1 - level, 1))
        peak = tl.max(peaks, 0)
        fade = tl.exp2(peaks - peak[None, :, :])
        weight = tl.sum(tl.reshape(weight, (2, 1 << LEVELS - 1 - level, 1)) * fade, 0)
        total = tl.sum(tl.reshape(total, (2, 1 << LEVELS - 1 - level, TILE)) * fade, 0)
    if FINAL:
        tl.store(out + (row * heads + head) * VALUE + i, total * tl.div_rn(1.0, weight), i < VALUE)
    else:
        out += (row * heads + head) * (VALUE + PARTIAL_EXTRA) + tl.zeros((1, 1), tl.int32)
        tl.store(out + i, total, i < VALUE)
        tl.store(out + VALUE, weight)
        tl.store(out + VALUE + 1, peak)


def merge_partials(partials: Tensor, heads: int, value_dim: int) -> Tensor:
    out = partials.new_empty(len(partials), heads * (value_dim + latent.PARTIAL_EXTRA))
    return _merge(partials, out, heads, value_dim, final=False)


def finish_partials(partials: Tensor, heads: int, value_dim: int, dtype: torch.dtype) -> Tensor:
    out = partials.new_empty(len(partials), heads * value_dim, dtype=dtype)
    return _merge(partials, out, heads, value_dim, final=True)


def _merge(partials: Tensor, out: Tensor, heads: int, value_dim: int, final: bool) -> Tensor:
    count = partials.shape[1] // (heads * (value_dim + latent.PARTIAL_EXTRA))
    runtime.launch(
        _merge_partials,
        (len(out), heads),
        runtime.align(partials),
        out,
        LEVELS=count.bit_length() - 1,
        FINAL=final,
        VALUE=value_dim,
        TILE=triton.next_power_of_2(value_dim),
    )
    return out
