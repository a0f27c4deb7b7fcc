"""One step on the scheduler's side: the plan that it sends, and whom each part of it is for."""

import functools
import itertools
from collections.abc import Hashable

from tokenshard.protocol.plan import Chunk, Readout, RowKind, StepPlan
from tokenshard.scheduler.sequence import RunningSequence
from tokenshard.utils import cdiv


class Step:
    def __init__(self, samplers: int, kind: RowKind) -> None:
        """`kind` is that of the readouts which give tokens."""
        self.plan = StepPlan(
            left=[],
            joins=[],
            grants=[],
            restores=[],
            chunks=[],
            copies=[],
            readouts=[],
            max_length=0,
        )
        self.rows = self.sequences = 0
        self.dense_rows = 0  # the rows that return their logits
        # Each of the step's sequences, and the most tokens that it has computed afterwards.
        self.scheduled: dict[RunningSequence, int] = {}
        self.readers: list[RunningSequence] = []  # one for each of the plan's readouts
        self.prefilled: set[Hashable] = set()  # fork keys of the prompts that the step completes
        self._loads, self._kind = [0] * samplers, kind

    def add(self, running: RunningSequence, rows: int) -> None:
        """Put a sequence's next rows into the forward pass. A forked one has none of its own."""
        if rows:
            self.plan.chunks.append(Chunk(running.slot, rows))
            self.rows += rows
        self.sequences += 1
        self.scheduled[running] = running.planned = running.planned + rows
        if running.planned >= self.plan.max_length:
            self.plan.max_length = running.planned + 1

    def decode(self, sequences: list[RunningSequence], rows: int) -> None:
        """`add` and `sample` for many sequences at once, whose rows return no dense logits."""
        if not sequences:
            return
        plan, loads, first_row = self.plan, self._loads, self.rows
        for running in sequences:
            running.planned += rows
        ends = [running.planned for running in sequences]
        self.scheduled.update(zip(sequences, ends, strict=True))
        plan.max_length = max(plan.max_length, max(ends) + 1)
        self.rows += rows * len(sequences)
        self.sequences += len(sequences)

        # The ranks take turns, beginning with the one that has the fewest rows.
        owners = tuple(sorted(range(len(loads)), key=loads.__getitem__))
        for turn, owner in enumerate(owners):
            loads[owner] += rows * len(range(turn, len(sequences), len(owners)))
        slots = tuple([running.slot for running in sequences])
        chunks, readouts = _decode_rows(self._kind, slots, rows, first_row, owners)
        plan.chunks += chunks
        plan.readouts += readouts
        self.readers += sequences

    def sample(self, running: RunningSequence, first: int, rows: int) -> None:
        """Take tokens from these rows of the forward pass, if there are any."""
        if rows:
            self._read_out(running, self._kind, first, rows, 0)

    def score(self, running: RunningSequence, kind: RowKind, rows: range, index: int) -> None:
        """Spread prompt or trace rows over the ranks."""
        share = cdiv(len(rows), len(self._loads))
        for start in range(0, len(rows), share or 1):
            self._read_out(running, kind, rows[start], min(share, len(rows) - start), index + start)

    def _read_out(
        self, running: RunningSequence, kind: RowKind, first: int, rows: int, index: int
    ) -> None:
        owner = self._loads.index(min(self._loads))
        self._loads[owner] += rows
        params = running.sequence.group.params
        if params.return_prompt_logits if kind is RowKind.PROMPT else params.return_sample_logits:
            self.dense_rows += rows
        self.plan.readouts.append(Readout(running.slot, kind, first, rows, owner, index))
        self.readers.append(running)


@functools.lru_cache(maxsize=8)
def _decode_rows(
    kind: RowKind, slots: tuple[int, ...], rows: int, first_row: int, owners: tuple[int, ...]
) -> tuple[list[Chunk], list[Readout]]:
    """The chunks and readouts stay the same from step to step, until a sequence joins or leaves."""
    places = zip(slots, itertools.count(first_row, rows), itertools.cycle(owners))
    readouts = [Readout(slot, kind, first, rows, owner, 0) for slot, first, owner in places]
    return [Chunk(slot, rows) for slot in slots], readouts
