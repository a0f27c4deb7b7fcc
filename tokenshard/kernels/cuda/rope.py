"""The KV cache's layout, and the kernel that norms, rotates and caches heads.

Attention hides a position by giving its value a weight of zero, which would not hide a NaN or an
infinity. So if a head's key or value holds one, the key is cached as NaN and the value as zero. The
rows that attend to that position then come out as NaN, and no other row can tell.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cache_formats import are_per_token
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.cache_formats import choose_scale, encode, scale_pointers
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.utils import cdiv

TILE_VECTORS = tl.constexpr(16)  # (row, head) pairs


def block_shapes(
    heads: Heads, block_size: int, dtype: torch.dtype
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = (heads.kv, block_size, heads.dim)
    return shape, shape


@triton.jit
def cache_index(
    block: tl.tensor,
    kv_head: tl.tensor,
    position: tl.tensor,
    kv_heads: tl.tensor,
    block_size: tl.tensor,
) -> tl.tensor:
    """Where a head's vector lies in the cache, counted in vectors."""
    return (block.to(tl.int64) * kv_heads + kv_head) * block_size + position % block_size


@runtime.kernel("qkv")
def _head_squares(
    qkv: tl.tensor,  # [rows, query_heads + 2 * kv_heads, DIM]
    out: tl.tensor,  # float32 [rows, query_heads + kv_heads]
    kv_heads: tl.int32,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    row, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    i = tl.arange(0, TILE_DIM)
    x = tl.load(qkv + (row * (heads + kv_heads) + head) * DIM + i, i < DIM, 0.0).to(tl.float32)
    tl.store(out + row * heads + head, tl.sum(x * x))


def head_squares(qkv: Tensor, heads: Heads) -> Tensor:
    grid = len(qkv), heads.queries + heads.kv
    out, tile = qkv.new_empty(grid, dtype=torch.float32), triton.next_power_of_2(heads.dim)
    runtime.launch(
        _head_squares,
        grid,
        runtime.align(qkv),
        out,
        heads.kv,
        DIM=heads.dim,
        TILE_DIM=tile,
        num_warps=1,
    )
    return out


@runtime.kernel("qkv", "rotary", "queries", "keys", "values")
def _rope_and_cache(
    qkv: tl.tensor,  # [rows, query_heads + 2 * kv_heads, 2 * HALF]
    rotary: tl.tensor,  # float32 [positions, 2 * TURNING], or None
    query_weight: tl.tensor,  # float32 [2 * HALF], or None; likewise the next two
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    squares: tl.tensor,  # float32 [rows, ALL_QUERIES + ALL_KEYS], or None
    query_scales: tl.tensor,  # float32 [positions], or None
    queries: tl.tensor,  # [rows, query_heads, 2 * HALF]
    keys: tl.tensor,  # [blocks, kv_heads, block_size, 2 * HALF]; likewise `values`
    values: tl.tensor,
    scales: tl.tensor,  # as in `KVCache`
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    rows: tl.int32,
    max_blocks: tl.int32,
    block_size: tl.int32,
    query_heads: tl.int32,
    kv_heads: tl.int32,
    eps: tl.float32,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,  # the pairs of dimensions that rotate
    TILE_HALF: tl.constexpr,
    ALL_QUERIES: tl.constexpr,  # This and the next two describe `squares`.
    ALL_KEYS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    # A vector is a query or a key. Each key brings its value along.
    rotated_heads = query_heads + kv_heads
    vector = tl.program_id(0) * TILE_VECTORS + tl.arange(0, TILE_VECTORS)[:, None]
    row, head = (vector // rotated_heads).to(tl.int64), vector % rotated_heads
    i = tl.arange(0, TILE_HALF)[None, :]
    # Lane `i` holds the dimensions `j` and `j + gap`. The first lanes hold the pairs that rotate.
    if TURNING == HALF:
        j, gap = i, HALF
    else:
        j, gap = (
            tl.where(i < TURNING, i, i + TURNING),
            tl.where(i < TURNING, TURNING, HALF - TURNING),
        )
    live = row < rows
    inside = live & (i < HALF)
    is_query = head < query_heads
    in_key = inside & ~is_query

    source = qkv + (row * (rotated_heads + kv_heads) + head) * (2 * HALF) + j
    low, high = _load_halves(source, inside, gap)
    value_low, value_high = _load_halves(source + kv_heads * (2 * HALF), in_key, gap)
    if squares is not None:
        other = tl.arange(0, TILE_HEADS)[None, :]
        count, first = tl.where(is_query, ALL_QUERIES, ALL_KEYS), tl.where(is_query, 0, ALL_QUERIES)
        at = squares + row * (ALL_QUERIES + ALL_KEYS) + first + other
        total = tl.sum(tl.load(at, live & (other < count), 0.0), 1)[:, None]
        scale = tl.rsqrt(total / (count * (2 * HALF)) + eps)
        own = tl.where(is_query, head, head - query_heads) * (2 * HALF) + j
        weights = tl.where(is_query, query_weight + own, key_weight + own)
        weight_low, weight_high = _load_halves(weights, inside, gap)
        low, high = low * scale * weight_low, high * scale * weight_high
    elif query_weight is not None:
        scale = _norm_scale(low, high, eps, HALF)
        low = low * scale * _pick_weight(is_query, query_weight + j, key_weight + j, i < HALF)
        k = j + gap
        high = high * scale * _pick_weight(is_query, query_weight + k, key_weight + k, i < HALF)
    if value_weight is not None:
        scale = _norm_scale(value_low, value_high, eps, HALF)
        value_low = value_low * scale * tl.load(value_weight + j, i < HALF)
        value_high = value_high * scale * tl.load(value_weight + j + gap, i < HALF)

    position = tl.load(positions + row, live, 0).to(tl.int32)
    if rotary is not None:
        angles = rotary + position.to(tl.int64) * (2 * TURNING) + i
        turns = live & (i < TURNING)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNING, turns, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        factor = tl.load(query_scales + position, live & is_query, 1.0)
        low, high = low * factor, high * factor
    _store_halves(
        queries + (row * query_heads + head) * (2 * HALF) + j, low, high, inside & is_query, gap
    )

    if scales is None:
        # Both are checked as the cache will hold them, because rounding to float16 can overflow.
        stored: tl.constexpr = keys.dtype.element_ty
        low, high = low.to(stored), high.to(stored)
        value_low, value_high = value_low.to(stored), value_high.to(stored)
    finite = _is_finite(low) & _is_finite(high) & _is_finite(value_low) & _is_finite(value_high)
    bad = tl.max((in_key & ~finite).to(tl.int32), 1)[:, None] > 0
    low = tl.where(bad, float("nan"), low.to(tl.float32))
    high = tl.where(bad, float("nan"), high.to(tl.float32))
    value_low = tl.where(bad, 0.0, value_low.to(tl.float32))
    value_high = tl.where(bad, 0.0, value_high.to(tl.float32))

    table = block_tables + tl.load(slots + row, live, 0) * max_blocks
    block = tl.load(table + position // block_size, live, 0)
    kv_head, is_key = head - query_heads, live & ~is_query
    if scales is not None:
        key_scale, value_scale = scale_pointers(
            scales, block, kv_head, position % block_size, kv_heads, block_size, PER_TOKEN
        )
        low, high = _encode_halves(low, high, key_scale, is_key, in_key, PER_TOKEN)
        value_low, value_high = _encode_halves(
            value_low, value_high, value_scale, is_key, in_key, PER_TOKEN
        )
    cached = cache_index(block, kv_head, position, kv_heads, block_size) * (2 * HALF) + j
    _store_halves(keys + cached, low, high, in_key, gap)
    _store_halves(values + cached, value_low, value_high, in_key, gap)


@triton.jit
def _encode_halves(
    low: tl.tensor,
    high: tl.tensor,
    scale_pointer: tl.tensor,
    is_key: tl.tensor,
    in_key: tl.tensor,
    PER_TOKEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    largest = tl.max(tl.where(in_key, tl.maximum(tl.abs(low), tl.abs(high)), 0.0), 1)[:, None]
    scale = choose_scale(scale_pointer, largest, is_key, PER_TOKEN)
    return encode(low, scale), encode(high, scale)


@triton.jit
def _norm_scale(low: tl.tensor, high: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _load_halves(source: tl.tensor, mask: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.load(source, mask, 0.0), tl.load(source + gap, mask, 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _pick_weight(
    is_query: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(query_weight, mask), tl.load(key_weight, mask))


@triton.jit
def _store_halves(
    target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, gap: tl.tensor
) -> None:
    tl.store(target, low, mask)
    tl.store(target + gap, high, mask)


def rope_and_cache(
    qkv: Tensor,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    heads: Heads,
    batch: Batch,
    cache: KVCache,
    squares: Tensor | None = None,
    query_scales: Tensor | None = None,
) -> Tensor:
    queries = qkv.new_empty(len(qkv), heads.queries * heads.dim)
    all_keys = 0 if squares is None else squares.shape[1] // (heads.group + 1)
    runtime.launch(
        _rope_and_cache,
        (cdiv(len(qkv) * (heads.queries + heads.kv), TILE_VECTORS.value),),
        runtime.align(qkv),
        None if rotary is None else runtime.align(rotary),
        norm.query_weight if norm else None,
        norm.key_weight if norm else None,
        norm.value_weight if norm else None,
        squares,
        query_scales,
        queries,
        cache.keys,
        cache.values,
        cache.scales,
        batch.slots,
        batch.positions,
        cache.block_tables,
        len(qkv),
        cache.block_tables.stride(0),
        cache.block_size,
        heads.queries,
        heads.kv,
        norm.eps if norm else 0.0,
        HALF=heads.dim // 2,
        TURNING=0 if rotary is None else rotary.shape[1] // 2,
        TILE_HALF=triton.next_power_of_2(heads.dim // 2),
        ALL_QUERIES=all_keys * heads.group,
        ALL_KEYS=all_keys,
        TILE_HEADS=triton.next_power_of_2(all_keys * heads.group),
        PER_TOKEN=are_per_token(cache.scales),
    )
    return queries
