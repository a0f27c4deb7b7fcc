"""The filters and the draw."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import nucleus, scans, simd
from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.recording import launch
from tokenshard.kernels.cpu.scans import GROUP, LOWEST
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load
from tokenshard.kernels.sampling import BITMAP_WORD, Draw, Filters
from tokenshard.utils import cdiv


def draw(scores: Tensor, filters: Filters, noise: Tensor) -> Draw:
    (count, vocab), parts = scores.shape, threads()
    result = Draw(
        tokens=torch.zeros(count, dtype=torch.int32),
        kept=torch.empty(count, cdiv(vocab, BITMAP_WORD), dtype=torch.int32),
        counts=torch.zeros(count, dtype=torch.int32),
        peak=torch.empty(count, dtype=torch.float32),
        log_mass=torch.zeros(count, dtype=torch.float32),
    )
    launch(
        _draw,
        count,
        *scans.flat_rows(scores),
        filters.temperature.numpy(),
        filters.min_p.numpy(),
        filters.top_k.numpy(),
        filters.top_p.numpy(),
        noise.numpy(),
        result.tokens.numpy(),
        result.kept.numpy().view(np.uint16),
        result.counts.numpy(),
        result.peak.numpy(),
        result.log_mass.numpy(),
        np.empty((parts, cdiv(vocab, GROUP)), np.float32),
        *nucleus.scratch(parts, vocab),
    )
    return result


def bitmap_ids(bitmap: Tensor, width: int) -> Tensor:
    ids = torch.empty(len(bitmap), width, dtype=torch.int32)
    launch(_bitmap_ids, len(ids), ids.numpy(), bitmap.contiguous().numpy())
    return ids


@helper
def _draw(
    part: int,
    parts: int,
    rows: int,
    flat: np.ndarray,
    stride: int,
    vocab: int,
    temperature: np.ndarray,
    min_p: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    noise: np.ndarray,
    tokens: np.ndarray,
    kept: np.ndarray,
    counts: np.ndarray,
    peaks: np.ndarray,
    log_masses: np.ndarray,
    maxima: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    masses: np.ndarray,
    work: np.ndarray,
) -> None:
    scratch = ids[part], values[part], masses[part], work[part]
    for r in range(part, rows, parts):
        row = flat[r * stride :][:vocab]
        filters = temperature[r], min_p[r], top_k[r], top_p[r]
        drawn = draw_row(row, kept[r], maxima[part], filters, noise[r], scratch)
        tokens[r], counts[r], peaks[r], log_masses[r] = drawn


@helper
def draw_row(
    row: np.ndarray,
    kept: np.ndarray,
    maxima: np.ndarray,
    filters: tuple[float, float, int, float],
    noise: int,
    scratch: nucleus.Scratch,
) -> tuple[int, int, np.float32, np.float32]:
    """Fills in the bitmap `kept`, and returns the token, count, peak and log mass of a `Draw`."""
    _, values, masses, _ = scratch
    for i in range(len(kept)):
        kept[i] = 0
    peak = scans.find_maxima(maxima, row, kept[:0], values)
    if not math.isfinite(peak):
        return 0, 0, peak, np.float32(0)
    scale = 1 / filters[0] if filters[0] else 1.0
    cut = _find_cut(row, kept[:0], maxima, peak, filters, scratch)
    count, mass = _keep(kept, masses, row, maxima, cut, peak, scale)
    token = _invert(row, kept, masses, simd.multiply_high(noise, mass), peak, scale)
    return token, count, peak, np.float32(scans.log_mass(mass))


@helper
def _find_cut(
    row: np.ndarray,
    everything: np.ndarray,
    maxima: np.ndarray,
    peak: float,
    filters: tuple[float, float, int, float],
    scratch: nucleus.Scratch,
) -> tuple[np.float32, int]:
    """The lowest score that is kept, and the highest id that is kept with exactly that score."""
    temperature, min_p, top_k, top_p = filters
    ids, values, masses, work = scratch
    if temperature == 0:
        temperature, min_p, top_k, top_p = 1.0, 1.0, 1, 1.0
    floor, scale = np.float32(LOWEST), 1 / temperature
    if min_p > 0:
        floor = max(floor, np.float32(peak + temperature * np.log(min_p)))

    target = 0
    if 0 < top_k < len(row):
        count = scans.collect_best(ids, values, row, everything, maxima, floor, top_k, work)
    elif top_p < 1:
        count, target = nucleus.collect_edge(row, maxima, floor, peak, scale, top_p, scratch)
    else:
        return floor, len(row)

    if top_p == 1:
        last = scans.select(values[:count], masses[:0], count, work)
    else:
        total = simd.masses(0.0)
        for i in range(0, count, LANES):
            listed = scans.weigh(load(values, i, first(count - i), -np.inf), ALL, peak, scale)
            simd.store_masses(masses, i, listed)
            total = simd.add_masses(total, listed)
        target = target or nucleus.mass_to_keep(simd.mass_sum(total), top_p)
        last = scans.select(values[:count], masses, target, work)
    return values[last], ids[last]


@helper
def _keep(
    kept: np.ndarray,
    group_masses: np.ndarray,
    row: np.ndarray,
    maxima: np.ndarray,
    cut: tuple[np.float32, int],
    peak: float,
    scale: float,
) -> tuple[int, int]:
    """Mark the tokens inside the cut and weigh each group of them. Returns their count and mass."""
    lowest, last_id = cut
    count = total = 0
    for group in range(len(maxima)):
        group_masses[group] = 0
        if maxima[group] >= lowest:
            mass = simd.masses(0.0)
            for i in scans.group_range(row, group):
                scores = scans.read(row, kept[:0], i)
                ties = simd.at_least(scores, lowest) & first(last_id + 1 - i)
                lanes = simd.above(scores, lowest) | ties
                if lanes:
                    kept[i // LANES] = lanes
                    count += simd.count_bits(lanes)
                    mass = simd.add_masses(mass, scans.weigh(scores, lanes, peak, scale))
            group_masses[group] = simd.mass_sum(mass)
            total += group_masses[group]
    return count, total


@helper
def _invert(
    row: np.ndarray, kept: np.ndarray, masses: np.ndarray, target: int, peak: float, scale: float
) -> int:
    """The token at which the cumulative mass passes `target`. Overwrites the groups' `masses`."""
    group = 0
    while masses[group] <= target:
        target -= masses[group]
        group += 1
    for i in scans.group_range(row, group):
        simd.store_masses(
            masses, i % GROUP, scans.weigh(scans.read(row, kept, i), ALL, peak, scale)
        )
    place = 0
    while masses[place] <= target:
        target -= masses[place]
        place += 1
    return group * GROUP + place


@helper
def _bitmap_ids(part: int, parts: int, rows: int, ids: np.ndarray, bitmap: np.ndarray) -> None:
    for r in share(rows, part, parts):
        list_bits(ids[r], bitmap[r])


@helper
def list_bits(ids: np.ndarray, bitmap: np.ndarray) -> None:
    """Fill `ids` with the first set bits of a bitmap, and then with -1."""
    count = 0
    for word in range(len(bitmap)):
        bits = np.int64(bitmap[word]) & (1 << BITMAP_WORD) - 1
        while bits and count < len(ids):
            ids[count] = word * BITMAP_WORD + simd.lowest_bit(bits)
            count += 1
            bits &= bits - 1
    for rest in range(count, len(ids)):
        ids[rest] = -1
