"""Attention over the paged KV cache.

Adjacent rows share their loads but never a sum, which makes prefill and decode the same
computation.
"""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import cdiv, helper, inlined, threads
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.rope import paging
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import CACHE_ROWS, CACHE_VECTORS, cache_tile
from tokenshard.kernels.interface import Batch, Canvases, Heads, KVCache

_TILE_WIDTH = CACHE_VECTORS * LANES
_RUN_QUERIES = 96  # that share one read of the keys and values
_MIX_BLOCKS = 4  # of values in one tile: its sums stay in registers, and the blocks in L1
_MAX_SCORES = 2**22  # that a thread holds at once; in longer contexts, fewer rows attend together
_SCORE_MARGIN = 3 * _TILE_WIDTH  # past a row of scores, for tiles that overhang it
_NO_CANVASES = np.empty(0, np.int64)


def attention(
    queries: Tensor,
    heads: Heads,
    batch: Batch,
    cache: KVCache,
    window: int | None,
    canvases: Canvases | None = None,
) -> Tensor:
    out, parts = activations(*queries.shape), threads()
    window = min(window or batch.max_length, batch.max_length)
    canvas_length = canvases.length if canvases else 0
    most = max(_RUN_QUERIES, heads.group)
    widest = window + canvas_length + _RUN_QUERIES + _SCORE_MARGIN
    scores = max(heads.group * widest, min(most * widest, _MAX_SCORES))
    sum_width = cache.values.shape[3] + _TILE_WIDTH
    shape = len(queries), heads.queries, heads.dim
    launch(
        _attention,
        len(queries),
        out.numpy().reshape(shape),
        queries.numpy().reshape(shape),
        heads.group,
        heads.offset,
        window,
        canvases.starts.numpy() if canvases else _NO_CANVASES,
        canvas_length,
        *paging(batch, cache),
        activations(parts, most * heads.dim).numpy().reshape(parts, most, heads.dim),
        activations(parts, scores + -scores % LANES).numpy(),
        activations(parts, most * sum_width).numpy().reshape(parts, most, sum_width),
        np.empty((parts, 2 * _MIX_BLOCKS, CACHE_VECTORS), np.int64),  # a cache line or more each
    )
    return out


@helper
def _attention(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    queries: np.ndarray,
    group: int,
    offset: int,
    window: int,
    canvas_starts: np.ndarray,
    canvas_length: int,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    packed: np.ndarray,  # this and the next three are scratch memory, with a share for each part
    scores: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
) -> None:
    _, query_heads, dim = queries.shape
    kv_heads, longest = keys.shape[1], 0
    for row in range(rows):
        longest = max(longest, min(window, positions[row] + 1) + canvas_length)
    # A task is a run of rows on one KV head. Parts take tasks in turn, because a prompt's later
    # rows cost more. Runs also help in decode, where the choices of a request share their blocks.
    run = max(1, min(_RUN_QUERIES // group, rows * kv_heads // (6 * parts)))
    width = (longest + run) // LANES * LANES + _SCORE_MARGIN
    run = min(run, scores.shape[1] // (group * width))
    weights = scores[part][: run * group * width].reshape(run * group, width)
    runs = cdiv(rows, run)
    for task in range(part, runs * kv_heads, parts):
        kv_head, index = divmod(task, runs)
        low = max(0, kv_head * group - offset)
        high = min(query_heads, (kv_head + 1) * group - offset)
        row, end = index * run, min(rows, (index + 1) * run)
        while row < end:
            count = adjacent_rows(slots[row:end], positions[row:end])
            canvas = canvas_starts[slots[row]] if canvas_length else -1, canvas_length
            view = tables[slots[row]], kv_head, positions[row], count, window, canvas
            mine = packed[part, : count * (high - low)]
            _pack(mine, queries[row : row + count, low:high])
            _score(weights, mine, keys, view, starts[part])
            _mix(sums[part, : len(mine)], weights, values, view, dim, starts[part])
            _divide(out[row : row + count, low:high], sums[part])
            row += count


# What adjacent rows of a sequence see: their block table and KV head, the first one's position,
# how many they are, the window, and the start (-1 if they are causal) and length of their canvas.
View = tuple[np.ndarray, int, int, int, int, tuple[int, int]]


@inlined
def adjacent_rows(slots: np.ndarray, positions: np.ndarray) -> int:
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
    _, _, position, _, window, (canvas_start, canvas_length) = view
    if canvas_start >= 0:
        return max(0, canvas_start + 1 - window), canvas_start + canvas_length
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
    table, kv_head, _, rows, _, _ = view
    _, kv_heads, dim, block_size = keys.shape
    origin, stop, stride = _origin(view), _seen(view, rows - 1)[1], weights.shape[1]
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
    table, kv_head, _, rows, _, _ = view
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
