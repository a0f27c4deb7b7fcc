"""One token a step, or several where drafts turn out to equal the tokens that are drawn."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard.decoding.interface import Committed, Drafter
from tokenshard.decoding.tokens import SlotTokens
from tokenshard.kernels.interface import Batch, Kernels
from tokenshard.kernels.sampling import History
from tokenshard.kernels.tokens import SampledRows
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import Readout, RowKind, StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import LastResult


class AutoregressiveDecoder:
    feedback_words = 0

    def __init__(
        self, setup: WorkerSetup, kernels: Kernels, device: torch.device, drafter: Drafter | None
    ) -> None:
        self._kernels, self._device, self._drafter = kernels, device, drafter
        self._tokens = SlotTokens(setup, kernels, device)
        self._table = self._tokens.table
        self._draft_places = torch.arange(self._table.max_drafts, device=device)
        self._sampled_rows = LastResult(_sampled_rows)

    def inputs(self, plan: StepPlan) -> tuple[Tensor, Batch]:
        if plan.joins:
            self._tokens.join(plan.joins)
        return self._tokens.next_batch(plan)

    def history(self, slots: Tensor, positions: Tensor) -> History:
        return self._tokens.history(slots, positions + 1)

    def commit(
        self,
        plan: StepPlan,
        batch: Batch,
        hidden: Tensor,
        records: Tensor,
        words: Sequence[int],
        feedback: Tensor | None,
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
        self._table.tokens[slots[:, None], lengths[:, None] + self._draft_places] = drafts
        self._table.draft_counts[slots] = counts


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
