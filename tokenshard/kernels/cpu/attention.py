"""Attention over the paged KV cache.

Rows are taken in bundles: adjacent rows of one sequence, or rows of sequences that begin with the
same blocks, as the samples of a prompt do. A bundle's rows share their loads but never a sum, which
makes prefill and decode the same computation.

With a cache of bfloat16 pairs, queries and weights are rounded to pairs as well, so that one step
of a product's depth covers two dimensions or two positions. Any other cache is widened as it is
read. The scales of codes multiply the scores and the weights, which are fewer than the codes.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd, stealing
from tokenshard.kernels.cpu.activation import capped
from tokenshard.kernels.cpu.attention_weights import weigh, weigh_as_pairs
from tokenshard.kernels.cpu.bfloat16 import as_words, half_of, per_word, to_words
from tokenshard.kernels.cpu.cache_formats import as_elements, as_scales, is_per_token
from tokenshard.kernels.cpu.jit import cdiv, helper, inlined, threads
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.rope import holds_pairs, paging
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import CACHE_ROWS, CACHE_VECTORS, cache_tile
from tokenshard.kernels.interface import Batch, Canvases, Heads, KVCache

_TILE_WIDTH = CACHE_VECTORS * LANES
# This many queries share a read of the keys and values, while their scores stay in L2.
_RUN_QUERIES = 48
_FEW_QUERIES = 16  # So few queries wait for memory longer than they compute.
# A tile covers this many blocks of float32 values, so that its sums stay in registers and the
# blocks in L1.
_MIX_BLOCKS = 4
# A thread holds at most this many scores, so in longer contexts fewer rows attend together.
_MAX_SCORES = 2**22
# Each row of scores has this much spare room, for tiles that overhang it.
_SCORE_MARGIN = 3 * _TILE_WIDTH
_ALL_POSITIONS = 2**62
_NO_CANVASES = np.empty(0, np.int64)


def attention(
    queries: Tensor,
    heads: Heads,
    scale: float,
    batch: Batch,
    cache: KVCache,
    window: int | None,
    canvases: Canvases | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    out, parts = activations(*queries.shape), threads()
    window = min(window or batch.max_length, batch.max_length)
    canvas_length = canvases.length if canvases else 0
    most = max(_RUN_QUERIES, heads.group)
    widest = window + canvas_length + _RUN_QUERIES + _SCORE_MARGIN
    scores = max(heads.group * widest, min(most * widest, _MAX_SCORES))
    keys, values = map(as_words if holds_pairs(cache) else as_elements, (cache.keys, cache.values))
    words = np.uint32 if holds_pairs(cache) else np.float32
    sum_width = values.shape[3] + _TILE_WIDTH
    shape = len(queries), heads.queries, heads.dim
    launch(
        _attention,
        len(queries),
        out.numpy().reshape(shape),
        queries.numpy().reshape(shape),
        float(scale),
        (soft_cap or 0.0) / scale,
        optional(sinks),
        heads.group,
        heads.offset,
        window,
        canvases.starts.numpy() if canvases else _NO_CANVASES,
        canvas_length,
        *paging(batch, cache),
        keys,
        values,
        as_scales(cache.scales),
        stealing.cursors(),
        activations(parts, most * keys.shape[2]).numpy().view(words).reshape(parts, most, -1),
        activations(parts, scores + -scores % LANES).numpy(),
        activations(parts, most * sum_width).numpy().reshape(parts, most, sum_width),
        np.empty((parts, 4 * _MIX_BLOCKS, CACHE_VECTORS), np.int64),  # with a margin between parts
    )
    return out


class _Bundle(NamedTuple):
    """Rows that read one KV head together, and what they see."""

    slots: np.ndarray
    positions: np.ndarray
    tables: np.ndarray
    kv_head: int
    heads: int  # query heads of each row
    window: int
    canvas: tuple[int, int]  # the canvas's start, or -1 if the rows are causal, and its length
    common: int  # Before this position, all the rows have the first one's blocks.


@helper
def _attention(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    queries: np.ndarray,
    scale: float,
    cap: float,  # of the scores before they are scaled, or 0
    sinks: np.ndarray,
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
    scales: np.ndarray,
    cursors: np.ndarray,
    packed: np.ndarray,  # this and the next three are scratch memory, with a share for each part
    scores: np.ndarray,
    sums: np.ndarray,
    starts: np.ndarray,
) -> None:
    query_heads = queries.shape[1]
    kv_heads, block_size, longest = keys.shape[1], keys.shape[3], 0
    for row in range(rows):
        longest = max(longest, min(window, positions[row] + 1) + canvas_length)
    # A task is a run of rows on one KV head.
    run = max(1, min(_RUN_QUERIES // group, rows * kv_heads // (6 * parts)))
    run = run // 4 * 4 or run  # Samples mostly come in fours, which should not be parted.
    width = (longest + run) // LANES * LANES + _SCORE_MARGIN
    run = min(run, scores.shape[1] // (group * width))
    weights = scores[part][: run * group * width].reshape(run * group, width)
    runs = cdiv(rows, run)
    while True:
        task = stealing.take(cursors, runs * kv_heads, part)
        if task < 0:
            return
        kv_head, index = divmod(task, runs)
        low = max(0, kv_head * group - offset)
        heads = min(query_heads, (kv_head + 1) * group - offset) - low
        row, end = index * run, min(rows, (index + 1) * run)
        # These arrive while this task computes: its outputs, and the next one's queries.
        for own_row in range(row, end):
            simd.prefetch_all(out[own_row, low : low + heads])
            simd.prefetch_all(queries[min(own_row + run, rows - 1), low : low + heads])
        while row < end:
            count, common = adjacent_rows(slots[row:end], positions[row:end]), _ALL_POSITIONS
            if count == 1 and not canvas_length:
                left = slots[row:end], positions[row:end]
                count, common = _rows_with_one_prefix(*left, tables, block_size, window)
            canvas = canvas_starts[slots[row]] if canvas_length else -1, canvas_length
            own = slots[row : row + count], positions[row : row + count]
            bundle = _Bundle(*own, tables, kv_head, heads, window, canvas, common)
            for q in range(count * heads):
                to_words(packed[part, q], queries[row + q // heads, low + q % heads])
            _score(weights, packed[part], keys, values, bundle, starts[part])
            if len(scales):
                _rescale(weights, scales, 0, bundle)
            if cap:
                _cap(weights, cap, bundle)
            _weigh(sums[part], weights, values, bundle, scale, sinks[low:])
            if len(scales):
                _rescale(weights, scales, 1, bundle)
            _mix(sums[part], weights, values, bundle, starts[part])
            for q in range(count * heads):
                _divide(out[row + q // heads, low + q % heads], sums[part, q])
            row += count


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


@helper
def _rows_with_one_prefix(
    slots: np.ndarray, positions: np.ndarray, tables: np.ndarray, block_size: int, window: int
) -> tuple[int, int]:
    """How many of the first rows decode after the same blocks, and where those blocks end."""
    blocks, count = positions[0] // block_size, 1
    while count < len(slots) and max(positions[0], positions[count]) < window:
        if count + 1 < len(slots) and slots[count + 1] == slots[count]:
            break  # That sequence's rows make a better bundle of their own.
        same, most = 0, min(blocks, positions[count] // block_size)
        while same < most and tables[slots[count], same] == tables[slots[0], same]:
            same += 1
        if not same or (count > 1 and same < blocks):
            break
        blocks, count = same, count + 1
    return count, blocks * block_size if count > 1 else _ALL_POSITIONS


@inlined
def _seen(bundle: _Bundle, row: int) -> tuple[int, int]:
    """The first, and one past the last, of the positions that a row attends to."""
    canvas_start, canvas_length = bundle.canvas
    if canvas_start >= 0:
        return max(0, canvas_start + 1 - bundle.window), canvas_start + canvas_length
    return max(0, bundle.positions[row] + 1 - bundle.window), bundle.positions[row] + 1


@inlined
def _origin(bundle: _Bundle) -> int:
    """The position of the first column of scores. A position is always in the same lane."""
    return _seen(bundle, 0)[0] // LANES * LANES


@helper
def _score(
    scores: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    bundle: _Bundle,
    starts: np.ndarray,
) -> None:
    """Every query's product with every key that it sees, and with some that it does not."""
    _, kv_heads, depth, block_size = keys.shape
    rows, origin, stride = len(bundle.slots), _origin(bundle), scores.shape[1]
    # A few queries fetch the values along with the keys, which was measured to pay in bfloat16
    # alone. Where both have one size, each value lies at the same distance from its key.
    fetches = per_word(keys) == 2 and keys.size == values.size
    fetches &= rows * bundle.heads <= _FEW_QUERIES
    to_values = (np.int64(values.ctypes.data) - np.int64(keys.ctypes.data)) // 4
    # First all rows on the common blocks, and then each row on its own.
    for row in range(-1, rows if bundle.common != _ALL_POSITIONS else 0):
        start, stop = origin, min(bundle.common, _seen(bundle, rows - 1)[1])
        low, high, table = 0, rows * bundle.heads, bundle.tables[bundle.slots[max(row, 0)]]
        if row >= 0:
            start, stop = bundle.common, _seen(bundle, row)[1]
            low, high = row * bundle.heads, (row + 1) * bundle.heads
        entry, place = divmod(start, block_size)
        for tile in range(start, stop, _TILE_WIDTH):
            for v in range(CACHE_VECTORS):
                block = table[entry] * kv_heads + bundle.kv_head
                starts[0, v] = block * depth * block_size + place
                if tile + (v + 1) * LANES < stop:  # past the end, score the last vector again
                    place += LANES
                    if place == block_size:
                        entry, place = entry + 1, 0
            for q in range(low, high, CACHE_ROWS):
                c, a = (scores, q * stride + tile - origin, stride), (queries, q * depth, depth)
                count, steps = min(CACHE_ROWS, high - q), (1, depth)
                if fetches and q == low:
                    cache_tile(c, a, (keys, starts, block_size, to_values), count, steps, False)
                else:
                    cache_tile(c, a, (keys, starts, block_size), count, steps, False)


@helper
def _rescale(scores: np.ndarray, scales: np.ndarray, kind: int, bundle: _Bundle) -> None:
    """Multiply each position's column by the scale of its key, or of its value if `kind` is 1."""
    origin, factors = _origin(bundle), simd.splat(scales[0, kind, bundle.kv_head, 0])
    for row in range(len(bundle.slots)):
        table, (start, stop) = bundle.tables[bundle.slots[row]], _seen(bundle, row)
        for position in range(start // LANES * LANES, stop, LANES):
            if is_per_token(scales):
                entry, place = divmod(position, scales.shape[3])
                factors = load(scales[table[entry], kind, bundle.kv_head], place, ALL, 0.0)
            for q in range(row * bundle.heads, (row + 1) * bundle.heads):
                scaled = load(scores[q], position - origin, ALL, 0.0) * factors
                store(scores[q], position - origin, ALL, scaled)


@helper
def _cap(scores: np.ndarray, cap: float, bundle: _Bundle) -> None:
    origin = _origin(bundle)
    for q in range(len(bundle.slots) * bundle.heads):
        start, stop = _seen(bundle, q // bundle.heads)
        for i in range(start // LANES * LANES - origin, stop - origin, LANES):
            store(scores[q], i, ALL, capped(load(scores[q], i, ALL, 0.0), cap))


@helper
def _weigh(
    sums: np.ndarray,
    scores: np.ndarray,
    values: np.ndarray,
    bundle: _Bundle,
    scale: float,
    sinks: np.ndarray,
) -> None:
    """Turn scores into weights, and start each query's sums, whose last entry is the divisor."""
    _, _, steps, width = values.shape
    origin = _origin(bundle)
    for q in range(len(bundle.slots) * bundle.heads):
        start, stop = _seen(bundle, q // bundle.heads)
        for i in range(0, sums.shape[1], LANES):
            store(sums[q], i, ALL, 0.0)
        sink = sinks[q % bundle.heads] if len(sinks) else -np.inf
        if per_word(values) == 1:
            sums[q, -1] = weigh(scores[q], start - origin, stop - origin, scale, sink)
            continue
        sums[q, -1] = weigh_as_pairs(scores[q], start - origin, stop - origin, scale, sink)
        # A row may see just one half of its first or last pair. The other half may be NaN.
        for position, alone in ((start, start % 2), (stop - 1, stop % 2)):
            if not alone:
                continue
            entry, step = divmod(position // 2, steps)
            block = bundle.tables[bundle.slots[q // bundle.heads], entry]
            weight = half_of(scores[q, (position - origin) // 2], position % 2)
            for i in range(0, width, LANES):
                pairs = load(values[block, bundle.kv_head, step], i, ALL, 0.0)
                total = simd.fma(weight, half_of(pairs, position % 2), load(sums[q], i, ALL, 0.0))
                store(sums[q], i, ALL, total)


@inlined
def _whole_steps(bundle: _Bundle, row: int, size: int) -> tuple[int, int]:
    """Like `_seen`, in steps of `size` positions of which the row sees all."""
    start, stop = _seen(bundle, row)
    return cdiv(start, size), stop // size


@helper
def _mix(
    sums: np.ndarray, weights: np.ndarray, values: np.ndarray, bundle: _Bundle, starts: np.ndarray
) -> None:
    """Add the weighted values to the sums."""
    _, kv_heads, steps, width = values.shape  # A block has this many steps.
    rows, heads, size = len(bundle.slots), bundle.heads, per_word(values)
    origin, first_start = _origin(bundle) // size, _whole_steps(bundle, 0, size)[0]
    # Rows take a block together only if each sees all of it, or a NaN might reach one.
    all_from = cdiv(_whole_steps(bundle, rows - 1, size)[0], steps)
    all_until = min(_whole_steps(bundle, 0, size)[1], bundle.common // size) // steps
    last_stop = 0
    for row in range(rows):
        last_stop = max(last_stop, _whole_steps(bundle, row, size)[1])

    entry = first_start // steps
    while entry * steps < last_stop:
        shared = all_from <= entry < all_until
        blocks, together = (min(all_until - entry, size * _MIX_BLOCKS), rows) if shared else (1, 1)
        for row in range(0, rows, together):
            table, (start, stop) = bundle.tables[bundle.slots[row]], _whole_steps(bundle, row, size)
            low, high = max(start, entry * steps), min(stop, (entry + 1) * steps)
            for column in range(0, width if low < high else 0, _TILE_WIDTH):
                for span in range(blocks):
                    base = (table[entry + span] * kv_heads + bundle.kv_head - entry) * steps + low
                    for v in range(CACHE_VECTORS):
                        starts[span, v] = base * width + min(column + v * LANES, width - LANES)
                for q in range(row * heads, (row + together) * heads, CACHE_ROWS):
                    c = sums, q * sums.shape[1] + column, sums.shape[1]
                    a = weights, q * weights.shape[1] + low - origin, weights.shape[1]
                    count = min(CACHE_ROWS, (row + together) * heads - q)
                    cache_tile(c, a, (values, starts, width), count, (blocks, high - low), True)
        entry += blocks


@inlined
def _divide(out: np.ndarray, sums: np.ndarray) -> None:
    for i in range(0, len(out), LANES):
        store(out, i, first(len(out) - i), load(sums, i, ALL, 0.0) / sums[-1])
