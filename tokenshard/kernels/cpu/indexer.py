"""The sparse indexer: scores the cached positions for each row, and keeps the best."""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined, share, threads
from tokenshard.kernels.cpu.latent import (
    by_head,
    copy,
    locate,
    multiply,
    paging,
    transpose_heads,
)
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import NO_CANDIDATE, LatentCache
from tokenshard.protocol.states import STRIPES
from tokenshard.utils import cdiv

TILE_KEYS = 64
_INT32_MAX, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000


def index_candidates(
    queries: Tensor, weights: Tensor, k: int, batch: Batch, cache: LatentCache
) -> Tensor:
    heads, dim, out = weights.shape[1], cache.keys.shape[2], _candidates(len(queries), k)
    launch(
        _index_candidates,
        len(queries),
        out.numpy(),
        by_head(queries, dim),
        weights.numpy(),
        *paging(batch, cache),
        *key_tiles(heads, dim),
        _candidates(threads(), cdiv(batch.max_length, cache.ranks)).numpy(),
    )
    return out


def keep_best(candidates: Tensor, k: int, rank: int) -> Tensor:
    out = _candidates(len(candidates), k)
    launch(_keep_best, len(out), out.numpy(), candidates.numpy(), rank)
    return out


def key_tiles(heads: int, dim: int) -> list[np.ndarray]:
    """Each thread's room for a row's transposed queries, a tile of keys, and their products."""
    lanes = heads + -heads % LANES
    shapes = (dim, lanes), (TILE_KEYS, dim), (TILE_KEYS, lanes)
    rooms = [(activations(threads(), height * width), width) for height, width in shapes]
    return [by_head(room, width) for room, width in rooms]


def _candidates(rows: int, count: int) -> Tensor:
    return activations(rows, 2 * count).view(torch.int64)


@inlined
def position_of(candidate: int) -> int:
    return _INT32_MAX - (candidate & _INT32_MAX)


@inlined
def _candidate(score: float, position: int) -> int:
    bits = simd.float_bits(score)
    size = bits & _INT32_MAX
    order = _INFINITY_BITS if size > _INFINITY_BITS else -size if bits < 0 else size
    return (order << 32) + _INT32_MAX - position


@helper
def _index_candidates(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    queries: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    cache: np.ndarray,
    rank: int,
    ranks: int,
    transposed: np.ndarray,  # this and the next three are scratch memory, a share for each part
    keys: np.ndarray,
    products: np.ndarray,
    candidates: np.ndarray,
) -> None:
    # Parts take rows in turn, because a prompt's later rows cost more.
    for row in range(part, rows, parts):
        count, table = 0, tables[slots[row]]
        for stripe in range(rank, STRIPES, ranks):
            for position in range(stripe, positions[row] + 1, STRIPES):
                candidates[part, count] = _candidate(0.0, position)
                count += 1
        own = candidates[part, :count]
        if positions[row] >= out.shape[1]:
            transpose_heads(transposed[part], queries[row])
            for start in range(0, count, TILE_KEYS):
                tile = own[start : start + TILE_KEYS]
                for i in range(len(tile)):
                    copy(keys[part, i], cache[locate(cache, table, position_of(tile[i]), ranks)])
                multiply(products[part], keys[part, : len(tile)], transposed[part], False)
                for i in range(len(tile)):
                    score = _weighted_relu(products[part, i], weights[row])
                    tile[i] = _candidate(score, position_of(tile[i]))
        _keep(out[row], own, own)


@inlined
def _weighted_relu(products: np.ndarray, weights: np.ndarray) -> float:
    total = simd.splat(0.0)
    for i in range(0, len(weights), LANES):
        active = simd.maximum(0.0, load(products, i, ALL, 0.0))
        total = simd.fma(active, load(weights, i, first(len(weights) - i), 0.0), total)
    return simd.lane_sum(total)


@helper
def _keep_best(
    part: int, parts: int, rows: int, out: np.ndarray, candidates: np.ndarray, rank: int
) -> None:
    k = out.shape[1]
    for row in share(rows, part, parts):
        _keep(out[row], candidates[row, rank * k : (rank + 1) * k], candidates[row])


@helper
def _keep(out: np.ndarray, own: np.ndarray, rivals: np.ndarray) -> None:
    """List those of `own` that are among the best `len(out)` of `rivals`, in their order."""
    # No two candidates are equal, so some cut has exactly that many at or above it.
    low, high = NO_CANDIDATE + 1, _INT32_MAX << 32 if len(rivals) > len(out) else NO_CANDIDATE + 1
    while low < high:
        middle, count = (low >> 1) + (high >> 1) + ((low | high) & 1), 0
        for i in range(len(rivals)):
            count += rivals[i] >= middle
        low = middle if count >= len(out) else low
        high = middle - 1 if count <= len(out) else high
    out[:], kept = NO_CANDIDATE, 0
    for candidate in own:
        if candidate >= low:
            out[kept] = candidate
            kept += 1
