"""Tokens as int64 keys, and their masses.

A key holds a token's score in its high half and its inverted id in its low half. No two keys of a
row are equal, and sorting them downwards orders tokens by score, and ties by id. So top-k, top-p
and min-p each keep the keys from some threshold upwards. That threshold is called the cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda.bitmaps import WORD, load_bits
from tokenshard.kernels.sampling import MASS_BITS

CHUNK = tl.constexpr(4096)  # One program takes this many tokens of a row.
CHUNK_WARPS = 8
BLOCK = tl.constexpr(128)  # A chunk has 32 blocks, so a set of them is the bits of an int32.
ALL_BLOCKS = tl.constexpr(-1)
VECTOR = 4  # scores in the widest load

INT32_MAX = tl.constexpr(0x7FFFFFFF)
INFINITY_BITS = tl.constexpr(0x7F800000)
FIRST_FINITE = tl.constexpr(-(INFINITY_BITS.value - 1) << 32)  # Lower keys score minus infinity.
ABOVE_ALL = tl.constexpr((INFINITY_BITS.value + 1) << 32)
BELOW_ALL = tl.constexpr(-INFINITY_BITS.value << 32)
UNIT_MASS = tl.constexpr(2.0**MASS_BITS)


@triton.jit
def make_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A token's key. Minus zero counts as zero, and NaN as plus infinity."""
    bits = score.to(tl.int32, bitcast=True)
    size = bits & INT32_MAX
    order = tl.where(size > INFINITY_BITS, INFINITY_BITS, tl.where(bits < 0, -size, size))
    return (order.to(tl.int64) << 32) + (INT32_MAX - token)


@triton.jit
def first_key(score: tl.tensor) -> tl.tensor:
    """The cut that keeps every token with at least this score."""
    return make_key(score, INT32_MAX)


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    order = (key >> 32).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size)


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return INT32_MAX - key.to(tl.int32)


def vector_rows(scores: Tensor) -> tuple[Tensor, int]:
    """The scores, and how many one load may take. That follows from the vocabulary alone.

    Rows that would allow vectors, but lie off their alignment in a wider buffer, are copied.
    """
    if scores.shape[1] % VECTOR:
        return scores, 1
    if scores.stride(0) % VECTOR or scores.storage_offset() % VECTOR:
        scores = scores.clone(memory_format=torch.contiguous_format)
    return scores, VECTOR


@triton.jit
def blocks_reaching(
    maxima: tl.tensor, row: tl.tensor, chunk: tl.tensor, vocab: tl.tensor, cut: tl.tensor
) -> tl.tensor:
    """The chunk's blocks that hold a key from `cut` up, given the best key of each block."""
    blocks, bit = tl.cdiv(vocab, BLOCK), tl.arange(0, CHUNK // BLOCK)
    block = chunk * (CHUNK // BLOCK) + bit
    best = tl.load(maxima + row * blocks + block, block < blocks, BELOW_ALL)
    return tl.sum((best >= cut).to(tl.int32) << bit)


@triton.jit
def load_row(
    scores: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    UNIT: tl.constexpr,
    blocks: tl.tensor = ALL_BLOCKS,
) -> tl.tensor:
    """Ids past the vocabulary, or outside these `blocks` of their chunk, score minus infinity.

    `UNIT` is as `vector_rows` gives it.
    """
    start = tl.multiple_of(scores + row * stride, 4 * UNIT)  # in bytes
    bit = ids // BLOCK & (CHUNK // BLOCK - 1)
    wanted = (tl.full((), blocks, tl.int32) >> bit & 1) != 0
    return tl.load(start + ids, wanted & (ids < vocab // UNIT * UNIT), -float("inf"))


@triton.jit
def load_scores(
    scores: tl.tensor,
    kept: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    masked: tl.tensor,
    UNIT: tl.constexpr,
    blocks: tl.tensor = ALL_BLOCKS,
) -> tl.tensor:
    """Like `load_row`, and if `masked`, ids outside the bitmap score minus infinity too."""
    # A load under the bitmap's own mask could take only one score at a time.
    score = load_row(scores, row, ids, stride, vocab, UNIT, blocks)
    if masked:
        inside = load_bits(kept + row * ((vocab + WORD - 1) // WORD), ids, ids < vocab)
        score = tl.where(inside, score, -float("inf"))
    return score


@triton.jit
def mass(key: tl.tensor, cut: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Each key's unnormalised probability as an int64 (see `MASS_BITS`), or 0 below the cut."""
    # At temperature 0 only the peak is kept, so any scale will do.
    scale = 1 / tl.where(temperature > 0, temperature, 1)
    gap = ((key_score(key).to(tl.float64) - peak.to(tl.float64)) * scale).to(tl.float32)
    scaled = tl.exp(tl.where(key >= cut, gap, -float("inf"))) * UNIT_MASS
    return (scaled.to(tl.float64) + 0.5).to(tl.int64)


@triton.jit
def log_mass(total: tl.tensor) -> tl.tensor:
    """The logarithm of a row's total mass, or 0 if the row keeps nothing."""
    return tl.where(total > 0, tl.log(total.to(tl.float64) / UNIT_MASS), 0).to(tl.float32)
