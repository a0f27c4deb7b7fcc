"""Normalisers, ranks and the best tokens of each row."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import nucleus, scans, simd
from tokenshard.kernels.cpu.jit import helper, threads
from tokenshard.kernels.cpu.recording import launch
from tokenshard.kernels.cpu.scans import GROUP, LOWEST
from tokenshard.kernels.cpu.simd import LANES
from tokenshard.kernels.sampling import Ranking
from tokenshard.utils import cdiv


def rank(scores: Tensor, kept: Tensor | None, temperature: Tensor, ids: Tensor, k: int) -> Ranking:
    (count, vocab), parts = scores.shape, threads()
    peak, log_mass = torch.zeros(2, count, dtype=torch.float32)
    id_scores = torch.zeros(ids.shape, dtype=torch.float32)
    ranks = torch.zeros(ids.shape, dtype=torch.int32)
    top_ids = torch.full((count, k), -1, dtype=torch.int32)
    top_scores = torch.full((count, k), -math.inf, dtype=torch.float32)
    launch(
        _rank,
        count,
        *scans.flat_rows(scores),
        np.empty((count, 0), np.uint16) if kept is None else kept.numpy().view(np.uint16),
        temperature.contiguous().numpy(),
        ids.contiguous().numpy(),
        *(out.numpy() for out in (peak, log_mass, id_scores, ranks, top_ids, top_scores)),
        np.empty((parts, cdiv(vocab, GROUP)), np.float32),
        *nucleus.scratch(parts, vocab),
    )
    # The kernel lists the best in id order, so a stable sort leaves equal scores in that order.
    top_scores, order = top_scores.sort(dim=1, descending=True, stable=True)
    return Ranking(peak, log_mass, id_scores, ranks, top_ids.gather(1, order), top_scores)


@helper
def _rank(
    part: int,
    parts: int,
    rows: int,
    flat: np.ndarray,
    stride: int,
    vocab: int,
    kept: np.ndarray,
    temperature: np.ndarray,
    ids: np.ndarray,
    peaks: np.ndarray,
    log_masses: np.ndarray,
    id_scores: np.ndarray,
    ranks: np.ndarray,
    top_ids: np.ndarray,
    top_scores: np.ndarray,
    all_maxima: np.ndarray,
    all_ids: np.ndarray,
    all_values: np.ndarray,
    unused_masses: np.ndarray,
    work: np.ndarray,
) -> None:
    k = top_ids.shape[1]
    maxima, best, values = all_maxima[part], all_ids[part], all_values[part]
    for r in range(part, rows, parts):
        row, floor = flat[r * stride :][:vocab], np.float32(LOWEST)
        peaks[r] = peak = scans.find_maxima(maxima, row, kept[r], values)
        if not math.isfinite(peak):
            continue
        ahead = parts * stride if r + parts < rows else 0
        mass = scans.total_mass(row, kept[r], maxima, peak, 1 / temperature[r], values, ahead)
        log_masses[r] = scans.log_mass(mass)
        for j in range(ids.shape[1]):
            id_scores[r, j], ranks[r, j] = place(row, kept[r], maxima, ids[r, j])
        if k:
            count = scans.collect_best(best, values, row, kept[r], maxima, floor, k, work[part])
            for j in range(count):
                top_ids[r, j], top_scores[r, j] = best[j], values[j]


@helper
def place(
    row: np.ndarray, kept: np.ndarray, maxima: np.ndarray, token: int
) -> tuple[np.float32, int]:
    """A token's score, and how many scores are at least as high."""
    if token < 0 or (len(kept) and not kept[token // LANES] >> token % LANES & 1):
        return np.float32(-np.inf), len(row)
    score, count = row[token], 0
    if score == -np.inf:
        return score, len(row)
    for group in range(len(maxima)):
        if maxima[group] >= score:
            for i in scans.group_range(row, group):
                count += simd.count_bits(simd.at_least(scans.read(row, kept, i), score))
    return score, count
