"""The probabilities and the entropy of whole rows of scores."""

import torch
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.sampling import Draw

TILE = tl.constexpr(4096)


@runtime.kernel("out")
def _softmax(
    scores: tl.tensor,
    out: tl.tensor,  # [rows, VOCAB]
    entropy: tl.tensor,
    temperature: tl.tensor,
    peaks: tl.tensor,
    log_masses: tl.tensor,
    stride: tl.int32,
    VOCAB: tl.constexpr,
) -> None:
    """One program walks a whole row, so the order of its sum follows from the vocabulary alone."""
    row = tl.program_id(0).to(tl.int64)
    peak, log_mass = tl.load(peaks + row).to(tl.float64), tl.load(log_masses + row)
    scale = 1 / tl.load(temperature + row)
    total = tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCAB, TILE):
        column = first + tl.arange(0, TILE)
        score = tl.load(scores + row * stride + column, column < VOCAB, -float("inf"))
        surprise = log_mass - ((score.to(tl.float64) - peak) * scale).to(tl.float32)
        shares = tl.exp(-surprise)
        tl.store(out + row * VOCAB + column, shares, column < VOCAB)
        total += tl.where(shares > 0, shares * surprise, 0.0)
    tl.store(entropy + row, tl.sum(total))


def softmax(
    scores: Tensor, temperature: Tensor, draw: Draw, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, vocab = scores.shape
    out, entropy = scores.new_empty(rows, vocab, dtype=dtype), scores.new_empty(rows)
    tensors = scores, out, entropy, temperature, draw.peak, draw.log_mass
    runtime.launch(_softmax, (rows,), *tensors, scores.stride(0), VOCAB=vocab, num_warps=16)
    return out, entropy
