"""One step on the driver's side: the plan that it sends, and the results that it gets back."""

from collections.abc import Hashable
from typing import NamedTuple

from tokenshard.driver.sequences import Seat, Sequence
from tokenshard.schema.outputs import FinishReason
from tokenshard.schema.records import STATUS_WORD, TOKEN_WORD, WORD_BYTES, Status
from tokenshard.schema.stats import EngineStats
from tokenshard.schema.steps import Readout, RowKind, StepPlan, StepResult

_FAILURES = {
    Status.NOT_FINITE: "the scores hold NaN or infinity",
    Status.EMPTY: "the constraints leave no token to draw",
    Status.OUTSIDE_MASK: "the traced token is outside the sampling mask",
}


class Member(NamedTuple):
    sequence: Sequence
    seat: Seat
    end: int  # the most tokens that are computed after the step


class Step:
    def __init__(self, samplers: int) -> None:
        self.plan = StepPlan(
            left=[], joins=[], grants=[], chunks=[], copies=[], readouts=[], max_length=0
        )
        self.rows = 0
        self.members: list[Member] = []
        self.prompts: set[Hashable] = set()  # twin keys of the prompts that the step completes
        self._readers: list[tuple[Sequence, Seat]] = []  # one per readout
        self._loads = [0] * samplers

    def add_member(self, sequence: Sequence, seat: Seat) -> None:
        self.members.append(Member(sequence, seat, seat.planned))
        self.plan.max_length = max(self.plan.max_length, seat.planned + 1)

    def read_out(
        self, sequence: Sequence, seat: Seat, kind: RowKind, rows: range, index: int = 0
    ) -> None:
        """Give rows of the forward pass to the least loaded rank, or spread them if they can be."""
        share = len(rows) if kind is RowKind.SAMPLE else -(-len(rows) // len(self._loads))
        for start in range(0, len(rows), share or 1):
            count = min(share, len(rows) - start)
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += count
            readout = Readout(seat.slot, kind, rows[start], count, owner, index + start)
            self.plan.readouts.append(readout)
            self._readers.append((sequence, seat))

    def deliver(self, results: list[StepResult], version: str, stats: EngineStats) -> None:
        """Hand each readout's records to its sequence."""
        gathered, start = results[0].gathered, 0
        direct_starts = [0] * len(results)
        faults = {(i, row): message for result in results for i, row, message in result.faults}
        for i, (readout, (sequence, seat)) in enumerate(
            zip(self.plan.readouts, self._readers, strict=True)
        ):
            request, choice = sequence.request, sequence.choice
            log = request.prompt_log if readout.kind is RowKind.PROMPT else choice.log
            assert log is not None
            size = log.format.gathered.itemsize
            records = gathered[start : (start := start + readout.rows * size)]
            direct = results[readout.owner].direct[direct_starts[readout.owner] :]
            direct_starts[readout.owner] += readout.rows * log.format.direct.itemsize
            if sequence.seat is not seat or choice.finish_reason:
                continue

            words, stride = records.cast("i"), size // WORD_BYTES
            statuses = words[STATUS_WORD::stride].tolist()
            good = next((row for row, status in enumerate(statuses) if status), readout.rows)
            error = None
            if good < readout.rows and statuses[good] not in (Status.REJECTED, Status.UNUSED):
                cause = _FAILURES.get(Status(statuses[good])) or faults[i, good]
                error = f"{cause} (at {_place(sequence, readout, good)})"

            with request.lock:
                if readout.kind is RowKind.PROMPT:
                    log.append(records, direct, good)
                else:
                    taken = choice.extend(
                        words[TOKEN_WORD : good * stride : stride].tolist(), version
                    )
                    log.append(records, direct, taken)
                    stats.generated_tokens += taken
                if error:
                    for failed in request.choices if readout.kind is RowKind.PROMPT else [choice]:
                        failed.finish(FinishReason.ERROR, error)

            if readout.kind is RowKind.SAMPLE and readout.rows > 1:
                seat.planned -= readout.rows - good
                stats.draft_tokens += readout.rows - 1 - statuses.count(Status.UNUSED)
                stats.accepted_draft_tokens += max(0, good - 1)


def _place(sequence: Sequence, readout: Readout, row: int) -> str:
    if readout.kind is RowKind.PROMPT:
        return f"prompt token {(sequence.request.next_prompt_row or 0) + row + 1}"
    return f"output token {len(sequence.choice.tokens) + row}"
