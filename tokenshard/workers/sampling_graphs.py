"""The rest of a decode step as a second graph: the head, the exchange, the sampler and the gather.

It serves a step whose forward pass was replayed, and in which every row draws a token and reports
the same outputs. It reads the forward pass's own buffers, padding included, and finds each row's
settings by its slot, so the host has nothing to give it. Which outputs requests will ask for is not
known at start-up, so a graph is captured when a step first needs it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.collectives.columns import span
from tokenshard.collectives.group import SoloGroup
from tokenshard.collectives.owners import OwnerPlan
from tokenshard.decoding.interface import Decoder
from tokenshard.kernels.interface import Capture, Replay
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import LMHead
from tokenshard.sampling.rows import Rows, Segment
from tokenshard.sampling.sampler import BatchSampler, Sampled
from tokenshard.sampling.settings import Rules, SlotSettings
from tokenshard.schema.arithmetic import cdiv
from tokenshard.schema.plan import RowKind, StepPlan
from tokenshard.schema.records import WORD_BYTES, RowFormat
from tokenshard.schema.workers import WorkerSetup
from tokenshard.workers.forward import Forward, PaddedRows
from tokenshard.workers.readouts import record_words
from tokenshard.workers.warmup import widest_recorded_settings

MAX_GRAPHS = 256  # Further kinds of step run eagerly.


class _Kind(NamedTuple):
    """All that decides what the sampler launches for rows without constraints."""

    bucket: int
    format: RowFormat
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
        sampler: BatchSampler,
    ) -> None:
        self._setup, self._context, self._forward, self._head = setup, context, forward, head
        self._decoder, self._settings, self._sampler = decoder, settings, sampler
        self._sharded = setup.config.enable_batch_sharded_sampling
        self._samplers = context.group if self._sharded else SoloGroup()
        self._widest = Rules(widest_recorded_settings(), setup, context.device)
        self._capture: Capture | None = None
        self._largest: Replay | None = None
        self._replays: dict[_Kind, Replay] = {}
        self._records = torch.empty(0)  # Every graph writes here, and so holds no memory itself.

    def __call__(self, plan: StepPlan) -> Tensor | None:
        """The step's gathered records, or None if it is not one that a graph serves."""
        padded = self._forward.padded
        if not self._capture or padded is None or not (rules := self._common_rules(plan)):
            return None
        kind = _Kind(len(padded.slots), rules.format(RowKind.SAMPLE), rules.penalised)
        words = sum(chunk.rows for chunk in plan.chunks) * _words(rules)
        # The next step overwrites the records, perhaps before these have reached the host.
        if replay := self._replays.get(kind):
            return replay(words).clone()
        if len(self._replays) == MAX_GRAPHS:
            return None
        records = self._sample(padded, rules)[:words].clone()
        self._replays[kind] = self._capture(lambda: self._sample(padded, rules))
        return records

    @torch.inference_mode()
    def record(self) -> None:
        """Capture the largest graph, only so that its memory is measured and all others fit it."""
        context, rows = self._context, self._forward.max_rows
        if self._capture or self._setup.config.enforce_eager:
            return
        if capture := context.kernels.capturer(context.device):
            zeros = torch.zeros(rows, dtype=torch.int64, device=context.device)
            hidden = zeros.new_zeros(rows, self._setup.spec.hidden_size, dtype=context.dtype)
            padded = PaddedRows(hidden, zeros + self._setup.config.max_num_seqs, zeros)
            self._records = zeros.new_empty(rows * _words(self._widest), dtype=torch.int32)
            self._sample(padded, self._widest)
            self._largest = capture(lambda: self._sample(padded, self._widest))
            self._capture = capture

    def drop_recordings(self) -> None:
        self._capture, self._largest, self._replays, self._records = None, None, {}, torch.empty(0)

    def _common_rules(self, plan: StepPlan) -> Rules | None:
        """Rules that make the sampler launch what all of the step's rows need, if any do."""
        sampled = [(r.slot, r.rows) for r in plan.readouts if r.kind is RowKind.SAMPLE]
        if len(sampled) < len(plan.readouts) or sampled != [(c.slot, c.rows) for c in plan.chunks]:
            return None
        each = [self._settings.rules[slot] for slot, _ in sampled]
        row_format = each[0].format(RowKind.SAMPLE)
        if (
            row_format.direct.itemsize
            or row_format.listed_by_id
            or _words(each[0]) > _words(self._widest)
            or any(r.format(RowKind.SAMPLE) is not row_format or r.constrained for r in each)
        ):
            return None
        return max(each, key=lambda rules: rules.penalised)

    def _sample(self, padded: PaddedRows, rules: Rules) -> Tensor:
        """Each rank takes a run of adjacent rows, so the gather leaves them in batch order."""
        group, rows = self._samplers, len(padded.slots)
        share = cdiv(rows, group.size)
        counts = [len(range(rows)[rank * share :][:share]) for rank in range(group.size)]
        logits = self._head(padded.hidden, counts if self._sharded else None)
        mine = self._records[:0]
        if counts[group.rank]:
            own = span(counts, group.rank)
            history = self._decoder.history(padded.slots[own], padded.positions[own])
            segment = Segment(rules, RowKind.SAMPLE, 0, len(logits))
            [sampled] = self._sampler(logits, Rows([segment], history, self._setup.max_model_len))
            assert isinstance(sampled, Sampled), "a backend with graphs has no fused sampler"
            [mine] = record_words(sampled.columns, sampled.format.gathered)
        owners = OwnerPlan(group, range(group.size), [None] * group.size)
        gathered = owners.gather(mine, [count * _words(rules) for count in counts])
        return self._records[: len(gathered)].copy_(gathered)


def _words(rules: Rules) -> int:
    return rules.format(RowKind.SAMPLE).gathered.itemsize // WORD_BYTES
