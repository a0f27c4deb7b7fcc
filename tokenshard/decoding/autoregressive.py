"""One token a step, or several where drafts turn out to equal the tokens that are drawn.

Tokens and positions live on the device, because the driver plans a step before it has seen the
last one: only the workers know which tokens were drawn and how many drafts were kept.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard.decoding.interface import Committed, Drafter
from tokenshard.kernels.interface import Batch, History, Kernels
from tokenshard.kernels.tokens import SampledRows, TokenTable
from tokenshard.kernels.transfer import upload
from tokenshard.schema.plan import Chunk, Join, Readout, RowKind, StepPlan
from tokenshard.schema.reuse import LastResult
from tokenshard.schema.workers import WorkerSetup


class AutoregressiveDecoder:
    def __init__(
        self, setup: WorkerSetup, kernels: Kernels, device: torch.device, drafter: Drafter | None
    ) -> None:
        self._device, self._drafts = device, setup.config.num_speculative_tokens
        self._kernels, self._drafter = kernels, drafter

        def by_slot(*shape: int, dtype: torch.dtype) -> Tensor:
            """The last slot belongs to the rows that pad a step."""
            return torch.zeros(setup.config.max_num_seqs + 1, *shape, dtype=dtype, device=device)

        self._tokens = by_slot(setup.max_model_len + self._drafts, dtype=torch.int32)
        self._cursors = by_slot(dtype=torch.int64)
        self._draft_counts = by_slot(dtype=torch.int32)
        self._table = TokenTable(self._tokens, self._cursors, self._draft_counts, self._drafts)
        self._prompt_lengths = by_slot(dtype=torch.int64)
        self._places = torch.arange(1 + self._drafts, device=device)  # of a sequence's decode rows
        self._forward_rows = LastResult(_forward_rows)
        self._sampled_rows = LastResult(_sampled_rows)

    def inputs(self, plan: StepPlan) -> tuple[Tensor, Batch]:
        if plan.joins:
            self._join(plan.joins)
        slots, row_starts, max_rows = self._forward_rows(plan.chunks, self._device)
        tokens, positions = self._kernels.next_rows(self._table, slots, row_starts)
        return tokens, Batch(slots, positions, row_starts, max_rows, plan.max_length)

    def history(self, slots: Tensor, positions: Tensor) -> History:
        prompt_lengths = self._prompt_lengths.index_select(0, slots)
        return History(self._tokens, slots, positions + 1, prompt_lengths)

    def commit(
        self, plan: StepPlan, batch: Batch, hidden: Tensor, records: Tensor, words: Sequence[int]
    ) -> Committed | None:
        rows, row_count = self._sampled_rows(plan.readouts, words, self._device)
        # A sequence whose first row failed fails again in the step that is already planned.
        cursors, last_rows = self._kernels.commit_tokens(
            self._table, batch.positions, records, rows
        )
        if self._drafter is None:
            return None
        step = Committed(
            batch, self.history(rows.slots, cursors), last_rows, row_count == len(hidden)
        )
        self._drafter.observe(step, hidden)
        return step if row_count else None

    def propose(self, step: Committed) -> None:
        assert self._drafter is not None
        drafts, counts = self._drafter.propose(step)
        slots, lengths = step.history.slots, step.history.lengths
        self._tokens[slots[:, None], lengths[:, None] + self._places[:-1]] = drafts
        self._draft_counts[slots] = counts

    def _join(self, joins: Sequence[Join]) -> None:
        for join in joins:
            self._tokens[join.slot, : len(join.tokens)] = upload(
                join.tokens, np.int32, self._device
            )
        joined = [(join.slot, join.cached, join.prompt_length) for join in joins]
        slots, cached, prompt_lengths = upload(np.transpose(joined), np.int64, self._device)
        self._cursors[slots], self._prompt_lengths[slots] = cached, prompt_lengths
        self._draft_counts.index_fill_(0, slots, 0)


def _forward_rows(chunks: list[Chunk], device: torch.device) -> tuple[Tensor, Tensor, int]:
    """The `slots`, `row_starts` and `max_rows` of a `Batch`."""
    counts = np.array([chunk.rows for chunk in chunks])
    starts = np.concatenate([[0], counts.cumsum()])
    row_slots = np.repeat([chunk.slot for chunk in chunks], counts)
    uploaded = upload(np.concatenate([row_slots, starts]), np.int64, device)
    slots, row_starts = uploaded.split([len(row_slots), len(starts)])
    return slots, row_starts, int(counts.max())


def _sampled_rows(
    readouts: list[Readout], words: Sequence[int], device: torch.device
) -> tuple[SampledRows, int]:
    """The sequences that draw tokens, and how many rows of the forward pass they draw from."""
    starts = itertools.accumulate(words, initial=0)
    sampled = [
        (readout.slot, readout.first_row, readout.rows, start, size // readout.rows)
        for readout, start, size in zip(readouts, starts, words, strict=False)
        if readout.kind is RowKind.SAMPLE
    ]
    table = np.array(sampled, np.int64).reshape(-1, 5).T
    # Forked sequences sample from their parent's last row, which is counted once.
    row_count = sum({first_row: rows for _, first_row, rows, *_ in sampled}.values())
    return SampledRows(*upload(table, np.int64, device).unbind()), row_count
