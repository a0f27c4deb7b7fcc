"""The sparse indexer: scores the cached positions for each row, and keeps the best.

A candidate is a key in the sense of `keys`, with a position in place of a token.
"""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels import latent
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.keys import make_key
from tokenshard.kernels.cuda.latent import cache_row, paging, tile_for
from tokenshard.kernels.cuda.runtime import dot
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import LatentCache
from tokenshard.protocol import states
from tokenshard.utils import cdiv

STRIPES, NO_CANDIDATE = tl.constexpr(states.STRIPES), tl.constexpr(latent.NO_CANDIDATE)
TILE_KEYS, SCAN = tl.constexpr(64), tl.constexpr(512)
DIGIT_BITS = tl.constexpr(4)  # One pass over a row's candidates finds this many bits of the cut.
DIGITS = tl.constexpr(2**DIGIT_BITS.value)
CANDIDATE_BYTES = 256 << 20  # Rows are scored in groups whose candidates fit in this.
ENOUGH_PROGRAMS = 1024  # With fewer rows than this, several programs share one.


@triton.jit
def _stripe_length(position: tl.tensor) -> tl.tensor:
    """The room that each stripe has among a row's candidates, which may leave one place spare."""
    return position // STRIPES + 1


@runtime.kernel("queries", "cache")
def _score_positions(
    queries: tl.tensor,  # [rows, HEADS, DIM]
    weights: tl.tensor,  # float32 [rows, HEADS]
    out: tl.tensor,  # int64 [rows, stride]
    stride: tl.int32,
    cache: tl.tensor,  # [blocks, BLOCK_SIZE / ranks, DIM]
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    max_blocks: tl.int32,
    rank: tl.int32,
    ranks: tl.int32,
    K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own = tl.load(positions + row).to(tl.int32)
    table, length = block_tables + tl.load(slots + row) * max_blocks, _stripe_length(own)
    head, i = tl.arange(0, TILE_HEADS)[None, :], tl.arange(0, TILE_DIM)
    inside = (head < HEADS) & (i[:, None] < DIM)
    query = tl.load(queries + (row * HEADS + head) * DIM + i[:, None], inside, 0.0)
    weight = tl.load(weights + row * HEADS + head, head < HEADS, 0.0)
    count, last_scored = length * STRIPES // ranks, tl.where(own >= K, own, -1)
    for tile in range(tl.program_id(1) * TILE_KEYS, count, tl.num_programs(1) * TILE_KEYS):
        place = tile + tl.arange(0, TILE_KEYS)
        position = place % length * STRIPES + rank + place // length * ranks
        exists = (place < count) & (position <= own)
        wanted = exists & (position <= last_scored)
        at = cache_row(table, position, wanted, ranks, BLOCK_SIZE)[:, None] * DIM + i[None, :]
        key = tl.load(cache + at, wanted[:, None] & (i[None, :] < DIM), 0.0)
        products = dot(key, query, tl.zeros((TILE_KEYS, TILE_HEADS), tl.float32))
        score = tl.where(wanted, tl.sum(tl.where(products < 0, 0.0, products) * weight, 1), 0.0)
        candidate = tl.where(exists, make_key(score, position), NO_CANDIDATE)
        tl.store(out + row * stride + place, candidate, place < count)


@triton.jit
def _find_cut(candidates: tl.tensor, count: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A value that only the best K reach, built from its highest digit down."""
    digits = tl.arange(0, DIGITS).to(tl.int64)
    cut, shift = tl.full((), NO_CANDIDATE, tl.int64), tl.where(count > K, 64, 0)
    while shift > 0:
        shift -= DIGIT_BITS
        cuts = cut + (digits << shift.to(tl.int64))
        reached = tl.zeros((DIGITS, SCAN), tl.int32)
        for start in range(0, count, SCAN):
            place = start + tl.arange(0, SCAN)
            candidate = tl.load(candidates + place, place < count, NO_CANDIDATE)
            reached += (candidate[None, :] >= cuts[:, None]).to(tl.int32)
        counts = tl.sum(reached, 1)
        cut = tl.max(tl.where(counts >= K, cuts, cut))
        shift = tl.where(tl.max((counts == K).to(tl.int32)) > 0, 0, shift)
    return cut


@runtime.kernel()
def _keep_best(
    candidates: tl.tensor,  # int64 [rows, stride]
    out: tl.tensor,  # int64 [rows, K]
    positions: tl.tensor,  # None if each row is full, with K candidates of each rank
    stride: tl.int32,
    rank: tl.int32,
    ranks: tl.int32,
    K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    candidates, out = candidates + row * stride, out + row * K
    if positions is not None:
        count = _stripe_length(tl.load(positions + row).to(tl.int32)) * STRIPES // ranks
        first, end = 0, count
    else:
        count, first, end = stride, rank * K, (rank + 1) * K
    cut, kept = _find_cut(candidates, count, K), count * 0
    for start in range(first, end, SCAN):
        place = start + tl.arange(0, SCAN)
        candidate = tl.load(candidates + place, place < end, NO_CANDIDATE)
        stays = ((candidate >= cut) & (candidate > NO_CANDIDATE)).to(tl.int32)
        tl.store(out + kept + tl.cumsum(stays) - 1, candidate, stays > 0)
        kept += tl.sum(stays)
    for start in range(kept, K, SCAN):
        place = start + tl.arange(0, SCAN)
        tl.store(out + place, tl.full((SCAN,), NO_CANDIDATE, tl.int64), place < K)


def index_candidates(
    queries: Tensor, weights: Tensor, k: int, batch: Batch, cache: LatentCache
) -> Tensor:
    (rows, heads), dim = weights.shape, cache.keys.shape[2]
    stride = states.STRIPES // cache.ranks * cdiv(batch.max_length, states.STRIPES)
    group = max(1, min(rows, CANDIDATE_BYTES // (stride * torch.int64.itemsize)))
    out = queries.new_empty(rows, k, dtype=torch.int64)
    scored = out.new_empty(group, stride)
    splits = min(cdiv(ENOUGH_PROGRAMS, group), cdiv(stride, TILE_KEYS.value))
    for start in range(0, rows, group):
        count = min(group, rows - start)
        slots, positions = (ids.narrow(0, start, count) for ids in (batch.slots, batch.positions))
        part = dataclasses.replace(batch, slots=slots, positions=positions)
        runtime.launch(
            _score_positions,
            (count, splits),
            runtime.align(queries.narrow(0, start, count)),
            weights.narrow(0, start, count),
            scored,
            stride,
            *paging(part, cache),
            K=k,
            HEADS=heads,
            DIM=dim,
            BLOCK_SIZE=cache.block_size,
            TILE_HEADS=tile_for(heads),
            TILE_DIM=tile_for(dim),
        )
        _keep(scored, out.narrow(0, start, count), part.positions, cache.rank, cache.ranks)
    return out


def keep_best(candidates: Tensor, k: int, rank: int) -> Tensor:
    out = candidates.new_empty(len(candidates), k)
    _keep(candidates, out, None, rank, candidates.shape[1] // k)
    return out


def _keep(candidates: Tensor, out: Tensor, positions: Tensor | None, rank: int, ranks: int) -> None:
    (rows, k), stride = out.shape, candidates.shape[1]
    arguments = candidates, out, positions, stride, rank, ranks
    runtime.launch(_keep_best, (rows,), *arguments, K=k, num_warps=8)
