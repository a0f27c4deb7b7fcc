"""The edits that come before temperature, in place on float32 [rows, vocab] scores.

Each edit works on (row, id) pairs for many rows at once, and costs nothing if no row uses it.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.interface import Kernels
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import ThinkingMarkers
from tokenshard.sampling.rows import Entries, Rows
from tokenshard.sampling.settings import SlotSettings


class GrammarMasks(NamedTuple):
    """What grammars allow in some rows. A row without a grammar allows everything."""

    bitmaps: Tensor  # int32 [rows, words], laid out as `BITMAP_WORD` describes
    complete: Tensor  # bool [rows]: the grammar allows nothing but EOS
    faults: dict[int, str]  # by row, why its grammar could give no mask

    def part(self, where: slice) -> "GrammarMasks":
        rows = range(where.start, where.stop)
        faults = {row - where.start: fault for row, fault in self.faults.items() if row in rows}
        return GrammarMasks(self.bitmaps[where], self.complete[where], faults)


def follow_grammars(scores: Tensor, masks: GrammarMasks | None) -> None:
    if masks is not None:
        octets = masks.bitmaps.view(torch.uint8).flatten().int()
        banned = _clear_bits(scores.device).index_select(0, octets).view(torch.bool)
        scores.masked_fill_(banned.view(len(scores), -1)[:, : scores.shape[1]], -math.inf)


def allow(scores: Tensor, rows: Rows) -> None:
    for entries in rows.entries(lambda request: request.allowed_ids):
        _keep_only(scores, entries)


def bias(scores: Tensor, rows: Rows) -> None:
    ids = rows.entries(lambda request: request.bias_ids)
    biases = rows.entries(lambda request: request.bias_values)
    for (_, row, tokens), (_, _, values) in zip(ids, biases, strict=True):
        scores[row, tokens] += values


def hold_back_stops(
    scores: Tensor, rows: Rows, settings: SlotSettings, masks: GrammarMasks | None
) -> None:
    """Ban the tokens that would end a sequence before `min_tokens`, unless its grammar is over."""
    history = rows.history
    for _, row, ids in rows.entries(lambda request: request.end_ids):
        too_soon = history.lengths - history.prompt_lengths < settings.min_tokens(history.slots)
        if masks is not None:
            too_soon &= ~masks.complete
        _ban(scores, row, ids, too_soon[row])


def penalise(scores: Tensor, rows: Rows, settings: SlotSettings, kernels: Kernels) -> None:
    if any(segment.request.penalised for segment in rows.segments):
        kernels.penalise(scores, rows.history, settings.penalties(rows.history.slots))


def ban_bad_words(scores: Tensor, rows: Rows) -> None:
    """Ban a word's last token wherever the output ends with the rest of it."""
    history = rows.history
    for _, row, table in rows.entries(lambda request: request.bad_words):
        back, ids = table.unbind(1)
        positions = history.lengths[row] - back.clamp(min=1)
        recent = history.tokens[history.slots[row], positions.clamp(min=0)]
        differs = (back > 0) & ((recent != ids) | (positions < history.prompt_lengths[row]))
        # A word's entries begin with its last token, which counts the differences of the rest.
        last = torch.arange(len(back), device=scores.device) - back
        differences = torch.zeros_like(back).index_add_(0, last, differs.long())
        _ban(scores, row, ids, (back == 0) & (differences == 0))


def end_thinking(scores: Tensor, rows: Rows) -> None:
    """Leave only the closer where reasoning has spent its budget, once nothing else bans it."""
    if not any(segment.request.settings.thinking for segment in rows.segments):
        return
    for markers, where, part in rows.groups(lambda segment: segment.request.settings.thinking):
        if markers is None:
            continue
        budgets = [segment.request.params.thinking_token_budget for segment, _ in part.each()]
        is_spent = _thinking_tokens(part, markers) >= upload(budgets, np.int64, rows.device)
        own = scores[where]
        closer = own[:, markers.closer].clone()
        own.masked_fill_((is_spent & closer.isfinite())[:, None], -math.inf)
        own[:, markers.closer] = closer


def _thinking_tokens(rows: Rows, markers: ThinkingMarkers) -> Tensor:
    """int64 [rows]: the length of each row's open reasoning, or less than 0 if it has none."""
    history = rows.history
    tokens = history.tokens[history.slots, : rows.max_length]  # [rows, positions]
    positions = torch.arange(tokens.shape[1], device=rows.device)
    opens = positions >= history.prompt_lengths[:, None]
    for offset, token in enumerate(markers.opener):
        opens &= tokens.roll(-offset, dims=1) == token
    # An opener that lies past a row's length, where the table is stale, gives a negative length.
    starts = positions.where(opens, tokens.shape[1] + 1).amin(dim=1) + len(markers.opener)
    ends = tokens == markers.closer
    for token in markers.other_ends:
        ends |= tokens == token
    ends &= (positions >= starts[:, None]) & (positions < history.lengths[:, None])
    return (history.lengths - starts).masked_fill(ends.any(dim=1), -1)


def within_trace_masks(scores: Tensor, rows: Rows) -> Tensor:
    """A copy in which each row with a recorded mask keeps only its ids, or else `scores`."""
    if not any(segment.request.params.trace_sampling_mask for segment in rows.segments):
        return scores
    masks = {
        row: recorded[segment.start + place]
        for row, (segment, place) in enumerate(rows.each())
        if (recorded := segment.request.params.trace_sampling_mask)
    }
    row = np.repeat(list(masks), [len(mask) for mask in masks.values()])
    ids = np.concatenate(list(masks.values()))
    scores = scores.clone()
    limited, pairs = (
        upload(values, np.int64, scores.device) for values in (list(masks), [row, ids])
    )
    _keep_only(scores, Entries(limited, *pairs))
    return scores


@functools.cache
def _clear_bits(device: torch.device) -> Tensor:
    """int64 [256]: for each byte, eight bools that say which of its bits are clear."""
    bits = np.unpackbits(~np.arange(256, dtype=np.uint8), bitorder="little")
    return upload(bits.view(np.int64), np.int64, device)


def _keep_only(scores: Tensor, entries: Entries) -> None:
    rows, row, ids = entries
    kept = scores[row, ids]
    scores.index_fill_(0, rows, -math.inf)
    scores[row, ids] = kept


def _ban(scores: Tensor, row: Tensor, ids: Tensor, banned: Tensor) -> None:
    # Taking the minimum lets a ban win where the same id is listed both as banned and as not.
    ceiling = torch.where(banned, -math.inf, math.inf).to(scores.dtype)
    scores.view(-1).scatter_reduce_(0, row * scores.shape[1] + ids, ceiling, "amin")
