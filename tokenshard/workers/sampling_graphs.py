"""The rest of a step as a second graph: the head, the exchange, the sampler and the gather.

It serves a step whose readouts all draw tokens. After a replayed decode step it reads the forward
pass's own buffers, padding included, and finds each row's settings by its slot, so the host has
nothing to give it. After any other step, the rows that draw are first copied into buffers of its
own.

Which outputs requests will ask for is not known at start-up, so a graph is captured when a step
first needs it. If they ask for different ones, the graph works out all of them for every row, and
each row's own record is picked out afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.collectives.columns import span
from tokenshard.collectives.group import SoloGroup
from tokenshard.collectives.owners import OwnerPlan
from tokenshard.decoding.interface import Decoder
from tokenshard.kernels.interface import Batch, Capture, Replay
from tokenshard.kernels.transfer import upload_into
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import LMHead
from tokenshard.protocol.plan import Readout, RowKind, StepPlan
from tokenshard.protocol.records import RowFormat
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.sampling.settings import RequestSampling, SlotSettings
from tokenshard.utils import cdiv
from tokenshard.workers.decoders import RowSampler
from tokenshard.workers.forward import Forward, PaddedRows
from tokenshard.workers.graph_outputs import GraphOutputs
from tokenshard.workers.readouts import Readouts
from tokenshard.workers.warmup import widest_recorded_settings

MAX_GRAPHS = 256  # Further kinds of step run eagerly.
# A step with more formats runs eagerly too, since each may cost a ranking of every row.
MAX_FORMATS = 3


class _Kind(NamedTuple):
    """All that decides what the sampler launches for rows without constraints."""

    bucket: int
    is_picked: bool  # Its rows were copied out of a larger batch.
    is_adapted: bool  # Its rows lie in the output of the recording with adapters.
    formats: tuple[RowFormat, ...]
    penalised: bool


class SamplingGraphs:
    """Every choice here follows from the plans, so all ranks capture and replay together."""

    def __init__(
        self,
        setup: WorkerSetup,
        context: Context,
        forward: Forward,
        head: LMHead,
        decoder: Decoder,
        settings: SlotSettings,
        sampler: RowSampler,
    ) -> None:
        self._setup, self._context, self._forward, self._head = setup, context, forward, head
        self._decoder, self._settings, self._sampler = decoder, settings, sampler
        self._sharded = setup.config.enable_batch_sharded_sampling
        self._samplers = context.group if self._sharded else SoloGroup()
        self._widest = GraphOutputs(
            [RequestSampling(widest_recorded_settings(), setup, context.device)]
        )
        self._capture: Capture | None = None
        self._largest: Replay | None = None
        self._replays: dict[_Kind, Replay] = {}
        self._records = torch.empty(0)  # Every graph writes here, and so holds no memory itself.
        self._picked: tuple[Tensor, Tensor] | None = None  # for `_pick`
        # Most decode steps have the last step's readouts, and so its outputs.
        self._readouts: Readouts | None = None
        self._outputs: GraphOutputs | None = None

    def __call__(
        self, plan: StepPlan, readouts: Readouts, hidden: Tensor, batch: Batch
    ) -> Tensor | None:
        """The step's gathered records, or None if it is not one that a graph serves."""
        if not self._capture:
            return None
        if readouts is not self._readouts:
            self._readouts, self._outputs = readouts, self._outputs_of(plan)
        if not (outputs := self._outputs):
            return None
        rows = [readout.rows for readout in plan.readouts]
        sampled = [(readout.slot, readout.rows) for readout in plan.readouts]
        padded = self._forward.padded
        if padded is None or sampled != [(chunk.slot, chunk.rows) for chunk in plan.chunks]:
            padded = self._pick(plan.readouts, hidden, batch)
        is_picked = padded is not self._forward.padded
        kind = _Kind(
            len(padded.slots), is_picked, padded.is_adapted, outputs.formats, outputs.penalised
        )
        if replay := self._replays.get(kind):
            return outputs.pick(replay(sum(rows) * outputs.words), rows)
        if len(self._replays) == MAX_GRAPHS:
            return None
        records = outputs.pick(self._sample(padded, outputs), rows)
        self._replays[kind] = self._capture(lambda: self._sample(padded, outputs))
        return records

    @torch.inference_mode()
    def record(self) -> None:
        """Capture the largest graph, only so that its memory is measured and all others fit it."""
        context, rows = self._context, self._forward.max_decode_rows
        # A canvas has so many rows that launching its sampler from Python costs little.
        if self._capture or self._setup.config.enforce_eager or self._setup.diffusion:
            return
        if self._setup.spec.score_head:  # Such a model never decodes.
            return
        if capture := context.kernels.capturer(context.device):
            zeros = torch.zeros(rows, dtype=torch.int64, device=context.device)
            hidden = zeros.new_zeros(rows, self._setup.spec.hidden_size, dtype=context.dtype)
            padded = PaddedRows(hidden, zeros + self._setup.config.max_num_seqs, zeros)
            self._picked = hidden, zeros.new_zeros(3 * rows)
            self._records = zeros.new_empty(rows * self._widest.words, dtype=torch.int32)
            self._sample(padded, self._widest)
            self._largest = capture(lambda: self._sample(padded, self._widest))
            self._capture = capture

    def drop_recordings(self) -> None:
        self._capture, self._largest, self._replays, self._records = None, None, {}, torch.empty(0)
        self._picked = None

    def _outputs_of(self, plan: StepPlan) -> GraphOutputs | None:
        """What the step's graph must work out, if a graph can."""
        only_samples = all(readout.kind is RowKind.SAMPLE for readout in plan.readouts)
        rows = sum(readout.rows for readout in plan.readouts)
        if not (only_samples and 0 < rows <= self._forward.max_decode_rows):
            return None
        each = [self._settings.requests[readout.slot] for readout in plan.readouts]
        if any(request.constrained for request in each):
            return None
        outputs = GraphOutputs(each)
        fits = len(outputs.formats) <= MAX_FORMATS and outputs.words <= self._widest.words
        needs_eager = any(row.direct.itemsize or row.listed_by_id for row in outputs.formats)
        return outputs if fits and not needs_eager else None

    def _pick(self, readouts: Sequence[Readout], hidden: Tensor, batch: Batch) -> PaddedRows:
        """Copy the rows that draw into fixed buffers, padded as a decode step of them would be."""
        assert self._picked is not None
        picks = [(r.first_row + row, r.slot) for r in readouts for row in range(r.rows)]
        size = self._forward.decode_bucket(len(picks))
        picks += [(picks[0][0], self._setup.config.max_num_seqs)] * (size - len(picks))
        states, integers = self._picked[0][:size], self._picked[1][: 3 * size].view(3, size)
        upload_into(integers[:2], np.transpose(picks))
        rows, slots, positions = integers
        torch.index_select(hidden, 0, rows, out=states)
        torch.index_select(batch.positions, 0, rows, out=positions)
        return PaddedRows(states, slots, positions)

    def _sample(self, padded: PaddedRows, outputs: GraphOutputs) -> Tensor:
        """Each rank takes a run of adjacent rows, so the gather leaves them in batch order."""
        group, rows = self._samplers, len(padded.slots)
        share = cdiv(rows, group.size)
        counts = [len(range(rows)[rank * share :][:share]) for rank in range(group.size)]
        logits = self._head(padded.hidden, counts if self._sharded else None)
        mine = self._records[:0]
        if counts[group.rank]:
            own = span(counts, group.rank)
            history = self._decoder.history(padded.slots[own], padded.positions[own])
            sampled = self._sampler(logits, outputs.rows(history, self._setup.max_model_len))
            mine = outputs.side_by_side(sampled)
        owners = OwnerPlan(group, range(group.size), [None] * group.size)
        gathered = owners.gather(mine, [count * outputs.words for count in counts])
        return self._records[: len(gathered)].copy_(gathered)
