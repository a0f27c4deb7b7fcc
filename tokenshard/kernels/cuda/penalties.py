"""Repetition, frequency and presence penalties, touching only the scores of tokens seen."""

import torch
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.sampling import History, Penalties
from tokenshard.utils import cdiv

TILE = tl.constexpr(1024)


@runtime.kernel()
def _tally(
    tallies: tl.tensor,  # int32 [rows, vocab]: 2 * count in the output + 1 if in the prompt
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    token_stride: tl.int64,
    vocab: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    seen, in_prompt = at < tl.load(lengths + row), at < tl.load(prompt_lengths + row)
    token = tl.load(tokens + tl.load(slots + row) * token_stride + at, seen, 0)
    tl.atomic_or(tallies + row * vocab + token, 1, seen & in_prompt, sem="relaxed")
    tl.atomic_add(tallies + row * vocab + token, 2, seen & ~in_prompt, sem="relaxed")


@runtime.kernel()
def _apply(
    scores: tl.tensor,
    tallies: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    repetitions: tl.tensor,
    frequencies: tl.tensor,
    presences: tl.tensor,
    score_stride: tl.int64,
    token_stride: tl.int64,
    vocab: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    seen = at < tl.load(lengths + row)
    token = tl.load(tokens + tl.load(slots + row) * token_stride + at, seen, 0)
    # A token may occur many times. Only the first swap gets its tally, and applies the penalties.
    tally = tl.atomic_xchg(tallies + row * vocab + token, 0, seen, sem="relaxed")
    mine = seen & (tally != 0)

    score = scores + row * score_stride + token
    x, repetition, count = tl.load(score, mine), tl.load(repetitions + row), tally >> 1
    x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    lowered = x - tl.load(frequencies + row) * count.to(tl.float32) - tl.load(presences + row)
    tl.store(score, tl.where(count > 0, lowered, x), mine)


def penalise(scores: Tensor, history: History, penalties: Penalties) -> None:
    rows, vocab = scores.shape
    tallies = scores.new_zeros(rows, vocab, dtype=torch.int32)
    grid = (rows, cdiv(history.tokens.shape[1], TILE.value))
    seen, token_stride = (history.tokens, history.slots, history.lengths), history.tokens.stride(0)
    runtime.launch(_tally, grid, tallies, *seen, history.prompt_lengths, token_stride, vocab)
    runtime.launch(
        _apply,
        grid,
        scores,
        tallies,
        *seen,
        penalties.repetition,
        penalties.frequency,
        penalties.presence,
        scores.stride(0),
        token_stride,
        vocab,
    )
