"""Passes over one row of scores, shared by the draw and the ranking.

A row is read whole once, for the maximum of each group of GROUP scores. Later passes skip the
groups whose maximum is too low to matter, so a narrow filter costs little more than that one read.
"""

import math

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import helper, inlined
from tokenshard.kernels.cpu.simd import ALL, LANES, Masses, Vector, first, load, store
from tokenshard.kernels.sampling import MASS_BITS

GROUP = 256
LOWEST = float(np.finfo(np.float32).min)
_READ_AHEAD = 1024  # scores
# A score this far below the peak has a mass that rounds to 0.
_MASSLESS_GAP = -(MASS_BITS + 2) * math.log(2)
_RADIX_BITS = 8
BUCKETS = 1 << _RADIX_BITS


def flat_rows(scores: Tensor) -> tuple[np.ndarray, int, int]:
    """The memory under a matrix with any row stride, that stride, and the row length."""
    (rows, vocab), stride = scores.shape, scores.stride(0)
    return scores.as_strided((rows and (rows - 1) * stride + vocab,), (1,)).numpy(), stride, vocab


@inlined
def read(row: np.ndarray, kept: np.ndarray, i: int) -> Vector:
    """16 scores from `i`: minus infinity past the end, and outside `kept` (uint16) if given."""
    if len(kept):
        return load(row, i, kept[i // LANES], -np.inf)
    if i + LANES <= len(row):
        return load(row, i, ALL, 0.0)
    return load(row, i, first(len(row) - i), -np.inf)


@inlined
def group_range(row: np.ndarray, group: int) -> range:
    return range(group * GROUP, min((group + 1) * GROUP, len(row)), LANES)


@inlined
def gaps(scores: Vector, peak: float, scale: float) -> Vector:
    # At scale 1 the float32 difference is the float64 one, rounded.
    return scores - peak if scale == 1 else simd.scaled_gap(scores, peak, scale)


@inlined
def weigh(scores: Vector, lanes: int, peak: float, scale: float) -> Masses:
    """The masses of the scores in `lanes`, and 0 in the others."""
    return simd.masses(simd.where(lanes, simd.exp(gaps(scores, peak, scale)), 0.0))


@inlined
def log_mass(mass: int) -> float:
    return np.log(mass / 2.0**MASS_BITS)


@inlined
def copy_if_partial(row: np.ndarray, kept: np.ndarray, group: int, buffer: np.ndarray) -> bool:
    """Put a group that has gaps in `buffer`, as `read` gives it, so that no loop needs a branch."""
    start = group * GROUP
    if not len(kept) and start + GROUP <= len(row):
        return False
    for j in range(0, GROUP, LANES):
        scores = read(row, kept, start + j) if start + j < len(row) else simd.splat(-np.inf)
        store(buffer, j, ALL, scores)
    return True


@helper
def find_maxima(
    maxima: np.ndarray, row: np.ndarray, kept: np.ndarray, buffer: np.ndarray
) -> np.float32:
    """Fill in each group's best score, and return the row's: NaN if any is NaN or +inf."""
    peak, sound = np.float32(-np.inf), ALL
    for group in range(len(maxima)):
        whole = buffer if copy_if_partial(row, kept, group, buffer) else row[group * GROUP :]
        best = simd.splat(-np.inf)
        for j in range(0, GROUP, LANES):
            simd.prefetch(whole, j + _READ_AHEAD)
            scores = load(whole, j, ALL, 0.0)
            best = simd.maximum(scores, best)
            sound &= simd.above(np.inf, scores)
        maxima[group] = simd.lane_max(best)
        peak = max(peak, maxima[group])
    return peak if sound == ALL else np.float32(np.nan)


@helper
def total_mass(
    row: np.ndarray,
    kept: np.ndarray,
    maxima: np.ndarray,
    peak: float,
    scale: float,
    buffer: np.ndarray,
    ahead: int,
) -> int:
    """The row's mass. While it computes, it prefetches the row that is `ahead` scores on."""
    total = simd.masses(0.0)
    for group in range(len(maxima)):
        if (np.float64(maxima[group]) - peak) * scale < _MASSLESS_GAP:
            continue
        whole = buffer if copy_if_partial(row, kept, group, buffer) else row[group * GROUP :]
        if scale != 1:
            for j in range(0, GROUP, LANES):
                store(buffer, j, ALL, simd.scaled_gap(load(whole, j, ALL, 0.0), peak, scale))
            whole = buffer
        origin = peak if scale == 1 else np.float32(0)
        # The CPU overlaps the rounds of two short loops better than those of one long one.
        for j in range(0, GROUP, LANES):
            simd.prefetch(row, group * GROUP + j + ahead)
            store(buffer, j, ALL, simd.exp(load(whole, j, ALL, 0.0) - origin))
        for j in range(0, GROUP, LANES):
            total = simd.add_masses(total, simd.masses(load(buffer, j, ALL, 0.0)))
    return simd.mass_sum(total)


@inlined
def append(
    ids: np.ndarray, values: np.ndarray, count: int, row: np.ndarray, i: int, lanes: int
) -> int:
    """Add these lanes of the vector at `i` to a list of `count` scores. Returns its new length."""
    while lanes:
        ids[count] = i + simd.lowest_bit(lanes)
        values[count] = row[ids[count]]
        count += 1
        lanes &= lanes - 1
    return count


@helper
def collect(
    ids: np.ndarray,
    values: np.ndarray,
    row: np.ndarray,
    kept: np.ndarray,
    maxima: np.ndarray,
    floor: float,
) -> int:
    """List the scores that are at least `floor`, in id order, and return how many there are."""
    count = 0
    for group in range(len(maxima)):
        if maxima[group] >= floor:
            for i in group_range(row, group):
                count = append(ids, values, count, row, i, simd.at_least(read(row, kept, i), floor))
    return count


@inlined
def descending_key(value: float) -> int:
    """An integer that is smaller for a greater score, and the same for both zeros."""
    bits = simd.float_bits(value + np.float32(0.0))
    return -bits if bits >= 0 else bits & 0x7FFFFFFF


@helper
def select(values: np.ndarray, masses: np.ndarray, target: int, work: np.ndarray) -> int:
    """The index at which the masses reach `target`, taken by value descending, then by index.

    Without `masses`, each value counts 1. This is a radix select: it narrows the range of keys to
    one bucket at a time, and sorts nothing. `work` is int64, BUCKETS longer than `values`.
    """
    histogram, open_ = work[:BUCKETS], work[BUCKETS:]
    count = len(values)
    low = high = descending_key(values[0])
    for index in range(count):
        key = descending_key(values[index])
        low, high = min(low, key), max(high, key)
        open_[index] = key << 31 | index
    while low < high:
        shift = 0
        while (high - low) >> shift >= BUCKETS:
            shift += 1
        histogram[:] = 0
        for item in open_[:count]:
            histogram[((item >> 31) - low) >> shift] += _mass_of(item, masses)
        bucket = 0
        while histogram[bucket] < target:
            target -= histogram[bucket]
            bucket += 1
        low += bucket << shift
        high = low + (1 << shift) - 1
        left = 0
        for item in open_[:count]:
            open_[left] = item
            left += low <= item >> 31 <= high
        count = left
        if count == 1:
            break
    for item in open_[:count]:
        target -= _mass_of(item, masses)
        if target <= 0:
            break
    return item & 0x7FFFFFFF


@inlined
def _mass_of(item: int, masses: np.ndarray) -> int:
    return masses[item & 0x7FFFFFFF] if len(masses) else 1


@helper
def collect_best(
    ids: np.ndarray,
    values: np.ndarray,
    row: np.ndarray,
    kept: np.ndarray,
    maxima: np.ndarray,
    floor: float,
    k: int,
    work: np.ndarray,
) -> int:
    """As `collect`, but only the `k` best, lowest ids first among equals."""
    if k <= len(maxima):  # k groups each hold a score this high
        floor = max(floor, maxima[select(maxima, work[:0], k, work)])
    count = collect(ids, values, row, kept, maxima, floor)
    if count <= k:
        return count
    last = select(values[:count], work[:0], k, work)
    cut, left = values[last], 0
    for index in range(count):
        if values[index] > cut or (values[index] == cut and index <= last):
            ids[left], values[left] = ids[index], values[index]
            left += 1
    return left
