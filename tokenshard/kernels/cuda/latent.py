"""What comes before and after latent attention: norms, rotations, the cache, per-head products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cache_formats import are_per_token
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.cache_formats import choose_scale, encode
from tokenshard.kernels.cuda.runtime import dot
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import LatentCache, PairRope, PrefixNorm
from tokenshard.utils import cdiv

# There is one tiling, so that a row has the same bits in any batch.
TILE_ROWS, TILE_COLUMNS, STEP = tl.constexpr(32), tl.constexpr(64), tl.constexpr(64)


def tile_for(width: int) -> int:
    """The least size of a tile that holds this many columns, and that tensor cores take."""
    return max(triton.next_power_of_2(width), 16)


def paging(batch: Batch, cache: LatentCache) -> tuple[Tensor | int, ...]:
    """The arguments that say where each row's keys lie.

    The number of ranks is no constant, so that one binary serves them all and sums alike.
    """
    tables = cache.block_tables, cache.block_tables.stride(0)
    return cache.keys, batch.slots, batch.positions, *tables, cache.rank, cache.ranks


@triton.jit
def cache_row(
    table: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    ranks: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where a position that this rank holds lies, counted through all the blocks of its cache."""
    block = tl.load(table + position // BLOCK_SIZE, wanted, 0).to(tl.int64)
    return block * (BLOCK_SIZE // ranks) + position % BLOCK_SIZE // ranks


@triton.jit
def scales_of_row(
    scales: tl.tensor,
    row: tl.tensor,  # from `cache_row`
    position: tl.tensor,
    ranks: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the scales of a latent and of its rotary part lie."""
    place = position % BLOCK_SIZE // ranks
    if PER_TOKEN:
        of_latent = scales + 2 * row - place
        of_rest = of_latent + BLOCK_SIZE // ranks
    else:
        of_latent, of_rest = scales, scales + 1
    return of_latent, of_rest


@triton.jit
def _normed(
    head: tl.tensor,
    column: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
) -> tl.tensor:
    value = tl.load(head + column, column < DIM, 0.0).to(tl.float32)
    if NORMED > 0:
        normed = (value - mean) * scale * tl.load(weight + column, column < NORMED, 0.0)
        if bias is not None:
            normed += tl.load(bias + column, column < NORMED, 0.0)
        value = tl.where(column < NORMED, normed, value)
    return value


@runtime.kernel("x", "out")
def _norm_and_rotate(
    x: tl.tensor,  # [rows, heads, DIM], as is `out`
    out: tl.tensor,
    weight: tl.tensor,  # float32 [NORMED], or None; likewise `bias`
    bias: tl.tensor,
    rotary: tl.tensor,  # float32 [positions, ROTATED], or None
    positions: tl.tensor,
    eps: tl.float32,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    START: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    at, mean, scale = (row * tl.num_programs(1) + tl.program_id(1)) * DIM, 0.0, 1.0
    if NORMED > 0:
        centred = tl.load(x + at + column, column < NORMED, 0.0).to(tl.float32)
        if bias is not None:
            mean = tl.sum(centred) / NORMED
            centred = tl.where(column < NORMED, centred - mean, 0.0)
        scale = tl.rsqrt(tl.sum(centred * centred) / NORMED + eps)
    value = _normed(x + at, column, weight, bias, mean, scale, DIM, NORMED)
    if ROTATED > 0:
        place = column - START
        rotates = (place >= 0) & (place < ROTATED)
        partner = tl.where(rotates, START + (place ^ 1), DIM)
        other = _normed(x + at, partner, weight, bias, mean, scale, DIM, NORMED)
        angles = rotary + tl.load(positions + row) * ROTATED + place // 2
        cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + ROTATED // 2, rotates, 0.0)
        value = value * cos + tl.where(place % 2 == 0, -other, other) * sin
    tl.store(out + at + column, value, column < DIM)


def norm_and_rotate(
    x: Tensor, dim: int, norm: PrefixNorm | None, rope: PairRope | None, batch: Batch
) -> Tensor:
    out, tile = torch.empty_like(x), triton.next_power_of_2(dim)
    runtime.launch(
        _norm_and_rotate,
        (len(x), x.shape[1] // dim),
        runtime.align(x),
        out,
        norm.weight if norm else None,
        norm.bias if norm else None,
        rope.table if rope else None,
        batch.positions,
        float(norm.eps) if norm else 0.0,
        DIM=dim,
        NORMED=len(norm.weight) if norm else 0,
        START=rope.start if rope else 0,
        ROTATED=rope.table.shape[1] if rope else 0,
        TILE=tile,
        num_warps=min(cdiv(tile, 256), 8),
    )
    return out


@runtime.kernel("x", "weight", "out")
def _multiply_heads(
    x: tl.tensor,  # [rows, heads, INPUTS + REST]
    weight: tl.tensor,  # [heads, INPUTS, OUTPUTS]
    out: tl.tensor,  # [rows, heads, OUTPUTS + REST]
    rows: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    head, column = tl.program_id(1), tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    vector, column = row.to(tl.int64) * tl.num_programs(1) + head, column[None, :]
    x += vector * (INPUTS + REST)
    out += vector * (OUTPUTS + REST) + column
    weight += head * INPUTS * OUTPUTS + column
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for step in range(0, INPUTS, STEP):
        k = step + tl.arange(0, STEP)
        left = tl.load(x + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0.0)
        inside = (k[:, None] < INPUTS) & (column < OUTPUTS)
        total = dot(left, tl.load(weight + k[:, None] * OUTPUTS, inside, 0.0), total)
    tl.store(out, total, (row < rows) & (column < OUTPUTS))
    if REST > 0:
        passes = (row < rows) & (column < REST)
        tl.store(out + OUTPUTS, tl.load(x + INPUTS + column, passes), passes)


def multiply_heads(x: Tensor, weight: Tensor) -> Tensor:
    rows, (heads, inputs, outputs) = len(x), weight.shape
    rest = x.shape[1] // heads - inputs
    out = x.new_empty(rows, heads * (outputs + rest))
    grid = cdiv(rows, TILE_ROWS.value), heads, cdiv(max(outputs, rest), TILE_COLUMNS.value)
    tensors = runtime.align(x), runtime.align(weight), out
    runtime.launch(_multiply_heads, grid, *tensors, rows, INPUTS=inputs, OUTPUTS=outputs, REST=rest)
    return out


@runtime.kernel("keys", "cache")
def _cache_keys(
    keys: tl.tensor,  # [rows, DIM]
    cache: tl.tensor,  # [blocks, BLOCK_SIZE / ranks, DIM]
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    max_blocks: tl.int32,
    rank: tl.int32,
    ranks: tl.int32,
    scales: tl.tensor,  # This and LATENT are as in `LatentCache`.
    LATENT: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    position = tl.load(positions + row).to(tl.int32)
    if position % ranks != rank:
        return
    table = block_tables + tl.load(slots + row) * max_blocks
    key = tl.load(keys + row * DIM + column, column < DIM, 0.0).to(tl.float32)
    at = cache_row(table, position, True, ranks, BLOCK_SIZE)
    if scales is None:
        # An infinite key could score minus infinity and go unnoticed. This makes it NaN, also if
        # it is rounding to float16 that overflows.
        stored = key.to(cache.dtype.element_ty).to(tl.float32) * 0 + key
    else:
        of_latent, of_rest = scales_of_row(scales, at, position, ranks, BLOCK_SIZE, PER_TOKEN)
        size, in_latent = tl.abs(key), column < LATENT
        first = choose_scale(of_latent, tl.max(tl.where(in_latent, size, 0.0)), True, PER_TOKEN)
        second = choose_scale(of_rest, tl.max(tl.where(in_latent, 0.0, size)), True, PER_TOKEN)
        stored = encode(key, tl.where(in_latent, first, second))
    tl.store(cache + at * DIM + column, stored, column < DIM)


def cache_keys(keys: Tensor, batch: Batch, cache: LatentCache) -> None:
    rows, dim = keys.shape
    runtime.launch(
        _cache_keys,
        (rows,),
        runtime.align(keys),
        *paging(batch, cache),
        cache.scales,
        LATENT=cache.latent_dim,
        DIM=dim,
        BLOCK_SIZE=cache.block_size,
        TILE=triton.next_power_of_2(dim),
        PER_TOKEN=are_per_token(cache.scales),
    )
