"""Attention over latents, a stripe at a time. `kernels.latent` has the order of sums.

Scores have a head in each lane, so no sum crosses lanes, and a head's bits do not depend on which
other heads are there.
"""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.cache_formats import as_scales, read, scale_at
from tokenshard.kernels.cpu.indexer import TILE_KEYS, key_tiles, position_of
from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.latent import (
    by_head,
    locate,
    multiply,
    paging,
    transpose_heads,
)
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import NO_CANDIDATE, NO_PEAK, PARTIAL_EXTRA, LatentCache
from tokenshard.protocol.states import STRIPES

_ALL_POSITIONS = np.empty((0, 0), np.int64)
_WEIGHT, _PEAK = -2, -1  # the places of the sum of weights and the best score in a partial softmax


def attend_latents(
    queries: Tensor,
    value_dim: int,
    scale: float,
    selected: Tensor | None,
    batch: Batch,
    cache: LatentCache,
) -> Tensor:
    rows, dim, parts = len(queries), cache.keys.shape[2], threads()
    stripes, heads = STRIPES // cache.ranks, queries.shape[1] // dim
    out = activations(rows, stripes * heads * (value_dim + PARTIAL_EXTRA))
    lanes = heads + -heads % LANES
    launch(
        _attend_latents,
        rows,
        out.numpy().reshape(rows, stripes, heads, value_dim + PARTIAL_EXTRA),
        by_head(queries, dim),
        float(scale),
        _ALL_POSITIONS if selected is None else selected.numpy(),
        *paging(batch, cache),
        as_scales(cache.scales),
        cache.latent_dim,
        *key_tiles(heads, dim),
        by_head(activations(parts, 3 * lanes), lanes),
    )
    return out


def merge_partials(partials: Tensor, heads: int, value_dim: int) -> Tensor:
    return _merged(partials, heads, value_dim, value_dim + PARTIAL_EXTRA)


def finish_partials(partials: Tensor, heads: int, value_dim: int, dtype: torch.dtype) -> Tensor:
    return _merged(partials, heads, value_dim, value_dim)


def _merged(partials: Tensor, heads: int, value_dim: int, out_dim: int) -> Tensor:
    rows, width = len(partials), value_dim + PARTIAL_EXTRA
    out, count = activations(rows, heads * out_dim), partials.shape[1] // (heads * width)
    by_part = partials.numpy().reshape(rows, count, heads, width)
    launch(_merge_partials, rows, by_head(out, out_dim), by_part)
    return out


@helper
def _attend_latents(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    queries: np.ndarray,
    scale: float,
    selected: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    cache: np.ndarray,
    rank: int,
    ranks: int,
    scales: np.ndarray,
    split: int,
    transposed: np.ndarray,  # this and the next three are scratch memory, a share for each part
    keys: np.ndarray,
    scores: np.ndarray,
    softmaxes: np.ndarray,
) -> None:
    _, stripes, heads, width = out.shape
    softmax, transposed_row = softmaxes[part], -1
    # Parts take tasks in turn, because a prompt's later rows cost more.
    for task in range(part, rows * stripes, parts):
        row, index = divmod(task, stripes)
        stripe, partial, table = rank + index * ranks, out[row, index], tables[slots[row]]
        start, stop = 0, (positions[row] + STRIPES - stripe) // STRIPES
        if len(selected):
            start, stop = _before(selected[row], stripe), _before(selected[row], stripe + 1)
        if start < stop and row != transposed_row:
            transpose_heads(transposed[part], queries[row])
            transposed_row = row
        partial[:] = 0
        softmax[0], softmax[1] = NO_PEAK, 0
        for tile in range(start, stop, TILE_KEYS):
            count = min(TILE_KEYS, stop - tile)
            for i in range(tile, tile + count):
                position = position_of(selected[row, i]) if len(selected) else i * STRIPES + stripe
                block, place = locate(cache, table, position, ranks)
                key, stored = keys[part, i - tile], cache[block, place]
                read(key[:split], stored[:split], scale_at(scales, (block, 0, 0, place)))
                read(key[split:], stored[split:], scale_at(scales, (block, 1, 0, place)))
            shares = scores[part, :count]
            multiply(shares, keys[part, :count], transposed[part], False)
            _advance(softmax, shares, scale)
            for head in range(heads):
                for i in range(width - PARTIAL_EXTRA):
                    partial[head, i] *= softmax[2, head]
            values = keys[part, :count, : width - PARTIAL_EXTRA]
            multiply(partial, shares[:, :heads].T, values, True)
        for head in range(heads):
            partial[head, _PEAK], partial[head, _WEIGHT] = softmax[0, head], softmax[1, head]


@helper
def _before(selected: np.ndarray, stripe: int) -> int:
    """How many of a row's candidates lie in earlier stripes."""
    count = 0
    for candidate in selected:
        count += (candidate != NO_CANDIDATE) & (position_of(candidate) % STRIPES < stripe)
    return count


@helper
def _advance(softmax: np.ndarray, scores: np.ndarray, scale: float) -> None:
    """Turn a tile of scores [keys, heads] into weights.

    `softmax` is [3, heads]: the best score so far, the sum of weights, and the factor by which this
    tile makes earlier sums fade.
    """
    for i in range(0, scores.shape[1], LANES):
        old = peak = load(softmax[0], i, ALL, 0.0)
        for key in range(len(scores)):
            peak = simd.maximum(load(scores[key], i, ALL, 0.0) * scale, peak)
        fade = simd.exp(old - peak)
        weight = load(softmax[1], i, ALL, 0.0) * fade
        for key in range(len(scores)):
            shares = simd.exp(load(scores[key], i, ALL, 0.0) * scale - peak)
            store(scores[key], i, ALL, shares)
            weight = weight + shares
        store(softmax[0], i, ALL, peak)
        store(softmax[1], i, ALL, weight)
        store(softmax[2], i, ALL, fade)


@helper
def _merge_partials(
    part: int, parts: int, rows: int, out: np.ndarray, partials: np.ndarray
) -> None:
    """`out` gets the merged partial softmax if it is wide enough, and else the quotient."""
    _, count, heads, width = partials.shape
    for task in share(rows * heads, part, parts):
        row, head = divmod(task, heads)
        half = count // 2
        while half:
            for i in range(half):
                _merge_pair(partials[row, i, head], partials[row, half + i, head])
            half //= 2
        merged = partials[row, 0, head]
        divisor = merged[_WEIGHT] if out.shape[2] < width else np.float32(1)
        for i in range(out.shape[2]):
            out[row, head, i] = merged[i] / divisor


@helper
def _merge_pair(a: np.ndarray, b: np.ndarray) -> None:
    peak, sums = max(a[_PEAK], b[_PEAK]), len(a) - 1
    a_fade, b_fade = simd.exp(simd.splat(a[_PEAK] - peak)), simd.exp(simd.splat(b[_PEAK] - peak))
    for i in range(0, sums, LANES):
        lanes = first(sums - i)
        store(a, i, lanes, load(a, i, lanes, 0.0) * a_fade + load(b, i, lanes, 0.0) * b_fade)
    a[_PEAK] = peak
