"""Finding where the filters cut each row, without sorting it. `keys.py` defines keys and cuts.

One read of the scores finds the best key of each small block. Those give the row's peak and a floor
that the cut cannot lie below. The keys above the floor, usually a few hundred, are listed from the
blocks that hold any, and the cut is found by bisection among them. The list's order varies from run
to run, but only integer sums, minima and maxima are taken from it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.keys import (
    ABOVE_ALL,
    BELOW_ALL,
    BLOCK,
    CHUNK,
    CHUNK_WARPS,
    FIRST_FINITE,
    INT32_MAX,
    blocks_reaching,
    first_key,
    key_score,
    load_scores,
    make_key,
    mass,
)
from tokenshard.kernels.sampling import Filters
from tokenshard.utils import cdiv

SEARCH_TILE = tl.constexpr(2048)


@dataclass(frozen=True, slots=True)
class MaskedScores:
    """Rows of scores, with an optional bitmap outside which they count as minus infinity."""

    values: Tensor  # float32 [rows, vocab]
    unit: int  # This and `values` are as `vector_rows` gives them.
    kept: Tensor | None  # int32 [rows, words]

    @property
    def grid(self) -> tuple[int, int]:
        rows, vocab = self.values.shape
        return rows, cdiv(vocab, CHUNK.value)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, int, int]:
        """A kernel's `scores`, `kept`, `stride`, `vocab` and `masked`.

        A flag says that there is no bitmap, because passing `None` would compile a second binary.
        """
        values, masked = self.values, self.kept is not None
        kept = values.new_empty(0, dtype=torch.int32) if self.kept is None else self.kept
        return values, kept, values.stride(0), values.shape[1], int(masked)


@dataclass(frozen=True, slots=True)
class Selection:
    peaks: Tensor  # float32 [rows], as in Draw
    cuts: Tensor  # int64 [rows]: the filters keep the keys from this one up
    maxima: Tensor  # int64 [rows, blocks]: the best key of each block
    masses: Tensor  # int64 [rows]: the mass that min_p alone would keep, if it was summed
    candidates: Tensor  # int64 [rows, vocab]: with top_k on, every kept key and some others
    counts: Tensor  # int32 [rows]: how many candidates each row has


@triton.jit
def _bisect(
    keys: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The highest cut above `low` that keeps `target` keys, or that much mass, or else `low`.

    Each turn moves a bound onto a real key, which skips the empty stretches between them.
    """
    high = first_key(peak) + INT32_MAX
    while low < high:
        # This is the midpoint rounded up, written so that it cannot overflow.
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        weight = tl.full((SEARCH_TILE,), 0, tl.int64)
        above = tl.full((SEARCH_TILE,), ABOVE_ALL, tl.int64)
        below = tl.full((SEARCH_TILE,), BELOW_ALL, tl.int64)
        for start in range(0, count, SEARCH_TILE):
            at = start + tl.arange(0, SEARCH_TILE)
            key = tl.load(keys + at, at < count, BELOW_ALL)
            if BY_MASS:
                weight += mass(key, middle, peak, temperature)
            else:
                weight += (key >= middle).to(tl.int64)
            above = tl.where(key >= middle, tl.minimum(above, key), above)
            below = tl.where(key >= middle, below, tl.maximum(below, key))
        if tl.sum(weight) >= target:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _top_k(top_ks: tl.tensor, row: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(temperature > 0, tl.load(top_ks + row), 1)


@triton.jit
def _share_floor(peak: tl.tensor, temperature: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The cut that keeps the finite scores at least `share` times as likely as the peak."""
    score = tl.where(share > 0, peak.to(tl.float64) + temperature * tl.log(share), -float("inf"))
    return tl.maximum(first_key(score.to(tl.float32)), FIRST_FINITE)


@runtime.kernel()
def _find_block_maxima(
    scores: tl.tensor,
    kept: tl.tensor,
    stride: tl.int64,
    vocab: tl.int32,
    masked: tl.int32,
    maxima: tl.tensor,  # int64 [rows, blocks]
    blocks: tl.int32,
    UNIT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * (CHUNK // BLOCK) + tl.arange(0, CHUNK // BLOCK)
    ids = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    key = make_key(load_scores(scores, kept, row, ids, stride, vocab, masked, UNIT), ids)
    tl.store(maxima + row * blocks + block, tl.max(key, 1), block < blocks)


@runtime.kernel()
def _find_floors(
    maxima: tl.tensor,  # int64 [rows, blocks]
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,  # int64 [rows]: gets the cut of min_p
    floors: tl.tensor,  # int64 [rows]: gets the least key that may be a candidate
    masses: tl.tensor,  # This and `counts` are zeroed here, which saves two launches.
    counts: tl.tensor,
    blocks: tl.int32,
    vocab: tl.int32,
    TILE_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, TILE_BLOCKS)
    maxima += row * blocks
    peak = key_score(tl.max(tl.load(maxima + block, block < blocks, BELOW_ALL)))
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    top_k = _top_k(top_ks, row, temperature)

    cut, floor = tl.full((), ABOVE_ALL, tl.int64), tl.full((), ABOVE_ALL, tl.int64)
    if tl.abs(peak) < float("inf"):
        cut = _share_floor(peak, temperature, tl.load(min_ps + row))
        if top_k > 0:
            # The k-th largest of the blocks' maxima cannot exceed the row's k-th largest key.
            floor = _bisect(maxima, blocks, cut, top_k, peak, temperature, False)
        elif top_p < 1:
            # Tokens below this share cannot together hold 1 - top_p of the mass, even rounded up.
            floor = tl.maximum(cut, _share_floor(peak, temperature, (1 - top_p) / (4 * vocab)))
    tl.store(peaks + row, tl.where(peak == float("inf"), float("nan"), peak))
    tl.store(cuts + row, cut)
    tl.store(floors + row, floor)
    tl.store(masses + row, 0)
    tl.store(counts + row, 0)


@runtime.kernel()
def _list_candidates(
    scores: tl.tensor,
    kept: tl.tensor,
    stride: tl.int64,
    vocab: tl.int32,
    masked: tl.int32,
    maxima: tl.tensor,
    always_sum: tl.int32,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    candidates: tl.tensor,
    counts: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    temperature = tl.load(temperatures + row)
    cut, floor = tl.load(cuts + row), tl.load(floors + row)
    # After top-k, top-p needs the mass of the candidates alone.
    top_p_alone = (_top_k(top_ks, row, temperature) <= 0) & (tl.load(top_ps + row) < 1)
    sums = (always_sum != 0) | top_p_alone
    blocks = blocks_reaching(maxima, row, chunk, vocab, tl.where(sums, cut, floor))
    if blocks == 0:
        return
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    key = make_key(load_scores(scores, kept, row, ids, stride, vocab, masked, UNIT, blocks), ids)
    if sums:
        weight = mass(key, cut, tl.load(peaks + row), temperature)
        tl.atomic_add(masses + row, tl.sum(weight), sem="relaxed")

    chosen = (key >= floor).to(tl.int32)
    count = tl.sum(chosen)
    if count > 0:
        place = tl.atomic_add(counts + row, count, sem="relaxed") + tl.cumsum(chosen, 0) - 1
        tl.store(candidates + row * vocab + place, key, chosen != 0)


@runtime.kernel()
def _find_cuts(
    candidates: tl.tensor,
    counts: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    floors: tl.tensor,
    cuts: tl.tensor,
    vocab: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + row)
    if count == 0:  # Either the row's peak is not finite, or min_p is its only filter.
        return
    candidates += row * vocab
    peak, temperature = tl.load(peaks + row), tl.load(temperatures + row)
    top_k, top_p = _top_k(top_ks, row, temperature), tl.load(top_ps + row)

    cut = tl.load(floors + row)
    if (top_k > 0) & (top_k < count):
        cut = _bisect(candidates, count, cut, top_k, peak, temperature, False)
    if top_p < 1:
        total = tl.load(masses + row)
        if top_k > 0:
            total *= 0
            for start in range(0, count, SEARCH_TILE):
                at = start + tl.arange(0, SEARCH_TILE)
                key = tl.load(candidates + at, at < count, BELOW_ALL)
                total += tl.sum(mass(key, cut, peak, temperature))
        target = tl.maximum(tl.ceil(top_p * total.to(tl.float64)).to(tl.int64), 1)
        cut = _bisect(candidates, count, cut, target, peak, temperature, True)
    tl.store(cuts + row, cut)


def select(scores: MaskedScores, filters: Filters, always_sum: bool = False) -> Selection:
    """Find each row's cut. Summing a row's mass costs a second read, so it is done on demand."""
    rows, vocab = scores.values.shape
    blocks = cdiv(vocab, BLOCK.value)
    peaks = scores.values.new_empty(rows)
    cuts, floors, masses = peaks.new_empty(3, rows, dtype=torch.int64)
    maxima, candidates = cuts.new_empty(rows, blocks), cuts.new_empty(rows, vocab)
    counts = peaks.new_empty(rows, dtype=torch.int32)
    source, unit, warps = scores.arguments, scores.unit, CHUNK_WARPS

    runtime.launch(
        _find_block_maxima, scores.grid, *source, maxima, blocks, UNIT=unit, num_warps=warps
    )
    runtime.launch(
        _find_floors,
        (rows,),
        maxima,
        filters.temperature,
        filters.min_p,
        filters.top_k,
        filters.top_p,
        peaks,
        cuts,
        floors,
        masses,
        counts,
        blocks,
        vocab,
        TILE_BLOCKS=triton.next_power_of_2(blocks),
        num_warps=warps,
    )
    runtime.launch(
        _list_candidates,
        scores.grid,
        *source,
        maxima,
        int(always_sum),
        filters.temperature,
        filters.top_k,
        filters.top_p,
        peaks,
        cuts,
        floors,
        masses,
        candidates,
        counts,
        UNIT=unit,
        num_warps=warps,
    )
    runtime.launch(
        _find_cuts,
        (rows,),
        candidates,
        counts,
        filters.temperature,
        filters.top_k,
        filters.top_p,
        peaks,
        masses,
        floors,
        cuts,
        vocab,
        num_warps=warps,
    )
    return Selection(peaks, cuts, maxima, masses, candidates, counts)
