"""Top-p over a whole row: a histogram of mass finds the band of scores that holds the cut."""

import math

import numpy as np

from tokenshard.kernels.cpu import scans, simd
from tokenshard.kernels.cpu.jit import helper, inlined
from tokenshard.kernels.cpu.scans import GROUP
from tokenshard.kernels.cpu.simd import ALL, ROUNDER, Vector
from tokenshard.kernels.sampling import MASS_BITS

BANDS = 1024
_BANDS_PER_NAT = 32  # so the last band lies 32 nats down, where no token has any mass

Scratch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # ids, values, masses and work


def scratch(parts: int, vocab: int) -> Scratch:
    """Room for each of `parts` threads to draw from a row, or to rank it."""
    return (
        np.empty((parts, vocab), np.int32),
        np.empty((parts, vocab + GROUP), np.float32),
        np.empty((parts, vocab + GROUP), np.int64),
        np.empty((parts, vocab + max(scans.BUCKETS, BANDS)), np.int64),
    )


@inlined
def mass_to_keep(mass: int, top_p: float) -> int:
    return min(mass, max(1, math.ceil(top_p * mass)))


@helper
def collect_edge(
    row: np.ndarray,
    maxima: np.ndarray,
    floor: float,
    peak: float,
    scale: float,
    top_p: float,
    scratch: Scratch,
) -> tuple[int, int]:
    """List the band with the cut in it. Returns its length, and how much of its mass is kept."""
    ids, values, masses, work = scratch
    # All tokens lighter than this, together, weigh less than the tail that top_p drops.
    light = (1 - top_p) / len(row) / 4 - 2.0**-MASS_BITS
    heavy = floor
    if light > 0:  # one float32 lower, in case it rounds up
        heavy = max(
            floor, np.nextafter(np.float32(peak + np.log(light) / scale), np.float32(-np.inf))
        )

    histogram, total = work[:BANDS], simd.masses(0.0)
    histogram[:] = 0
    for group in range(len(maxima)):
        if maxima[group] >= floor:
            for i in scans.group_range(row, group):
                scores = scans.read(row, ids[:0], i)
                weighed = scans.weigh(scores, simd.at_least(scores, floor), peak, scale)
                total = simd.add_masses(total, weighed)
                simd.store_masses(masses, i % GROUP, weighed)
                simd.store(values, i % GROUP, ALL, _bands(scores, peak, scale))
        if maxima[group] >= heavy:
            for j in range(min(GROUP, len(row) - group * GROUP)):
                histogram[simd.float_bits(values[j]) & (BANDS - 1)] += masses[j]

    band, target = 0, mass_to_keep(simd.mass_sum(total), top_p)
    while histogram[band] < target:
        target -= histogram[band]
        band += 1

    count, label = 0, ROUNDER + band
    for group in range(len(maxima)):
        if maxima[group] >= heavy:
            for i in scans.group_range(row, group):
                scores = scans.read(row, ids[:0], i)
                bands = _bands(scores, peak, scale)
                inside = simd.at_least(bands, label) & simd.at_least(label, bands)
                count = scans.append(
                    ids, values, count, row, i, inside & simd.at_least(scores, floor)
                )
    return count, target


@inlined
def _bands(scores: Vector, peak: float, scale: float) -> Vector:
    """Each score's band, in the low bits. A lower score never has an earlier band."""
    lowest = -(BANDS - 1) / _BANDS_PER_NAT
    return simd.fma(simd.maximum(scans.gaps(scores, peak, scale), lowest), -_BANDS_PER_NAT, ROUNDER)
