"""The one sampler: every generated, drafted, traced and prompt row goes through it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.interface import Kernels
from tokenshard.kernels.sampling import BITMAP_WORD, Draw, FusedSampler
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import RowKind
from tokenshard.protocol.records import RowFormat, Source, Status
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.sampling import constraints, scores
from tokenshard.sampling.constraints import GrammarMasks
from tokenshard.sampling.extensions import Extensions
from tokenshard.sampling.rows import Rows
from tokenshard.sampling.settings import SlotSettings

Restore = Callable[[], object]

_SPARSE = 8  # Saving a score and putting it back costs about as much as copying this many.


@dataclass(frozen=True)
class Sampled:
    """The outputs of adjacent rows that share a format, under their names in `records.OUTPUTS`."""

    format: RowFormat
    columns: dict[str, Tensor]  # each [rows] or [rows, width]
    faults: dict[int, str]  # what an extension or a grammar raised, by row among all those sampled


@dataclass(frozen=True)
class Packed:
    """Rows that a fused sampler has turned into records, and which have no other outputs."""

    rows: int
    gathered: Tensor  # int32 [rows * words]


class BatchSampler:
    def __init__(
        self, kernels: Kernels, settings: SlotSettings, setup: WorkerSetup, device: torch.device
    ) -> None:
        self._kernels, self._settings = kernels, settings
        self._extensions = Extensions(setup.config)
        self._undrawable = upload(setup.undrawable_ids, np.int64, device)
        self.fused = kernels.fused_sampler(settings.tables, self._undrawable)

    def __call__(
        self, logits: Tensor, rows: Rows, masks: GrammarMasks | None = None
    ) -> Iterator[Sampled | Packed]:
        """The outputs of `logits` (float32 [rows, vocab], which may be overwritten), in order."""
        for is_prompt, where, part in rows.groups(lambda segment: segment.kind is RowKind.PROMPT):
            own = logits if part is rows else logits[where]
            if is_prompt:
                yield from self._score_prompts(own, part)
            elif self.fused and _can_fuse(self.fused, part):
                yield from _sample_fused(self.fused, own, part)
            else:
                yield from self._sample(own, part, masks and masks.part(where), where.start)

    def _score_prompts(self, logits: Tensor, rows: Rows) -> Iterator[Sampled]:
        for row_format, where, part in rows.groups(lambda segment: segment.format):
            tokens = part.next_tokens()
            columns = {"status": torch.zeros_like(tokens), "token": tokens, "logits": logits[where]}
            if row_format.listed is not None or row_format.given:
                one = logits.new_ones(len(tokens), dtype=torch.float64)
                columns |= scores.report(
                    self._kernels, logits[where], None, one, tokens, part, row_format
                )
            yield Sampled(row_format, columns, {})

    def _sample(
        self, logits: Tensor, rows: Rows, masks: GrammarMasks | None, first_row: int
    ) -> Iterator[Sampled]:
        processed, faults, restore = self._process(logits, rows, masks)
        faults |= masks.faults if masks else {}
        filters = self._settings.filters(rows.history.slots)
        draw = self._kernels.draw(
            constraints.within_trace_masks(processed, rows),
            filters,
            self._kernels.noise(self._settings.seeds, rows.history.slots, rows.history.lengths),
        )
        tokens, status = _outcome(draw, rows, faults)
        faults = {first_row + row: message for row, message in faults.items()}
        temperature = filters.temperature.masked_fill(filters.temperature == 0, 1.0)

        if any(segment.format.mask_bound for segment in rows.segments):
            drawn = scores.logprobs(processed.gather(1, tokens[:, None].long()), draw, temperature)
        restore()
        for row_format, where, part in rows.groups(lambda segment: segment.format):
            columns = {"status": status[where], "token": tokens[where], "logits": logits[where]}
            if row_format.listed is not None:
                raw = row_format.source is Source.RAW
                columns |= scores.report(
                    self._kernels,
                    logits[where] if raw else processed[where],
                    draw.kept[where] if row_format.source is Source.PROCESSED else None,
                    torch.ones_like(temperature[where]) if raw else temperature[where],
                    tokens[where],
                    part,
                    row_format,
                )
                columns["status"] = status[where].where(status[where] != 0, columns["status"])
            if row_format.mask_bound:
                columns |= {"sampling_logprob": drawn[where], "mask_size": draw.counts[where]}
            if row_format.mask_as_bitmap:
                columns["mask_words"] = self._ids_or_bitmaps(draw.kept[where], draw.counts[where])
            if row_format.mask_as_ids:
                columns["mask_ids"] = self._kernels.bitmap_ids(
                    draw.kept[where], row_format.mask_bound
                )
            yield Sampled(row_format, columns, faults)

    def _ids_or_bitmaps(self, bitmaps: Tensor, sizes: Tensor) -> Tensor:
        """Ids take their bitmap's place if they fit, which spares the driver listing them."""
        width = bitmaps.shape[1]
        return bitmaps.where(sizes[:, None] > width, self._kernels.bitmap_ids(bitmaps, width))

    def _process(
        self, logits: Tensor, rows: Rows, masks: GrammarMasks | None
    ) -> tuple[Tensor, dict[int, str], Restore]:
        """The scores before temperature, what extensions raised, and a call to make after the draw.

        The scores may be the logits themselves, edited in place. If any row reports raw logits,
        the call then undoes the edits.
        """
        edited = any(
            segment.request.penalised or segment.request.constrained for segment in rows.segments
        )
        if not edited and not len(self._undrawable):
            return logits, {}, _nothing
        processed, restore = self._editable(logits, rows)
        processed.index_fill_(1, self._undrawable, -math.inf)
        constraints.follow_grammars(processed, masks)
        constraints.allow(processed, rows)
        constraints.bias(processed, rows)
        constraints.hold_back_stops(processed, rows, self._settings, masks)
        constraints.penalise(processed, rows, self._settings, self._kernels)
        constraints.ban_bad_words(processed, rows)
        constraints.end_thinking(processed, rows)
        if not any(segment.request.extended for segment in rows.segments):
            return processed, {}, restore
        faults = self._extensions.apply(processed, rows, self._settings.seeds[rows.history.slots])
        constraints.follow_grammars(processed, masks)  # An extension may have lifted a ban.
        return processed.index_fill_(1, self._undrawable, -math.inf), faults, restore

    def _editable(self, logits: Tensor, rows: Rows) -> tuple[Tensor, Restore]:
        """Scores that may be edited. A copy costs more than the rest of sampling, so avoid one."""
        if not any(segment.format.needs_raw for segment in rows.segments):
            return logits.contiguous(), _nothing
        # Penalties alone edit only the history's tokens, which can be saved and put back.
        has_short_histories = rows.max_length <= logits.shape[1] // _SPARSE
        can_restore = has_short_histories and all(
            segment.format.source is Source.RAW and not segment.request.constrained
            for segment in rows.segments
        )
        if not can_restore:
            return logits.clone(), _nothing
        history = rows.history.tokens[rows.history.slots, : rows.max_length]
        touched = torch.cat([history, self._undrawable.expand(len(history), -1)], dim=1)
        saved = logits.gather(1, touched)
        return logits, lambda: logits.scatter_(1, touched, saved)


def _can_fuse(fused: FusedSampler, rows: Rows) -> bool:
    kinds = {(segment.request, segment.kind) for segment in rows.segments}
    return all(
        kind is RowKind.SAMPLE and not request.constrained and fused.serves(request.format(kind))
        for request, kind in kinds
    )


def _sample_fused(fused: FusedSampler, logits: Tensor, rows: Rows) -> Iterator[Packed]:
    for row_format, where, part in rows.groups(lambda segment: segment.format):
        own = logits if part is rows else logits[where]
        yield Packed(where.stop - where.start, fused(own, part.history, row_format))


def _nothing() -> None:
    pass


def _outcome(draw: Draw, rows: Rows, faults: dict[int, str]) -> tuple[Tensor, Tensor]:
    """Each row's token and status, as int32 [rows]."""
    tokens, status = draw.tokens, scores.status(draw.peak)
    if any(segment.kind is RowKind.TRACE for segment in rows.segments):
        traced = rows.flags(lambda segment: segment.kind is RowKind.TRACE)
        tokens = torch.where(traced, rows.next_tokens(), tokens)
        word = draw.kept.gather(1, (tokens // BITMAP_WORD).long()[:, None])[:, 0]
        outside = (word >> tokens % BITMAP_WORD) & 1 == 0
        masked = rows.flags(lambda s: s.format.mask_bound or s.request.params.trace_sampling_mask)
        status.masked_fill_(outside & masked & (status == 0), Status.OUTSIDE_MASK.value)
    if faults:
        failed = upload(list(faults), np.int64, rows.device)
        status.index_fill_(0, failed, Status.EXTENSION_FAULT.value)
    return tokens, status
