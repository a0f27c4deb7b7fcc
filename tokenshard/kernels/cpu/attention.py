"""Rotary embedding, the paged KV cache, and attention over it.

A block holds keys as [heads, dim, positions] and values as [heads, positions, dim], so both
products run down their depth with no sum across lanes. Adjacent rows share their loads but never
a sum, which makes prefill and decode the same computation.
"""

import numpy as np
from numba import prange
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.elementwise import normalise
from tokenshard.kernels.cpu.jit import helper, inlined, kernel, share, threads
from tokenshard.kernels.cpu.memory import empty
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import CACHE_ROWS, CACHE_VECTORS, cache_tile
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache

_TILE_WIDTH = CACHE_VECTORS * LANES
_RUN_QUERIES = 96  # that share one read of the keys and values
_MIX_BLOCKS = 4  # of values in one tile: its sums stay in registers, and the blocks in L1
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
    kv_heads = keys.shape[1]
    # A task is a run of rows on one KV head. Tasks are dealt in turn: a prompt's later rows cost
    # more. Even rows that attend apart gain, since the choices of a request are neighbours.
    run = max(1, min(_RUN_QUERIES // group, rows * kv_heads // (6 * parts)))
    runs, most = -(-rows // run), run * group
    packed = np.empty((parts, most, dim), np.float32)
    weights = np.empty((parts, most, (window + run) // LANES * LANES + 3 * _TILE_WIDTH), np.float32)
    sums = np.empty((parts, most, values.shape[3] + _TILE_WIDTH), np.float32)
    starts = np.empty((parts, _MIX_BLOCKS, CACHE_VECTORS), np.int64)
    for part in prange(parts):
        for task in range(np.int64(part), runs * kv_heads, parts):
            kv_head, index = divmod(task, runs)
            low = max(0, kv_head * group - offset)
            high = min(query_heads, (kv_head + 1) * group - offset)
            row, end = index * run, min(rows, (index + 1) * run)
            while row < end:
                count = _adjacent(slots[row:end], positions[row:end])
                view = tables[slots[row]], kv_head, positions[row], count, window
                mine = packed[part, : count * (high - low)]
                _pack(mine, queries[row : row + count, low:high])
                _score(weights[part], mine, keys, view, starts[part])
                _mix(sums[part, : len(mine)], weights[part], values, view, dim, starts[part])
                _divide(out[row : row + count, low:high], sums[part])
                row += count


# What adjacent rows of a sequence see: their block table and KV head, the first one's position,
# how many they are, and the window.
View = tuple[np.ndarray, int, int, int, int]


@inlined
def _adjacent(slots: np.ndarray, positions: np.ndarray) -> int:
    """How many of the first rows follow each other in one sequence."""
    count = 1
    while count < len(slots) and (slots[count], positions[count]) == (
        slots[0],
        positions[0] + count,
    ):
        count += 1
    return count


@inlined
def _seen(view: View, row: int) -> tuple[int, int]:
    """The first, and one past the last, of the positions that a row attends to."""
    _, _, position, _, window = view
    return max(0, position + row + 1 - window), position + row + 1


@inlined
def _origin(view: View) -> int:
    """The position of the first column of scores. A position is always in the same lane."""
    return _seen(view, 0)[0] // LANES * LANES


@helper
def _pack(packed: np.ndarray, queries: np.ndarray) -> None:
    rows, heads, dim = queries.shape
    for row in range(rows):
        for head in range(heads):
            for i in range(0, dim, LANES):
                lanes = first(dim - i)
                store(packed[row * heads + head], i, lanes, load(queries[row, head], i, lanes, 0.0))


@helper
def _score(
    weights: np.ndarray, queries: np.ndarray, keys: np.ndarray, view: View, starts: np.ndarray
) -> None:
    """Every query's product with every key that any of the rows sees."""
    table, kv_head, position, rows, _ = view
    _, kv_heads, dim, block_size = keys.shape
    origin, stop, stride = _origin(view), position + rows, weights.shape[1]
    entry, place = divmod(origin, block_size)
    for tile in range(origin, stop, _TILE_WIDTH):
        for v in range(CACHE_VECTORS):
            starts[0, v] = (table[entry] * kv_heads + kv_head) * dim * block_size + place
            if tile + (v + 1) * LANES < stop:  # past the end, score the last vector again
                place += LANES
                if place == block_size:
                    entry, place = entry + 1, 0
        for q in range(0, len(queries), CACHE_ROWS):
            c, a = (weights, q * stride + tile - origin, stride), (queries, q * dim, dim)
            count = min(CACHE_ROWS, len(queries) - q)
            cache_tile(c, a, (keys, starts, block_size), count, (1, dim), False)


@helper
def _softmax(row: np.ndarray, start: int, stop: int, scale: float) -> float:
    """Turn `row[start:stop]` into weights and return their sum. Nothing outside it is read."""
    low, last = start // LANES * LANES, stop // LANES * LANES
    store(row, low, first(start - low), -np.inf)
    store(row, last, ~first(stop - last), -np.inf)
    best = simd.splat(-np.inf)
    for i in range(low, stop, LANES):
        best = simd.maximum(load(row, i, ALL, 0.0), best)
    peak = simd.lane_max(best)
    total = simd.splat(0.0)
    for i in range(low, stop, LANES):
        weights = simd.exp((load(row, i, ALL, 0.0) - peak) * scale)
        store(row, i, ALL, weights)
        total = total + weights
    return simd.lane_sum(total)


@helper
def _mix(
    sums: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    view: View,
    dim: int,
    starts: np.ndarray,
) -> None:
    """Turn scores into weights, and sum the values by them. Each of `sums` ends in its divisor."""
    table, kv_head, _, rows, _ = view
    _, kv_heads, block_size, width = values.shape
    heads, origin = len(sums) // rows, _origin(view)
    for q in range(len(sums)):
        start, stop = _seen(view, q // heads)
        for i in range(0, sums.shape[1], LANES):
            store(sums[q], i, ALL, 0.0)
        sums[q, -1] = _softmax(weights[q], start - origin, stop - origin, dim**-0.5)

    (first_start, first_stop), (last_start, last_stop) = _seen(view, 0), _seen(view, rows - 1)
    entry = first_start // block_size
    while entry * block_size < last_stop:
        # Rows take blocks together only if each sees all of them, or a NaN might reach one.
        whole = first_stop // block_size - entry if last_start <= entry * block_size else 0
        blocks, together = (min(whole, _MIX_BLOCKS), rows) if whole > 0 else (1, 1)
        for row in range(0, rows, together):
            start, stop = _seen(view, row)
            low, high = max(start, entry * block_size), min(stop, (entry + 1) * block_size)
            for column in range(0, width if low < high else 0, _TILE_WIDTH):
                for span in range(blocks):
                    base = (table[entry + span] * kv_heads + kv_head - entry) * block_size + low
                    for v in range(CACHE_VECTORS):
                        starts[span, v] = base * width + min(column + v * LANES, width - LANES)
                for q in range(row * heads, (row + together) * heads, CACHE_ROWS):
                    c = sums, q * sums.shape[1] + column, sums.shape[1]
                    a = weights, q * weights.shape[1] + low - origin, weights.shape[1]
                    count = min(CACHE_ROWS, (row + together) * heads - q)
                    cache_tile(c, a, (values, starts, width), count, (blocks, high - low), True)
        entry += blocks


@helper
def _divide(out: np.ndarray, sums: np.ndarray) -> None:
    rows, heads, dim = out.shape
    for row in range(rows):
        for head in range(heads):
            total = sums[row * heads + head]
            for i in range(0, dim, LANES):
                store(out[row, head], i, first(dim - i), load(total, i, ALL, 0.0) / total[-1])
