"""Rotary embedding, the paged KV cache, and attention over it.

A block holds keys as [heads, dim, positions] and values as [heads, positions, dim], so both
products run down their depth with no sum across lanes. Every row attends on its own, which makes
prefill and decode the same computation.
"""

import numpy as np
from numba import prange
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.elementwise import normalise
from tokenshard.kernels.cpu.jit import helper, kernel, share, threads
from tokenshard.kernels.cpu.memory import empty
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import CACHE_ROWS, CACHE_VECTORS, cache_tile
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache

_TILE_WIDTH = CACHE_VECTORS * LANES
_RUN = 8
_NO_NORM = np.empty(0, np.float32)


def block_shapes(heads: Heads, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    whole_vectors = heads.dim + -heads.dim % LANES
    return (heads.kv, heads.dim, block_size), (heads.kv, block_size, whole_vectors)


def rope_and_cache(
    qkv: Tensor, rotary: Tensor, norm: HeadNorm | None, heads: Heads, batch: Batch, cache: KVCache
) -> Tensor:
    rows = qkv.shape[0]
    queries = empty(rows, heads.queries * heads.dim)
    _rope_and_cache(
        queries.numpy().reshape(rows, heads.queries, heads.dim),
        qkv.numpy().reshape(rows, heads.queries + 2 * heads.kv, heads.dim),
        rotary.numpy(),
        norm.query_weight.numpy() if norm else _NO_NORM,
        norm.key_weight.numpy() if norm else _NO_NORM,
        norm.eps if norm else 0.0,
        *_paging(batch, cache),
        threads(),
    )
    return queries


def attention(
    queries: Tensor, heads: Heads, batch: Batch, cache: KVCache, window: int | None
) -> Tensor:
    out = empty(*queries.shape)
    shape = queries.shape[0], heads.queries, heads.dim
    _attention(
        out.numpy().reshape(shape),
        queries.numpy().reshape(shape),
        heads.group,
        heads.offset,
        min(window or batch.max_length, batch.max_length),
        *_paging(batch, cache),
        threads(),
    )
    return out


def _paging(batch: Batch, cache: KVCache) -> tuple[np.ndarray, ...]:
    tables, keys, values = batch.block_tables.numpy(), cache.keys.numpy(), cache.values.numpy()
    return batch.slots.numpy(), batch.positions.numpy(), tables, keys, values


@kernel
def _rope_and_cache(
    queries: np.ndarray,
    qkv: np.ndarray,
    rotary: np.ndarray,
    query_norm: np.ndarray,
    key_norm: np.ndarray,
    eps: float,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    parts: int,
) -> None:
    query_heads, kv_heads, block_size = queries.shape[1], keys.shape[1], keys.shape[3]
    rotated = np.empty((parts, keys.shape[2]), np.float32)
    for part in prange(parts):
        for row in share(len(qkv), np.int64(part), parts):
            angles = rotary[positions[row]]
            for head in range(query_heads):
                _rotate(queries[row, head], qkv[row, head], angles, query_norm, eps)
            block = tables[slots[row], positions[row] // block_size]
            place = positions[row] % block_size
            for head in range(kv_heads):
                _rotate(rotated[part], qkv[row, query_heads + head], angles, key_norm, eps)
                for d in range(keys.shape[2]):
                    keys[block, head, d, place] = rotated[part, d]
                    values[block, head, place, d] = qkv[row, query_heads + kv_heads + head, d]


@helper
def _rotate(
    out: np.ndarray, head: np.ndarray, angles: np.ndarray, norm: np.ndarray, eps: float
) -> None:
    if len(norm):
        normalise(out, head, norm, eps)
        head = out
    half = len(head) // 2
    for i in range(0, half, LANES):
        lanes = first(half - i)
        x, y = load(head, i, lanes, 0.0), load(head, half + i, lanes, 0.0)
        cos, sin = load(angles, i, lanes, 0.0), load(angles, half + i, lanes, 0.0)
        store(out, i, lanes, x * cos - y * sin)
        store(out, half + i, lanes, y * cos + x * sin)


@kernel
def _attention(
    out: np.ndarray,
    queries: np.ndarray,
    group: int,
    offset: int,
    window: int,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    parts: int,
) -> None:
    rows, query_heads, dim = queries.shape
    weights = np.empty((parts, CACHE_ROWS, (window // LANES + 2) * LANES + _TILE_WIDTH), np.float32)
    sums = np.empty((parts, CACHE_ROWS, dim + _TILE_WIDTH), np.float32)
    starts = np.empty((parts, LANES), np.int64)
    # Tasks are dealt in turn, since later rows of a prompt cost more; and in runs, since the
    # choices of a request are neighbours, and one read of their prompt can serve them all.
    tasks = rows * keys.shape[1]
    run = _RUN if tasks >= 4 * _RUN * parts else 1
    for part in prange(parts):
        for task in range(tasks):
            if task // run % parts != np.int64(part):
                continue
            kv_head, row = divmod(task, rows)
            stop = positions[row] + 1
            paged = tables[slots[row]], kv_head, max(0, stop - window), stop
            last_head = min(query_heads, (kv_head + 1) * group - offset)
            for head in range(max(0, kv_head * group - offset), last_head, CACHE_ROWS):
                heads = slice(head, min(head + CACHE_ROWS, last_head))
                _score(weights[part], queries[row, heads], keys, paged, starts[part])
                _mix(out[row, heads], weights[part], values, paged, sums[part], starts[part])


# A row's block table, its KV head, and the first and one past the last position that it sees.
Paged = tuple[np.ndarray, int, int, int]


@helper
def _score(
    weights: np.ndarray, queries: np.ndarray, keys: np.ndarray, paged: Paged, starts: np.ndarray
) -> None:
    """Query-key products. Column 0 is the first position, rounded down to a whole vector."""
    table, kv_head, start, stop = paged
    _, kv_heads, dim, block_size = keys.shape
    origin = start - start % LANES
    entry, place = divmod(origin, block_size)
    for tile in range(origin, stop, _TILE_WIDTH):
        for v in range(CACHE_VECTORS):
            starts[v] = (table[entry] * kv_heads + kv_head) * dim * block_size + place
            if tile + (v + 1) * LANES < stop:  # past the end, score the last vector again
                place += LANES
                if place == block_size:
                    entry, place = entry + 1, 0
        c = weights, tile - origin, weights.shape[1]
        cache_tile(c, (queries, 0, dim), (keys, starts, block_size), len(queries), dim, False)


@helper
def _softmax(row: np.ndarray, start: int, stop: int, scale: float) -> float:
    """Turn `row[start:stop]` into weights and return their sum. Nothing outside it is read."""
    best = simd.splat(-np.inf)
    for i in range(0, stop, LANES):
        best = simd.maximum(load(row, i, first(stop - i) & ~first(start - i), -np.inf), best)
    peak = simd.lane_max(best)
    total = simd.splat(0.0)
    for i in range(0, stop, LANES):
        scores = load(row, i, first(stop - i) & ~first(start - i), -np.inf)
        weights = simd.exp((scores - peak) * scale)
        store(row, i, ALL, weights)
        total = total + weights
    return simd.lane_sum(total)


@helper
def _mix(
    out: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    paged: Paged,
    sums: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Turn scores into weights, and average the values by them. `sums` ends in the divisor."""
    table, kv_head, start, stop = paged
    _, kv_heads, block_size, width = values.shape
    heads, dim = out.shape
    origin = start - start % LANES
    for head in range(heads):
        sums[head, -1] = _softmax(weights[head], start - origin, stop - origin, dim**-0.5)
    for column in range(0, width, _TILE_WIDTH):
        for entry in range(start // block_size, (stop - 1) // block_size + 1):
            low, high = max(start, entry * block_size), min(stop, (entry + 1) * block_size)
            base = ((table[entry] * kv_heads + kv_head - entry) * block_size + low) * width
            for v in range(CACHE_VECTORS):
                starts[v] = base + min(column + v * LANES, width - LANES)
            c, a = (sums, column, sums.shape[1]), (weights, low - origin, weights.shape[1])
            cache_tile(c, a, (values, starts, width), heads, high - low, low > start)
    for head in range(heads):
        for i in range(0, dim, LANES):
            mean = load(sums[head], i, ALL, 0.0) / sums[head, -1]
            store(out[head], i, first(dim - i), mean)
