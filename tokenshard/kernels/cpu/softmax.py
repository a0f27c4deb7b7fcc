"""The probabilities and the entropy of whole rows of scores."""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.sampling import Draw


def softmax(
    scores: Tensor, temperature: Tensor, draw: Draw, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out, entropy = activations(*scores.shape), torch.empty(len(scores))
    tensors = out, entropy, scores, temperature, draw.peak, draw.log_mass
    launch(_softmax, len(scores), *(tensor.contiguous().numpy() for tensor in tensors))
    return out, entropy


@helper
def _softmax(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    entropy: np.ndarray,
    scores: np.ndarray,
    temperature: np.ndarray,
    peak: np.ndarray,
    log_mass: np.ndarray,
) -> None:
    width = out.shape[1]
    for row in share(rows, part, parts):
        total, origin, scale = simd.splat(0.0), np.float64(peak[row]), 1 / temperature[row]
        for i in range(0, width, LANES):
            lanes = first(width - i)
            gaps = simd.scaled_gap(load(scores[row], i, lanes, -np.inf), origin, scale)
            shares = simd.exp(gaps - log_mass[row])
            store(out[row], i, lanes, shares)
            terms = shares * (log_mass[row] - gaps)
            total = total + simd.where(simd.above(shares, 0.0), terms, 0.0)
        entropy[row] = simd.lane_sum(total)
