"""What comes before and after latent attention: norms, rotations, the cache, per-head products."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.cache_formats import as_elements, as_scales, write
from tokenshard.kernels.cpu.jit import helper, inlined, share
from tokenshard.kernels.cpu.norm import normalise
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.latent import LatentCache, PairRope, PrefixNorm

_NO_VECTOR, _NO_TABLE = np.empty(0, np.float32), np.empty((0, 0), np.float32)


def by_head(x: Tensor, dim: int) -> np.ndarray:
    """[rows, heads, dim], from [rows, heads * dim]."""
    return x.numpy().reshape(len(x), x.shape[1] // dim, dim)


def paging(batch: Batch, cache: LatentCache) -> tuple[np.ndarray | int, ...]:
    """The operands that say where each row's keys lie."""
    rows = batch.slots.numpy(), batch.positions.numpy()
    return *rows, cache.block_tables.numpy(), as_elements(cache.keys), cache.rank, cache.ranks


def norm_and_rotate(
    x: Tensor, dim: int, norm: PrefixNorm | None, rope: PairRope | None, batch: Batch
) -> Tensor:
    out = activations(*x.shape)
    launch(
        _norm_and_rotate,
        len(x),
        by_head(out, dim),
        by_head(x, dim),
        norm.weight.numpy() if norm else _NO_VECTOR,
        norm.bias.numpy() if norm and norm.bias is not None else _NO_VECTOR,
        float(norm.eps) if norm else 0.0,
        rope.table.numpy() if rope else _NO_TABLE,
        rope.start if rope else 0,
        batch.positions.numpy(),
    )
    return out


def multiply_heads(x: Tensor, weight: Tensor) -> Tensor:
    heads, inputs, outputs = weight.shape
    dim = x.shape[1] // heads
    out = activations(len(x), heads * (outputs + dim - inputs))
    arrays = by_head(out, outputs + dim - inputs), by_head(x, dim), weight.numpy()
    launch(_multiply_heads, len(x), *arrays)
    return out


def cache_keys(keys: Tensor, batch: Batch, cache: LatentCache) -> None:
    scales = as_scales(cache.scales), cache.latent_dim
    launch(_cache_keys, len(keys), keys.numpy(), *paging(batch, cache), *scales)


@inlined
def locate(cache: np.ndarray, table: np.ndarray, position: int, ranks: int) -> tuple[int, int]:
    """The block and the place in it of a position that this rank holds."""
    entry, place = divmod(position // ranks, cache.shape[1])
    return table[entry], place


@inlined
def copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(0, len(source), LANES):
        lanes = first(len(source) - i)
        store(target, i, lanes, load(source, i, lanes, 0.0))


@helper
def transpose_heads(out: np.ndarray, heads: np.ndarray) -> None:
    """Lay [heads, dim] out with a head in each lane, and zeros in the lanes that are left."""
    for i in range(len(out)):
        for head in range(out.shape[1]):
            out[i, head] = heads[head, i] if head < len(heads) else 0


@helper
def multiply(out: np.ndarray, a: np.ndarray, b: np.ndarray, accumulate: bool) -> None:
    """`out (+)= a @ b`, where `a` may have any strides. Each sum goes in order of depth."""
    last, width = len(a) - 1, b.shape[1]
    for column in range(0, width, LANES):
        lanes = first(width - column)
        kept = lanes if accumulate else 0
        # Four rows share each load of `b`. Past the end, the last row is computed again.
        for r0 in range(0, len(a), 4):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            s0, s1 = load(out[r0], column, kept, 0.0), load(out[r1], column, kept, 0.0)
            s2, s3 = load(out[r2], column, kept, 0.0), load(out[r3], column, kept, 0.0)
            for k in range(a.shape[1]):
                factor = load(b[k], column, lanes, 0.0)
                s0, s1 = simd.fma(a[r0, k], factor, s0), simd.fma(a[r1, k], factor, s1)
                s2, s3 = simd.fma(a[r2, k], factor, s2), simd.fma(a[r3, k], factor, s3)
            store(out[r0], column, lanes, s0)
            store(out[r1], column, lanes, s1)
            store(out[r2], column, lanes, s2)
            store(out[r3], column, lanes, s3)


@helper
def _norm_and_rotate(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    rotary: np.ndarray,
    start: int,
    positions: np.ndarray,
) -> None:
    pairs = rotary.shape[1] // 2
    for row in share(rows, part, parts):
        for index in range(x.shape[1]):
            head = out[row, index]
            copy(head, x[row, index])
            if len(weight):
                _norm_in_place(head[: len(weight)], weight, bias, eps)
            for pair in range(pairs):
                cos, sin = rotary[positions[row], pair], rotary[positions[row], pairs + pair]
                at = start + 2 * pair
                a, b = head[at], head[at + 1]
                head[at], head[at + 1] = a * cos - b * sin, b * cos + a * sin


@helper
def _norm_in_place(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> None:
    """A layer norm is the RMS norm of what is left after taking off the mean."""
    total = 0.0
    for i in range(len(bias)):
        total += x[i]
    for i in range(len(bias)):
        x[i] -= total / len(x)
    normalise(x, x, weight, eps)
    for i in range(len(bias)):
        x[i] += bias[i]


@helper
def _multiply_heads(
    part: int, parts: int, rows: int, out: np.ndarray, x: np.ndarray, weight: np.ndarray
) -> None:
    heads, inputs, outputs = weight.shape
    for head in share(heads, part, parts):
        multiply(out[:, head], x[:rows, head, :inputs], weight[head], False)
        for row in range(rows):
            copy(out[row, head, outputs:], x[row, head, inputs:])


@helper
def _cache_keys(
    part: int,
    parts: int,
    rows: int,
    keys: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    tables: np.ndarray,
    cache: np.ndarray,
    rank: int,
    ranks: int,
    scales: np.ndarray,
    split: int,
) -> None:
    for row in share(rows, part, parts):
        if positions[row] % ranks == rank:
            block, place = locate(cache, tables[slots[row]], positions[row], ranks)
            target = cache[block, place]
            write(target[:split], keys[row, :split], scales, (block, 0, 0, place))
            write(target[split:], keys[row, split:], scales, (block, 1, 0, place))
