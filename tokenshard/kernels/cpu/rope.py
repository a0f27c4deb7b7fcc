"""The KV cache's layout, and the operation that norms, rotates and caches heads.

A block holds keys as [heads, dim, positions] and values as [heads, positions, dim], so that both
products of attention run down their depth with no sum across lanes. If the model and the cache are
both bfloat16, every two steps of that depth are interleaved, which makes them the pairs of
`bfloat16.py`.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from tokenshard.kernels.cpu.cache_formats import as_elements, as_scales, write
from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.norm import divide_by_rms, normalise, sum_of, sum_of_squares
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.simd import I64, LANES, address, first, load, prefetch_all, store
from tokenshard.kernels.cpu.tiles import rolled_loop
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache

_NO_ROWS = np.empty((0, 0), np.float32)


def block_shapes(
    heads: Heads, block_size: int, dtype: torch.dtype, pairs: bool = False
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    whole_vectors = heads.dim + -heads.dim % LANES
    size = 2 if pairs and dtype == torch.bfloat16 else 1
    keys = heads.kv, heads.dim // size, block_size * size
    return keys, (heads.kv, block_size // size, whole_vectors * size)


def holds_pairs(cache: KVCache) -> bool:
    return cache.keys.shape[3] > cache.block_size


def paging(batch: Batch, cache: KVCache) -> tuple[np.ndarray, ...]:
    """The operands that say where each row's keys and values lie."""
    return batch.slots.numpy(), batch.positions.numpy(), cache.block_tables.numpy()


def head_squares(qkv: Tensor, heads: Heads) -> Tensor:
    out = activations(len(qkv), heads.queries + heads.kv)
    by_head = qkv.numpy().reshape(len(qkv), heads.queries + 2 * heads.kv, heads.dim)
    launch(_head_squares, len(qkv), out.numpy(), by_head)
    return out


@helper
def _head_squares(part: int, parts: int, rows: int, out: np.ndarray, qkv: np.ndarray) -> None:
    for row in share(rows, part, parts):
        for head in range(out.shape[1]):
            out[row, head] = sum_of_squares(qkv[row, head])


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
    rows = len(qkv)
    queries = activations(rows, heads.queries * heads.dim)
    launch(
        _rope_and_cache,
        rows,
        queries.numpy().reshape(rows, heads.queries, heads.dim),
        qkv.numpy().reshape(rows, heads.queries + 2 * heads.kv, heads.dim),
        _NO_ROWS if rotary is None else rotary.numpy(),
        optional(query_scales),
        optional(norm.query_weight if norm else None),
        optional(norm.key_weight if norm else None),
        optional(norm.value_weight if norm else None),
        _NO_ROWS if squares is None else squares.numpy(),
        heads.group,
        float(norm.eps) if norm else 0.0,
        *paging(batch, cache),
        as_elements(cache.keys),
        as_elements(cache.values),
        as_scales(cache.scales),
        int(holds_pairs(cache)),
        activations(threads(), heads.dim).numpy(),
        as_elements(activations(threads(), heads.dim).view(cache.keys.dtype)),
    )
    return queries


@helper
def _rope_and_cache(
    part: int,
    parts: int,
    rows: int,
    queries: np.ndarray,
    qkv: np.ndarray,
    rotary: np.ndarray,
    query_scales: np.ndarray,
    query_norm: np.ndarray,
    key_norm: np.ndarray,
    value_norm: np.ndarray,
    squares: np.ndarray,
    group: int,
    eps: float,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scales: np.ndarray,
    pairs: int,
    scratch: np.ndarray,
    stored_scratch: np.ndarray,  # of the cache's dtype
) -> None:
    _, query_heads, dim = queries.shape
    rotated, stored = scratch[part], stored_scratch[part][:dim]
    size = 2 if keys.itemsize == 2 and pairs else 1  # For other caches, this is a constant.
    kv_heads, block_size = keys.shape[1], keys.shape[3] // size
    all_queries = squares.shape[1] // (group + 1) * group
    norm_step = dim if all_queries else 0  # A norm that spans heads has weights for each.
    for row in share(rows, part, parts):
        prefetch_all(qkv[min(row + 2, rows - 1)])
        prefetch_all(queries[min(row + 2, rows - 1)])
        angles = rotary[positions[row]]
        query_squares, key_squares = squares[row][:all_queries], squares[row][all_queries:]
        for head in range(query_heads):
            query, weight = queries[row, head], query_norm[head * norm_step :]
            _rotate(query, qkv[row, head], angles, weight, query_squares, eps)
            for i in range(dim if len(query_scales) else 0):
                query[i] *= query_scales[positions[row]]
        block = tables[slots[row], positions[row] // block_size]
        place = positions[row] % block_size
        for head in range(kv_heads):
            weight = key_norm[head * norm_step :]
            _rotate(rotated, qkv[row, query_heads + head], angles, weight, key_squares, eps)
            write(stored, rotated, scales, (block, 0, head, place))
            _scatter(keys[block, head], place * size, (stored, size, keys.shape[3]))
            value = qkv[row, query_heads + kv_heads + head]
            if len(value_norm):
                normalise(rotated, value, value_norm, eps)
                value = rotated
            write(stored, value, scales, (block, 1, head, place))
            _scatter(values[block, head, place // size], place % size, (stored, 1, size))


@intrinsic
def _scatter(_: Any, target: Any, start: Any, runs: Any) -> Any:
    """Copy `source` in runs of `size`, to every `stride` elements of `target` from `start` on.

    `runs` is (source, size, stride), and the size is 1 or 2. LLVM would use its slow scatters.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, size, stride = cgutils.unpack_tuple(builder, args[2])
        source = context.make_array(runs[0])(context, builder, source)
        origin = address(context, builder, target, args[0], args[1])
        with builder.if_else(builder.icmp_signed("==", size, I64(1))) as branches:
            for count, branch in enumerate(branches, start=1):
                run = ir.IntType(count * target.dtype.bitwidth).as_pointer()
                with branch, rolled_loop(builder, builder.udiv(source.nitems, I64(count))) as i:
                    own = builder.load(builder.gep(builder.bitcast(source.data, run), [i]), align=1)
                    place = builder.bitcast(builder.gep(origin, [builder.mul(i, stride)]), run)
                    builder.store(own, place, align=1)

    kinds = types.Tuple([runs[0], types.int64, types.int64])
    return types.void(target, types.int64, kinds), generate


@helper
def _rotate(
    out: np.ndarray,
    head: np.ndarray,
    angles: np.ndarray,
    norm: np.ndarray,
    squares: np.ndarray,  # of all the heads that the norm spans, or empty
    eps: float,
) -> None:
    if len(norm):
        total = sum_of(squares) if len(squares) else sum_of_squares(head)
        divide_by_rms(out, head, norm, total / (max(len(squares), 1) * len(head)), eps)
        head = out
    half = len(angles) // 2
    for i in range(2 * half, len(head), LANES):  # These dimensions do not rotate.
        store(out, i, first(len(head) - i), load(head, i, first(len(head) - i), 0.0))
    for i in range(0, half, LANES):
        lanes = first(half - i)
        x, y = load(head, i, lanes, 0.0), load(head, half + i, lanes, 0.0)
        cos, sin = load(angles, i, lanes, 0.0), load(angles, half + i, lanes, 0.0)
        store(out, i, lanes, x * cos - y * sin)
        store(out, half + i, lanes, y * cos + x * sin)
