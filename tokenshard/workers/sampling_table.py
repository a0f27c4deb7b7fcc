"""The rest of a decode step as a second recording, for a lone rank with a fused sampler.

Once a step has streamed the weights through the caches, Python runs several times slower than
usual. So while steps draw from the same rows, the head and the sampler are replayed as one table,
which reads the forward pass's own output. A table takes no longer to record than to launch, so only
the latest is kept.
"""

import itertools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenshard.decoding.interface import Decoder
from tokenshard.kernels.interface import Batch, Replay
from tokenshard.kernels.sampling import FusedSampler
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import LMHead
from tokenshard.protocol.plan import RowKind, StepPlan
from tokenshard.protocol.records import RowFormat
from tokenshard.sampling.settings import SlotSettings
from tokenshard.workers.readouts import TILE_ROWS, Readouts


class _Table(NamedTuple):
    replay: Replay
    lengths: np.ndarray  # int64 [rows]: the lengths of the rows' histories, which the replay reads


class SamplingTable:
    """A worker has this in the place of `SamplingGraphs`."""

    def __init__(
        self,
        context: Context,
        head: LMHead,
        decoder: Decoder,
        settings: SlotSettings,
        sampler: FusedSampler,
    ) -> None:
        self._context, self._head, self._decoder = context, head, decoder
        self._settings, self._sampler = settings, sampler
        self._step: object = None  # what the last step drew from, and where that lay
        self._format: RowFormat | None = None  # of that step's records, if a table can make them
        self._table: _Table | None = None

    def __call__(
        self, plan: StepPlan, readouts: Readouts, hidden: Tensor, batch: Batch
    ) -> Tensor | None:
        """The step's records, or None unless it draws from the same rows as the step before."""
        if (step := (readouts, hidden.data_ptr(), hidden.shape)) != self._step:
            self._step, self._table = step, None
            self._format = self._only_format(plan, len(hidden))
            return None
        if self._format is None:
            return None
        table = self._table = self._table or self._record(hidden, batch, self._format)
        np.add(batch.positions.numpy(), 1, out=table.lengths)
        # The next step may overwrite the records before they are collected.
        return table.replay(len(table.lengths)).clone().view(-1)

    def record(self) -> None:
        """A table is recorded when a step needs it."""

    def drop_recordings(self) -> None:
        self._step = self._format = self._table = None

    def _only_format(self, plan: StepPlan, rows: int) -> RowFormat | None:
        """The format of all the records, if the fused sampler draws from each row in turn."""
        starts = itertools.accumulate((readout.rows for readout in plan.readouts), initial=0)
        has_every_row = list(starts) == [*(readout.first_row for readout in plan.readouts), rows]
        only_samples = all(readout.kind is RowKind.SAMPLE for readout in plan.readouts)
        if not (has_every_row and only_samples and rows <= TILE_ROWS):
            return None
        requests = {self._settings.requests[readout.slot] for readout in plan.readouts}
        row_format, *others = {request.format(RowKind.SAMPLE) for request in requests}
        is_constrained = any(request.constrained for request in requests)
        is_fused = self._sampler.serves(row_format) and not is_constrained
        return row_format if is_fused and not others else None

    def _record(self, hidden: Tensor, batch: Batch, row_format: RowFormat) -> _Table:
        history = self._decoder.history(batch.slots, batch.positions)

        def sample() -> Tensor:
            records = self._sampler(self._head(hidden, None), history, row_format)
            return records.view(len(hidden), -1)

        [replay] = self._context.kernels.record([sample], self._context.device)
        return _Table(replay, history.lengths.numpy())
