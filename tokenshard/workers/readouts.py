"""The way from hidden states to records: logits go to their owners, and outputs to every rank."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tokenshard.collectives.columns import span
from tokenshard.collectives.group import Group, SoloGroup
from tokenshard.collectives.owners import ItemRows, OwnerPlan
from tokenshard.decoding.interface import Decoder
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.transfer import upload
from tokenshard.layers.embedding import LMHead
from tokenshard.protocol.plan import RowKind, StepPlan
from tokenshard.protocol.records import FEEDBACK, WORD_BYTES
from tokenshard.sampling.rows import Rows, Segment
from tokenshard.sampling.sampler import Packed, Sampled
from tokenshard.sampling.settings import SlotSettings
from tokenshard.workers.adapters import AdapterSlots

# A rank holds at most this many whole rows of logits, which bounds a long prompt's memory.
TILE_ROWS = 256


@dataclass(frozen=True)
class Tile:
    """Up to TILE_ROWS rows for each rank to sample."""

    # The rows that this rank owns:
    hidden: Tensor  # [rows, hidden]
    logits: Tensor  # float32 [rows, vocab]
    rows: Rows
    readouts: list[ItemRows]
    # The rows of all ranks, owner after owner:
    segments: list[Segment]
    owned: list[int] | None  # how many each rank owns, or None if every rank samples them all


class Probe(Protocol):
    """Built on every rank from its `layers.Context` and the arguments of its `ProbeSpec`."""

    def __call__(self, tile: Tile) -> dict[str, Tensor]:
        """The probe's outputs for this rank's rows. All ranks call it together."""


class Records(NamedTuple):
    """A tile's outputs on their owner, as flat int32 words in the order that it sampled them."""

    gathered: list[Tensor]
    direct: list[Tensor]
    feedback: list[Tensor]
    faults: list[tuple[int, int, str]]  # as in `StepResult`


class _TileRows(NamedTuple):
    """What a `Tile` has before the forward pass has run. Tensors are int64 [rows]."""

    rows: Tensor | slice  # of the forward pass, owner after owner
    counts: list[int]  # of each rank
    segments: list[Segment]
    # This rank's part:
    mine: slice
    own_slots: Tensor
    own_segments: list[Segment]
    own_readouts: list[ItemRows]


class Readouts:
    """Which rank samples which rows of a step, and where their records go, as the plan says."""

    def __init__(self, plan: StepPlan, settings: SlotSettings, group: Group, sharded: bool) -> None:
        self._readouts, self._settings = plan.readouts, settings
        self._group, self._sharded = group, sharded
        # Unsharded, the driver gives all readouts to rank 0, and every rank acts as a lone rank 0.
        self._samplers = group if sharded else SoloGroup()
        pairs = [(r, settings.requests[r.slot].format(r.kind)) for r in plan.readouts]
        kinds = [(readout.kind is RowKind.PROMPT, row) for readout, row in pairs]
        self._owners = OwnerPlan(self._samplers, [r.owner for r in plan.readouts], kinds)
        self.words = [r.rows * row.words for r, row in pairs]
        self._direct_words = [r.rows * row.direct.itemsize // WORD_BYTES for r, row in pairs]
        self._tiles: list[_TileRows] = []

    def serves(self, plan: StepPlan) -> bool:
        """Whether the next step reads out the same rows, as most decode steps do."""
        return not plan.joins and plan.readouts == self._readouts

    def exchange(
        self,
        plan: StepPlan,
        hidden: Tensor,
        head: LMHead,
        batch: Batch,
        decoder: Decoder,
        adapters: AdapterSlots | None = None,
    ) -> Iterator[Tile]:
        """Compute the logits tile by tile, and bring each row whole to its owner.

        `adapters` are given if one of the rows' adds to the head.
        """
        if not self._tiles:
            shares = self._owners.tiles([readout.rows for readout in self._readouts], TILE_ROWS)
            self._tiles = [self._tile_rows(each, hidden.device) for each in shares]
        for tile in self._tiles:
            states, owned = _take(hidden, tile.rows), tile.counts if self._sharded else None
            positions = _take(_take(batch.positions, tile.rows), tile.mine)
            history = decoder.history(tile.own_slots, positions)
            with (
                adapters.applied(_take(batch.slots, tile.rows))
                if adapters
                else contextlib.nullcontext()
            ):
                logits = head(states, owned)
            yield Tile(
                hidden=_take(states, tile.mine),
                logits=logits,
                rows=Rows(tile.own_segments, history, plan.max_length),
                readouts=tile.own_readouts,
                segments=tile.segments,
                owned=owned,
            )

    def gather(self, tiles: Sequence[Records], device: torch.device) -> Tensor:
        """Every rank's records in batch order, by one padded all-gather."""
        return self._owners.gather(_joined((tile.gathered for tile in tiles), device), self.words)

    def gather_feedback(
        self, tiles: Sequence[Records], words: int, device: torch.device
    ) -> Tensor | None:
        """Like `gather`, for the `words` of each sampled row that only the decoder reads."""
        if not words:
            return None
        sizes = [r.rows * words * (r.kind is not RowKind.PROMPT) for r in self._readouts]
        return self._owners.gather(_joined((tile.feedback for tile in tiles), device), sizes)

    def direct(self, tiles: Sequence[Records], device: torch.device) -> Tensor:
        """The records that this rank alone sends to the driver, in batch order."""
        mine = _joined((tile.direct for tile in tiles), device)
        if not self._sharded and self._group.rank > 0:
            return mine[:0]
        return self._owners.reorder(mine, self._direct_words)

    def _tile_rows(self, shares: Sequence[list[ItemRows]], device: torch.device) -> _TileRows:
        readouts, rank = self._readouts, self._samplers.rank
        described = [
            (readouts[item].first_row + row, readouts[item].slot)
            for item, start, rows in itertools.chain.from_iterable(shares)
            for row in range(start, start + rows)
        ]
        rows, slots = upload(np.transpose(described), np.int64, device)
        is_from_the_start = all(row == place for place, (row, _) in enumerate(described))
        counts = [sum(part.rows for part in share) for share in shares]
        segments = [list(map(self._segment, share)) for share in shares]
        mine = span(counts, rank)
        return _TileRows(
            rows=slice(0, len(described)) if is_from_the_start else rows,
            counts=counts,
            segments=list(itertools.chain.from_iterable(segments)),
            mine=mine,
            own_slots=slots[mine],
            own_segments=segments[rank],
            own_readouts=shares[rank],
        )

    def _segment(self, part: ItemRows) -> Segment:
        readout = self._readouts[part.item]
        request = self._settings.requests[readout.slot]
        return Segment(request, readout.kind, readout.index + part.start, part.rows)


def pack(tile: Tile, outputs: Iterable[Sampled | Packed], probed: dict[str, Tensor]) -> Records:
    """Put the outputs of each of a tile's rows side by side, as its format says."""
    records, start = Records([], [], [], []), 0
    faults: dict[int, str] = {}
    for sampled in outputs:
        if isinstance(sampled, Packed):
            records.gathered.append(sampled.gathered)
            start += sampled.rows
            continue
        where = slice(start, start := start + len(sampled.columns["token"]))
        columns = sampled.columns | {name: values[where] for name, values in probed.items()}
        records.gathered.extend(record_words(columns, sampled.format.gathered))
        records.direct.extend(record_words(columns, sampled.format.direct))
        if FEEDBACK in columns:
            records.feedback.append(columns[FEEDBACK].view(-1))
        faults |= sampled.faults
    if faults:
        rows = [(r.item, r.start + place) for r in tile.readouts for place in range(r.rows)]
        records.faults.extend((*rows[row], message) for row, message in faults.items())
    return records


def record_words(columns: dict[str, Tensor], record: np.dtype) -> list[Tensor]:
    if not record.names:
        return []
    return [torch.column_stack([columns[name].view(torch.int32) for name in record.names]).view(-1)]


def _take(values: Tensor, rows: Tensor | slice) -> Tensor:
    """`values[rows]`, with no view if that is all rows: torch takes microseconds to make one."""
    if isinstance(rows, slice):
        return values if rows.stop - rows.start == values.shape[0] else values[rows]
    return values.index_select(0, rows)


def _joined(parts: Iterable[list[Tensor]], device: torch.device) -> Tensor:
    flat = list(itertools.chain.from_iterable(parts))
    if len(flat) == 1:
        return flat[0]
    return torch.cat(flat) if flat else torch.empty(0, dtype=torch.int32, device=device)
