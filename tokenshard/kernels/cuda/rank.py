"""Normalising rows, placing given tokens in them, and listing their best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.keys import (
    ABOVE_ALL,
    BELOW_ALL,
    CHUNK,
    CHUNK_WARPS,
    FIRST_FINITE,
    blocks_reaching,
    first_key,
    key_token,
    load_scores,
    log_mass,
    make_key,
    vector_rows,
)
from tokenshard.kernels.cuda.selection import MaskedScores, select
from tokenshard.kernels.sampling import Filters, Ranking
from tokenshard.utils import cdiv

TILE = tl.constexpr(1024)


@triton.jit
def _asked_token(asked: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    token = tl.load(asked)
    return tl.where(token < 0, vocab, token)


@runtime.kernel()
def _place_ids(
    scores: tl.tensor,
    kept: tl.tensor,
    stride: tl.int64,
    vocab: tl.int32,
    masked: tl.int32,
    maxima: tl.tensor,
    asked: tl.tensor,  # int32 [rows, n]
    asked_scores: tl.tensor,  # float32 [rows, n]
    ranks: tl.tensor,  # int32 [rows, n], zeroed
    n: tl.int32,
    UNIT: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    # Blocks that lie wholly below all the ids add to no rank, and need not be read.
    lowest = tl.full((), ABOVE_ALL, tl.int64)
    for column in range(n):
        token = _asked_token(asked + row * n + column, vocab)
        score = load_scores(scores, kept, row, token, stride, vocab, masked, 1)
        lowest = tl.minimum(lowest, first_key(score))
    blocks = blocks_reaching(maxima, row, chunk, vocab, lowest)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    key = make_key(load_scores(scores, kept, row, ids, stride, vocab, masked, UNIT, blocks), ids)
    for column in range(n):
        at = row * n + column
        token = _asked_token(asked + at, vocab)
        score = load_scores(scores, kept, row, token, stride, vocab, masked, 1)
        ahead = (key >= first_key(score)) & (ids < vocab)
        tl.atomic_add(ranks + at, tl.sum(ahead.to(tl.int32)), sem="relaxed")
        tl.store(asked_scores + at, score, chunk == 0)


@runtime.kernel()
def _gather_best(
    candidates: tl.tensor,
    counts: tl.tensor,
    cuts: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,  # int64 [rows, k], filled with BELOW_ALL
    log_masses: tl.tensor,
    vocab: tl.int32,
    k: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count, cut, listed = tl.load(counts + row), tl.load(cuts + row), k * 0
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        key = tl.load(candidates + row * vocab + at, at < count, BELOW_ALL)
        place = listed + tl.cumsum((key >= cut).to(tl.int32), 0) - 1
        tl.store(best + row * k + place, key, key >= cut)
        listed = tl.max(place) + 1
    tl.store(log_masses + row, log_mass(tl.load(masses + row)))


@runtime.kernel()
def _unpack_best(
    scores: tl.tensor,
    best: tl.tensor,  # int64 [rows, k], sorted
    top_ids: tl.tensor,
    top_scores: tl.tensor,
    stride: tl.int64,
    k: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    key = tl.load(best + row * k + at, at < k, BELOW_ALL)
    token, finite = key_token(key), key >= FIRST_FINITE
    # The score is read from the row again, because its key has lost the sign of a zero.
    score = tl.load(scores + row * stride + token, finite, -float("inf"))
    tl.store(top_ids + row * k + at, tl.where(finite, token, -1), at < k)
    tl.store(top_scores + row * k + at, score, at < k)


def rank(scores: Tensor, kept: Tensor | None, temperature: Tensor, ids: Tensor, k: int) -> Ranking:
    (rows, vocab), n = scores.shape, ids.shape[1]
    source = MaskedScores(*vector_rows(scores), kept)
    top_k_alone = Filters(
        temperature=temperature,
        min_p=torch.zeros_like(temperature),
        top_k=torch.full_like(temperature, k, dtype=torch.int64),
        top_p=torch.ones_like(temperature),
    )
    selection = select(source, top_k_alone, always_sum=True)
    result = Ranking(
        peak=selection.peaks,
        log_mass=scores.new_empty(rows),
        scores=scores.new_empty(rows, n),
        ranks=ids.new_zeros(rows, n),
        top_ids=ids.new_empty(rows, k),
        top_scores=scores.new_empty(rows, k),
    )
    runtime.launch(
        _place_ids,
        source.grid if n else (0,),
        *source.arguments,
        selection.maxima,
        ids,
        result.scores,
        result.ranks,
        n,
        UNIT=source.unit,
        num_warps=CHUNK_WARPS,
    )
    best = selection.candidates.new_full((rows, k), BELOW_ALL.value)
    runtime.launch(
        _gather_best,
        (rows,),
        selection.candidates,
        selection.counts,
        selection.cuts,
        selection.masses,
        best,
        result.log_mass,
        vocab,
        k,
    )
    runtime.launch(
        _unpack_best,
        (rows, cdiv(k, TILE.value)),
        scores,
        best.sort(descending=True).values,
        result.top_ids,
        result.top_scores,
        scores.stride(0),
        k,
    )
    return result
