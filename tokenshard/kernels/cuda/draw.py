"""The draw. One cut decides the bitmap, the mass and the token, so they cannot disagree."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.bitmaps import WORD, pack_bits
from tokenshard.kernels.cuda.keys import (
    CHUNK,
    CHUNK_WARPS,
    blocks_reaching,
    load_row,
    log_mass,
    make_key,
    mass,
    vector_rows,
)
from tokenshard.kernels.cuda.selection import MaskedScores, select
from tokenshard.kernels.sampling import Draw, Filters, SamplerTables
from tokenshard.utils import cdiv


@runtime.kernel()
def _mark_kept(
    scores: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    chunk_masses: tl.tensor,  # int64 [rows, chunks]
    chunk_counts: tl.tensor,  # int32 [rows, chunks]
    maxima: tl.tensor,
    kept: tl.tensor,  # int32 [rows, words]
    stride: tl.int64,
    vocab: tl.int32,
    words: tl.int32,
    UNIT: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids, cut = chunk * CHUNK + tl.arange(0, CHUNK), tl.load(cuts + row)
    blocks = blocks_reaching(maxima, row, chunk, vocab, cut)
    key = make_key(load_row(scores, row, ids, stride, vocab, UNIT, blocks), ids)
    word = chunk * (CHUNK // WORD) + tl.arange(0, CHUNK // WORD)
    tl.store(kept + row * words + word, pack_bits(key >= cut), word < words)
    weight = tl.full((), 0, tl.int64)
    if blocks != 0:
        weight = tl.sum(mass(key, cut, tl.load(peaks + row), tl.load(temperatures + row)))
    tl.store(chunk_masses + row * tl.num_programs(1) + chunk, weight)
    tl.store(chunk_counts + row * tl.num_programs(1) + chunk, tl.sum((key >= cut).to(tl.int32)))


@runtime.kernel()
def _pick_tokens(
    scores: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    chunk_masses: tl.tensor,
    chunk_counts: tl.tensor,
    noise: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    log_masses: tl.tensor,
    stride: tl.int64,
    vocab: tl.int32,
    chunks: tl.int32,
    TILE_CHUNKS: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    each = tl.arange(0, TILE_CHUNKS)
    weights = tl.load(chunk_masses + row * chunks + each, each < chunks, 0)
    total = tl.sum(weights)
    unsigned = tl.load(noise + row).to(tl.uint64, bitcast=True)
    target = tl.umulhi(unsigned, total.to(tl.uint64)).to(tl.int64)

    # Skip the chunks, and then the tokens, whose running mass does not pass the target.
    skipped = tl.cumsum(weights, 0) <= target
    chunk = tl.sum(skipped.to(tl.int32))
    target -= tl.sum(tl.where(skipped, weights, 0))
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    key = make_key(load_row(scores, row, ids, stride, vocab, UNIT), ids)
    weight = mass(key, tl.load(cuts + row), tl.load(peaks + row), tl.load(temperatures + row))
    token = chunk * CHUNK + tl.sum((tl.cumsum(weight, 0) <= target).to(tl.int32))

    tl.store(tokens + row, tl.where(total > 0, token, 0))
    tl.store(counts + row, tl.sum(tl.load(chunk_counts + row * chunks + each, each < chunks, 0)))
    tl.store(log_masses + row, log_mass(total))


def fused_sampler(tables: SamplerTables, undrawable_ids: Tensor) -> None:
    """There is none: a GPU splits each row over many programs, and a graph hides the launches."""


def draw(scores: Tensor, filters: Filters, noise: Tensor) -> Draw:
    scores, unit = vector_rows(scores)
    source = MaskedScores(scores, unit, None)
    selection = select(source, filters)
    (rows, chunks), vocab = source.grid, scores.shape[1]
    words = cdiv(vocab, WORD.value)
    result = Draw(
        tokens=scores.new_empty(rows, dtype=torch.int32),
        kept=scores.new_empty(rows, words, dtype=torch.int32),
        counts=scores.new_empty(rows, dtype=torch.int32),
        peak=selection.peaks,
        log_mass=scores.new_empty(rows),
    )
    chunk_masses = scores.new_empty(rows, chunks, dtype=torch.int64)
    chunk_counts = scores.new_empty(rows, chunks, dtype=torch.int32)
    shared = (scores, filters.temperature, result.peak, selection.cuts, chunk_masses, chunk_counts)
    runtime.launch(
        _mark_kept,
        (rows, chunks),
        *shared,
        selection.maxima,
        result.kept,
        scores.stride(0),
        vocab,
        words,
        UNIT=unit,
        num_warps=CHUNK_WARPS,
    )
    runtime.launch(
        _pick_tokens,
        (rows,),
        *shared,
        noise,
        result.tokens,
        result.counts,
        result.log_mass,
        scores.stride(0),
        vocab,
        chunks,
        TILE_CHUNKS=triton.next_power_of_2(chunks),
        UNIT=unit,
        num_warps=CHUNK_WARPS,
    )
    return result
