"""Flash-style grouped-query attention over the paged cache.

A program serves one KV head and a tile of lanes, where a lane is a (row, query head) pair of one
sequence. Decode and prefill use tiles of different widths, and give the same bits because:

- Tiles of keys start at fixed absolute positions, and one that a lane cannot see leaves its sums as
  they were.
- Floats are summed across keys or dimensions only by the tensor cores, with one kind of
  instruction. The other reductions are a maximum and an integer sum, which no order can change.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cache_formats import are_per_token
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.activation import capped
from tokenshard.kernels.cuda.attention_split import (
    ANY_LANES,
    NO_PEAK,
    SPAN,
    deal,
    find_sequence,
    measure_sequence,
    merge,
    merge_softmaxes,
    start_softmax,
)
from tokenshard.kernels.cuda.cache_formats import decode, for_cache, load_scale, scale_pointers
from tokenshard.kernels.cuda.rope import cache_index
from tokenshard.kernels.cuda.runtime import dot
from tokenshard.kernels.interface import Batch, Canvases, Heads, KVCache
from tokenshard.utils import cdiv

NO_WINDOW = 2**30
ONE_BITS = tl.constexpr(0x3F800000)  # of the float32 1.0
ONE_ULP = tl.constexpr(2.0**-23)


@dataclass(frozen=True, slots=True)
class Tiling:
    lanes: int
    warps: int
    stages: int
    pool: int  # Long sequences are split until the batch has about this many programs.
    keys: int = 64  # This decides the bits, so the tilings of one kind of head agree on it.


def tilings_for(dim: int, dtype: torch.dtype, scales_per_token: bool) -> tuple[Tiling, ...]:
    """The tilings for heads of this size. A sequence takes the first that holds all its lanes.

    One that fits none takes the last.
    """
    if dim == 256 and dtype.itemsize == 2 and runtime.has_wide_tensor_cores():
        # Half as many keys leave shared memory for the tiles that load ahead.
        if runtime.architecture() >= 100:  # Eight warps can share 64 lanes here, and 128 spill.
            return (Tiling(64, 8, 5, 512, keys=32),)
        return Tiling(64, 4, 5, 512, keys=32), Tiling(128, 8, 5, 256, keys=32)
    if dim * dtype.itemsize > 256:
        return (Tiling(32, 8, 1, 512, keys=64 if dim * dtype.itemsize <= 512 else 32),)
    # With fewer than 64 lanes, Triton would not use the wide instruction that prefill uses.
    decode_lanes = 64 if runtime.has_wide_tensor_cores() else 32
    # Without that instruction, 128 lanes leave no registers for the scales of a tile's tokens.
    prefill_lanes = 64 if scales_per_token and not runtime.has_wide_tensor_cores() else 128
    # Five stages load keys and values two tiles ahead, and their block ids two tiles before that.
    return Tiling(decode_lanes, 4, 5, 1024), Tiling(prefill_lanes, 8, 5, 256)


@triton.jit
def _sum_shares(shares: tl.tensor) -> tl.tensor:
    """The sum of each row of numbers from 0 to 1, with the same bits in any order.

    Adding 1 rounds a share to a multiple of 2**-23, and leaves that multiple in the float's bits.
    """
    multiples = (shares + 1).to(tl.int32, bitcast=True) - ONE_BITS
    return tl.sum(multiples, 1)[:, None].to(tl.float32) * ONE_ULP


@runtime.kernel("queries", "keys", "values", "out", "totals")
def _attend(
    queries: tl.tensor,  # [rows, query_heads, DIM]; likewise `out`
    keys: tl.tensor,  # [blocks, kv_heads, BLOCK_SIZE, DIM]; likewise `values`
    values: tl.tensor,
    scales: tl.tensor,  # as in `KVCache`
    out: tl.tensor,
    totals: tl.tensor,  # This and the next five are as in `Split`.
    peaks: tl.tensor,
    weights: tl.tensor,
    quotas: tl.tensor,
    program_starts: tl.tensor,
    partial_starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    block_tables: tl.tensor,
    canvas_starts: tl.tensor,  # as in `Canvases`, or None
    sinks: tl.tensor,  # float32 [query_heads], or None
    sequences: tl.int32,
    max_blocks: tl.int32,
    query_heads: tl.int32,
    kv_heads: tl.int32,
    head_offset: tl.int32,
    window: tl.int32,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,  # of the scores before they are scaled, or None
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_DIM: tl.constexpr,
    LANES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    program, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    if program >= tl.load(program_starts + sequences):
        return
    sequence, quota = find_sequence(program_starts, sequences, program), tl.load(quotas)
    first_row, rows, first_span, spans = measure_sequence(
        row_starts, positions, sequence, sequences, window
    )
    # Programs count down from a sequence's last tile, so that the longest ones start first.
    index, parts = tl.load(program_starts + sequence + 1) - 1 - program, tl.cdiv(spans, quota)
    first_lane, first_span_here = index // parts * LANES, first_span + index % parts * quota

    # Some lane sees each key in [start, end). The block table may be stale outside that range.
    first_position = tl.load(positions + first_row).to(tl.int32)
    start = tl.maximum(first_position + first_lane // GROUP - window + 1, 0)
    end = first_position + tl.minimum((first_lane + LANES - 1) // GROUP + 1, rows)
    slot = tl.load(slots + first_row)
    if canvas_starts is not None:
        in_canvas = tl.load(canvas_starts + slot) >= 0
        start = tl.where(in_canvas, tl.maximum(first_position - window + 1, 0), start)
        end = tl.where(in_canvas, first_position + rows, end)
    start = tl.maximum(start, first_span_here * SPAN)
    end = tl.minimum(end, (first_span_here + quota) * SPAN)
    length, table = tl.maximum(end - start, 0).to(tl.uint32), block_tables + slot * max_blocks

    within = tl.arange(0, LANES)[:, None]
    lane = first_lane + within
    row, head = lane // GROUP, kv_head * GROUP + lane % GROUP - head_offset
    live = (row < rows) & (head >= 0) & (head < query_heads)
    position = first_position + row
    vector = (first_row + row).to(tl.int64) * query_heads + head
    i = tl.arange(0, TILE_DIM)[None, :]
    query = tl.load(queries + vector * DIM + i, live & (i < DIM), 0.0)

    peak, weight = start_softmax(sinks, head, live)
    total = tl.full((LANES, TILE_DIM), 0, tl.float32)
    for span in range(start // SPAN, tl.cdiv(end, SPAN)):
        span_peak = tl.full((LANES, 1), NO_PEAK, tl.float32)
        span_weight = tl.full((LANES, 1), 0, tl.float32)
        span_total = tl.full((LANES, TILE_DIM), 0, tl.float32)
        first_tile = tl.maximum(span * SPAN, start // TILE_KEYS * TILE_KEYS)
        for tile in range(first_tile, tl.minimum((span + 1) * SPAN, end), TILE_KEYS):
            at = tile + tl.arange(0, TILE_KEYS)
            wanted = (at - start).to(tl.uint32) < length  # One comparison takes fewer registers.
            block = tl.load(table + at // BLOCK_SIZE, wanted, 0)
            cached = cache_index(block, kv_head, at, kv_heads, BLOCK_SIZE)[:, None] * DIM + i
            key = tl.load(keys + cached, wanted[:, None] & (i < DIM), 0.0)
            value = tl.load(values + cached, wanted[:, None] & (i < DIM), 0.0)
            if scales is not None:
                place = at[:, None] % BLOCK_SIZE
                key_scale, value_scale = scale_pointers(
                    scales, block[:, None], kv_head, place, kv_heads, BLOCK_SIZE, PER_TOKEN
                )
                key = decode(key, load_scale(key_scale, wanted[:, None], PER_TOKEN))
                value = decode(value, load_scale(value_scale, wanted[:, None], PER_TOKEN))
            key, value = key.to(query.dtype), value.to(query.dtype)

            scores = dot(query, tl.trans(key), tl.full((LANES, TILE_KEYS), 0, tl.float32))
            if CAP is not None:
                scores = capped(scores, CAP)
            # Without its sign, a later key's age is past any window.
            seen = (position - at[None, :]).to(tl.uint32) < window.to(tl.uint32)
            if canvas_starts is not None:
                seen |= in_canvas & wanted[None, :]
            scores = tl.where(seen, scores * SCALE, -float("inf"))
            new_peak = tl.maximum(span_peak, tl.max(scores, 1)[:, None])
            fade, shares = tl.exp2(span_peak - new_peak), tl.exp2(scores - new_peak)
            span_peak = new_peak
            span_weight = span_weight * fade + _sum_shares(shares)
            # A share of zero hides a value, because the cache holds only finite ones.
            span_total = dot(shares.to(value.dtype), value, span_total * fade)
        if parts > 1:
            # The lanes of a span lie together, so their addresses take few registers.
            partial = tl.load(partial_starts + sequence) + (span - first_span) * rows
            partial = (partial * kv_heads + kv_head * rows) * GROUP + first_lane
            stored = within < rows * GROUP - first_lane
            tl.store(peaks + partial + within, span_peak, stored)
            tl.store(weights + partial + within, span_weight, stored)
            tl.store(totals + partial * DIM + (within * DIM + i), span_total, stored & (i < DIM))
        else:
            peak, weight, total = merge_softmaxes(
                peak, weight, total, span_peak, span_weight, span_total
            )
    if parts == 1:
        tl.store(out + vector * DIM + i, total * tl.div_rn(1.0, weight), live & (i < DIM))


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
    canvas_starts = canvases.starts if canvases else None
    window = min(window or NO_WINDOW, NO_WINDOW)
    queries, out = runtime.align(for_cache(queries, cache.keys)), torch.empty_like(queries)
    tile_dim = max(triton.next_power_of_2(heads.dim), 16)
    tilings = tilings_for(tile_dim, queries.dtype, are_per_token(cache.scales))
    fewest = 1
    for tiling in tilings:
        most = ANY_LANES if tiling is tilings[-1] else tiling.lanes
        # An unused tiling gets an empty grid, so that the first call compiles all that any needs.
        if is_used := fewest == 1 or batch.max_rows * heads.group >= fewest:
            split = deal(
                heads, batch, window, tiling.lanes, cdiv(tiling.pool, heads.kv), fewest, most
            )
        runtime.launch(
            _attend,
            (split.programs * heads.kv if is_used else 0,),
            queries,
            cache.keys,
            cache.values,
            cache.scales,
            out,
            split.totals,
            split.peaks,
            split.weights,
            split.quota,
            split.program_starts,
            split.partial_starts,
            batch.slots,
            batch.positions,
            batch.row_starts,
            cache.block_tables,
            canvas_starts,
            sinks,
            len(batch.row_starts) - 1,
            cache.block_tables.stride(0),
            heads.queries,
            heads.kv,
            heads.offset,
            window,
            SCALE=scale * math.log2(math.e),
            CAP=soft_cap / scale if soft_cap else None,
            GROUP=heads.group,
            DIM=heads.dim,
            BLOCK_SIZE=cache.block_size,
            TILE_DIM=tile_dim,
            LANES=tiling.lanes,
            TILE_KEYS=tiling.keys,
            PER_TOKEN=are_per_token(cache.scales),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if is_used:
            merge(out, split, heads, batch, window, canvas_starts, sinks)
        fewest = most + 1
    return out
