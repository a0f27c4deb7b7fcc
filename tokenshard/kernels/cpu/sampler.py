"""Takes each row from its logits to its record in one visit. See `FusedSampler`.

The separate kernels each read all the rows from memory. Here a row is read once, and is still in
L2 for the other passes, which are the same code.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numba.np.unsafe.ndarray import to_fixed_tuple
from torch import Tensor

from tokenshard.kernels.cpu import nucleus, scans
from tokenshard.kernels.cpu.draw import bitmap_ids, draw, draw_row, list_bits
from tokenshard.kernels.cpu.jit import helper, inlined, threads
from tokenshard.kernels.cpu.penalties import penalise, penalise_row
from tokenshard.kernels.cpu.rank import place, rank
from tokenshard.kernels.cpu.recording import activations, expect, launch
from tokenshard.kernels.cpu.scans import GROUP, LOWEST
from tokenshard.kernels.cpu.tokens import HASH, hash_position
from tokenshard.kernels.sampling import BITMAP_WORD, Filters, History, Penalties, SamplerTables
from tokenshard.protocol.records import WORD_BYTES, RowFormat, Source, Status
from tokenshard.utils import cdiv

_MAX_LISTED = 64  # The best tokens are sorted by insertion, which is only fast for a few.

_Normaliser = tuple[np.float32, np.float32, float]  # a row's peak, log mass and temperature


class _Layout(NamedTuple):
    """A `RowFormat` for compiled code. First comes the word at which each output starts, or -1."""

    status: int
    token: int
    score: int
    rank: int
    top_ids: int
    top_scores: int
    top_ranks: int
    sampling_logprob: int
    mask_size: int
    mask_ids: int
    mask_words: int

    listed: int
    mask_width: int
    is_raw: int
    is_filtered: int
    is_normalised: int
    # Numba's cache knows only this folder's source, so constants from elsewhere are arguments.
    not_finite: int = Status.NOT_FINITE.value
    empty: int = Status.EMPTY.value


_FIELDS = len(_Layout._fields)
_OUTPUTS = _Layout._fields[: _Layout._fields.index("listed")]


@functools.lru_cache(maxsize=4096)
def _layout(row: RowFormat) -> _Layout | None:
    fields = row.gathered.fields
    assert fields is not None
    if row.direct.itemsize or row.listed_by_id or (row.listed or 0) > _MAX_LISTED:
        return None
    if not fields.keys() <= set(_OUTPUTS):
        return None
    return _Layout(
        **{name: fields[name][1] // WORD_BYTES if name in fields else -1 for name in _OUTPUTS},
        listed=row.listed or 0,
        mask_width=min(row.mask_bound, row.bitmap_words),
        is_raw=int(row.source is Source.RAW),
        is_filtered=int(row.source is Source.PROCESSED),
        is_normalised=int(row.normalised),
    )


class Sampler:
    def __init__(self, tables: SamplerTables, undrawable_ids: Tensor) -> None:
        tensors = tables.filters, tables.penalties, tables.seeds, undrawable_ids
        self._tables = [tensor.numpy() for tensor in tensors]
        self._scratch = functools.lru_cache(maxsize=1)(_scratch)

    def serves(self, row_format: RowFormat) -> bool:
        return _layout(row_format) is not None

    def __call__(self, logits: Tensor, history: History, row_format: RowFormat) -> Tensor:
        tokens, slots = history.tokens.numpy(), history.slots.numpy()
        out = activations(len(slots), row_format.words)
        most_edits = tokens.shape[1] + len(self._tables[-1])
        launch(
            _sample,
            len(slots),
            out.numpy().view(np.int32),
            out.numpy(),
            (logits if logits.is_contiguous() else logits.contiguous()).numpy(),
            tokens,
            slots,
            history.lengths.numpy(),
            history.prompt_lengths.numpy(),
            *self._tables,
            HASH,
            np.array(_layout(row_format)),
            *self._scratch(threads(), row_format.vocab, most_edits),
        )
        return out.view(torch.int32).view(-1)


def fused_sampler(tables: SamplerTables, undrawable_ids: Tensor) -> Sampler:
    sampler = Sampler(tables, undrawable_ids)
    expect(functools.partial(_sample_in_every_way, sampler))
    return sampler


def _sample_in_every_way(sampler: Sampler) -> None:
    """Launch each operation of sampling. Together they take as long to compile as a whole model."""
    logits, ids = torch.zeros(1, 1, dtype=torch.float32), torch.zeros(1, 1, dtype=torch.int32)
    real, whole = torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.int64)
    history = History(ids, whole, whole, whole)
    bitmap_ids(ids, 1)
    penalise(logits, history, Penalties(logits[0], logits[0], logits[0]))
    rank(logits, None, real, ids, 0)
    draw(logits, Filters(real, real, whole, real), whole)
    sampler(logits, history, RowFormat(vocab=1))


def _scratch(parts: int, vocab: int, most_edits: int) -> tuple[np.ndarray, ...]:
    """A row of each array for each thread."""
    bitmaps = np.empty((parts, cdiv(vocab, BITMAP_WORD)), np.int32)
    saved = np.empty((parts, most_edits), np.float32)
    maxima = np.empty((parts, cdiv(vocab, GROUP)), np.float32)
    return bitmaps, bitmaps.view(np.uint16), saved, maxima, *nucleus.scratch(parts, vocab)


@helper
def _sample(
    part: int,
    parts: int,
    rows: int,
    records: np.ndarray,
    floats: np.ndarray,  # the same memory as `records`
    logits: np.ndarray,
    tokens: np.ndarray,
    slots: np.ndarray,
    lengths: np.ndarray,
    prompt_lengths: np.ndarray,
    filters: np.ndarray,
    penalties: np.ndarray,
    seeds: np.ndarray,
    undrawable: np.ndarray,
    constants: np.ndarray,
    fields: np.ndarray,  # of a `_Layout`
    bitmaps: np.ndarray,
    all_kept: np.ndarray,  # the same memory as `bitmaps`
    all_saved: np.ndarray,
    all_maxima: np.ndarray,
    ids: np.ndarray,
    values: np.ndarray,
    masses: np.ndarray,
    work: np.ndarray,
) -> None:
    layout = _Layout(*to_fixed_tuple(fields, _FIELDS))
    kept, saved, maxima, buffer = all_kept[part], all_saved[part], all_maxima[part], values[part]
    scratch = ids[part], values[part], masses[part], work[part]
    for r in range(part, rows, parts):
        row, record, slot = logits[r], records[r], slots[r]
        for word in range(len(record)):
            record[word] = 0
        penalty = penalties[0, slot], penalties[1, slot], penalties[2, slot]
        is_penalised = penalty[0] != 1 or penalty[1] != 0 or penalty[2] != 0
        history = tokens[slot, : lengths[r] if is_penalised else 0]
        _edit(row, saved, undrawable, history)
        penalise_row(row, history, prompt_lengths[r], penalty, ids[part])

        own = filters[0, slot], filters[1, slot], np.int64(filters[2, slot]), filters[3, slot]
        noise = hash_position(seeds[slot], lengths[r], constants)
        token, count, peak, log_mass = draw_row(row, kept, maxima, own, noise, scratch)
        record[layout.status], record[layout.token] = _status(peak, layout), token
        if record[layout.status]:
            continue
        temperature = own[0] if own[0] else 1.0
        if layout.mask_width:
            logprob = _logprob(row[token], peak, log_mass, temperature)
            floats[r, layout.sampling_logprob] = logprob
            _write_mask(record, layout, bitmaps[part], count)
        if layout.score < 0:
            continue

        within = kept[: len(kept) if layout.is_filtered else 0]
        if layout.is_raw:
            peak = _restore(row, maxima, saved, undrawable, history, within, buffer)
            record[layout.status], temperature = _status(peak, layout), 1.0
            if record[layout.status]:
                continue
        # For filtered scores, the draw has already weighed the same tokens.
        if not layout.is_filtered:
            ahead = parts * len(row) if r + parts < rows else 0
            mass = scans.total_mass(row, within, maxima, peak, 1.0, buffer, ahead)
            log_mass = np.float32(scans.log_mass(mass))
        normaliser = peak, log_mass, temperature
        _write_scores(record, floats[r], layout, row, within, maxima, normaliser, scratch)


@helper
def _edit(row: np.ndarray, saved: np.ndarray, undrawable: np.ndarray, history: np.ndarray) -> None:
    """Ban the undrawable ids, after saving their logits and those that the penalties change."""
    for i in range(len(history)):
        saved[len(undrawable) + i] = row[history[i]]
    for i in range(len(undrawable)):
        saved[i], row[undrawable[i]] = row[undrawable[i]], -np.inf


@helper
def _restore(
    row: np.ndarray,
    maxima: np.ndarray,
    saved: np.ndarray,
    undrawable: np.ndarray,
    history: np.ndarray,
    everything: np.ndarray,
    buffer: np.ndarray,
) -> np.float32:
    """Put the raw logits and their groups' maxima back, and return their peak."""
    only_rose = True
    for i in range(len(undrawable) + len(history)):
        token = undrawable[i] if i < len(undrawable) else history[i - len(undrawable)]
        only_rose &= row[token] <= saved[i] < np.inf
        row[token], maxima[token // GROUP] = saved[i], max(maxima[token // GROUP], saved[i])
    if not only_rose:  # A negative penalty had raised a score, or one is not finite.
        return scans.find_maxima(maxima, row, everything, buffer)
    peak = maxima[0]
    for best in maxima:
        peak = max(peak, best)
    return peak


@helper
def _write_mask(record: np.ndarray, layout: _Layout, bitmap: np.ndarray, count: int) -> None:
    record[layout.mask_size] = count
    mask = record[max(layout.mask_ids, layout.mask_words) :][: layout.mask_width]
    if layout.mask_words >= 0 and count > len(mask):
        for word in range(len(mask)):
            mask[word] = bitmap[word]
    else:
        list_bits(mask, bitmap)


@helper
def _write_scores(
    record: np.ndarray,
    floats: np.ndarray,
    layout: _Layout,
    row: np.ndarray,
    kept: np.ndarray,
    maxima: np.ndarray,
    normaliser: _Normaliser,
    scratch: nucleus.Scratch,
) -> None:
    """What `sampling.scores.report` gives. `maxima` may count scores outside `kept`."""
    best, values, _, work = scratch
    token = record[layout.token]
    score, record[layout.rank] = place(row, kept, maxima, token)
    floats[layout.score] = _reported(score, normaliser, layout)

    count, floor = 0, np.float32(LOWEST)
    if layout.listed:
        count = scans.collect_best(best, values, row, kept, maxima, floor, layout.listed, work)
    for i in range(1, count):  # The tokens arrive in id order, which equal scores keep.
        while i and values[i] > values[i - 1]:
            best[i], best[i - 1] = best[i - 1], best[i]
            values[i], values[i - 1] = values[i - 1], values[i]
            i -= 1
    for i in range(layout.listed):
        if i >= count:
            best[i], values[i] = -1, -np.inf
        record[layout.top_ids + i] = best[i]
        record[layout.top_ranks + i] = i + 1 if i < count else 0
        floats[layout.top_scores + i] = _reported(values[i], normaliser, layout)
        if best[i] == token:
            record[layout.rank] = i + 1


@inlined
def _status(peak: float, layout: _Layout) -> int:
    if math.isfinite(peak):
        return 0
    return layout.not_finite if math.isnan(peak) else layout.empty


@inlined
def _reported(score: float, normaliser: _Normaliser, layout: _Layout) -> np.float32:
    peak, log_mass, temperature = normaliser
    if layout.is_normalised:
        return _logprob(score, peak, log_mass, temperature)
    return _saturate(np.float64(score) / temperature, score)


@inlined
def _logprob(score: float, peak: float, log_mass: float, temperature: float) -> np.float32:
    return _saturate((np.float64(score) - np.float64(peak)) * (1 / temperature), score) - log_mass


@inlined
def _saturate(scaled: float, score: float) -> np.float32:
    """Clamp to float32's range, so that minus infinity means masked at any temperature."""
    return np.float32(-np.inf if score == -np.inf else min(max(scaled, LOWEST), -LOWEST))
