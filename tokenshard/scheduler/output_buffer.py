"""Takes each step's records, and holds them until they are due for the driver.

Handing a token to its request and waking the reader takes several microseconds of Python, which at
hundreds of sequences is longer than a GPU's step. But most outputs are not read before they end.
So a sequence is reported at its first token, after every `report_every` tokens, when it ends or
loses its slot, and when the core is drained.
"""

import itertools
from typing import NamedTuple

from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.protocol.core import ChoiceOutput, PackedRecords, PromptOutput
from tokenshard.protocol.plan import Readout, RowKind, StepResult
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD, Status
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.sequence import RunningSequence, Sequence
from tokenshard.scheduler.slot_records import SlotRecords
from tokenshard.scheduler.step import Step
from tokenshard.utils import LastResult

_FAILURES: dict[int, str] = {
    Status.NOT_FINITE: "the scores hold NaN or infinity",
    Status.EMPTY: "the constraints leave no token to draw",
    Status.OUTSIDE_MASK: "the traced token is outside the sampling mask",
}
_NO_TOKEN = Status.REJECTED, Status.UNUSED, Status.UNSETTLED  # These are no failure.


class Outcome(NamedTuple):
    """What the scheduler must act on after a step."""

    # The part of `Step.scheduled` whose tokens are up to date. Other records are kept by slot.
    advanced: dict[RunningSequence, int]
    finished: list[Sequence]
    unkept_rows: list[tuple[RunningSequence, int]]  # Rows were planned to give tokens, and did not.
    not_finite: set[RunningSequence]


class OutputBuffer:
    def __init__(self, setup: WorkerSetup, stats: EngineStats) -> None:
        self._stats, self._by_slot = stats, SlotRecords(setup)
        self._starts = LastResult(_record_starts)
        # A sequence that is due goes on gathering records until they are taken. So a driver that
        # falls behind gets larger outputs, and not more of them.
        self._due: dict[Sequence, None] = {}
        self._prompts: list[PromptOutput] = []
        self._choices: list[ChoiceOutput] = []

    @property
    def has_due(self) -> bool:
        return bool(self._due or self._choices)

    def take(self) -> tuple[list[PromptOutput], list[ChoiceOutput]]:
        """Give up everything that is due."""
        due, self._due = self._due, {}
        for sequence in due:
            self.report(sequence)
            if sequence.running and sequence.due_at > sequence.reported + 1:
                self._by_slot.open(sequence.running)
        taken = self._prompts, self._choices
        self._prompts, self._choices = [], []
        return taken

    def add(self, step: Step, results: list[StepResult]) -> Outcome:
        """Give each of the step's records to its sequence, up to one that ends the sequence."""
        outcome = Outcome(dict(step.scheduled), [], [], set())
        if results[0].routes is not None:
            _keep_routes(step, results[0].routes)
        readouts, words = step.plan.readouts, results[0].gathered.cast("i")
        starts, direct_ends = self._starts(readouts, step.readers), [0] * len(results)
        kept = self._by_slot.keep(readouts, starts, words)
        for running in itertools.compress(step.readers, kept):
            del outcome.advanced[running]
        generated = len(step.scheduled) - len(outcome.advanced)

        # This loop runs for every token that is streamed, so it calls as little as it can.
        for number in itertools.filterfalse(kept.__getitem__, range(len(kept))):
            readout, running = readouts[number], step.readers[number]
            sequence, is_prompt = running.sequence, readout.kind is RowKind.PROMPT
            row_format = sequence.group.prompt_format if is_prompt else sequence.group.output_format
            assert row_format is not None
            stride, mask_start, mask_size_at, direct_bytes = row_format.layout
            start, end = starts[number], starts[number + 1]
            if direct_bytes:
                direct = results[readout.owner].direct[direct_ends[readout.owner] :]
                direct_ends[readout.owner] += readout.rows * direct_bytes
            if sequence.running is not running or sequence.finish_reason:
                continue

            self._by_slot.close(running)
            at, tokens = start, sequence.tokens
            rows = sequence.group.prompt_rows if is_prompt else sequence.rows
            assert rows is not None
            while at < end and not words[at + STATUS_WORD]:
                mask = at + mask_start
                rows.gathered += words[at:mask]
                if mask_start < stride:
                    mask_end = mask + words[at + mask_size_at]
                    rows.masks += words[mask : mask_end if mask_end < at + stride else at + stride]
                token, at = words[at + TOKEN_WORD], at + stride
                if is_prompt:
                    sequence.group.scored_rows += 1
                    continue
                tokens.append(token)
                generated += 1
                if token in sequence.stop_ids or len(tokens) == sequence.max_tokens:
                    is_stop = token in sequence.stop_ids
                    sequence.finish_reason = FinishReason.STOP if is_stop else FinishReason.LENGTH
                    outcome.finished.append(sequence)
                    break
            if direct_bytes:
                rows.direct += direct[: (at - start) // stride * direct_bytes]
            if len(tokens) >= sequence.due_at:
                self._due[sequence] = None
            elif readout.kind is RowKind.SAMPLE:
                self._by_slot.open(running)

            if at < end or readout.rows > 1:
                statuses = words[start + STATUS_WORD : end : stride].tolist()
                self._note_statuses(step, number, statuses, results, outcome)
            if is_prompt and not sequence.max_tokens and sequence.next_prompt_row is None:
                _finish_all(sequence, FinishReason.LENGTH, None, outcome)
        self._stats.generated_tokens += generated
        return outcome

    def catch_up(self, running: RunningSequence) -> bool:
        """Bring a sequence's tokens up to date. Returns False if they were."""
        return self._by_slot.close(running)

    def report(self, sequence: Sequence) -> None:
        """Make all that a sequence has gained due. This must precede the loss of its slot."""
        if running := sequence.running:
            self._by_slot.close(running)
        group, tokens, start = sequence.group, sequence.tokens, sequence.reported
        self._due.pop(sequence, None)
        if len(tokens) == start and not sequence.finish_reason:
            return
        request = group.request
        if group.prompt_rows is not None:
            cached = group.num_cached_tokens or 0
            self._prompts.append(PromptOutput(request.id, cached, group.prompt_rows))
            group.prompt_rows = None
        ending = sequence.finish_reason, sequence.error
        output = ChoiceOutput(request.id, sequence.index, tokens[start:], sequence.rows, *ending)
        output.is_stale = running is not None and running.is_stale
        if group.params.return_routed_experts:
            _attach_routes(sequence, output)
        self._choices.append(output)
        sequence.rows, sequence.reported = PackedRecords(), len(tokens)
        sequence.due_at = len(tokens) + request.report_every
        if running and sequence.due_at < sequence.max_tokens:
            # The slot staggers the reports, or sequences that began together would be due together.
            sequence.due_at -= (len(tokens) + running.slot) % request.report_every

    def _note_statuses(
        self,
        step: Step,
        number: int,
        statuses: list[int],
        results: list[StepResult],
        outcome: Outcome,
    ) -> None:
        """Count the drafts of readout `number`, and act on its first row that is not OK."""
        readout, running = step.plan.readouts[number], step.readers[number]
        sequence = running.sequence
        good = next((row for row, status in enumerate(statuses) if status), readout.rows)
        if readout.kind is RowKind.SAMPLE and readout.rows > 1:
            self._stats.draft_tokens += readout.rows - 1 - statuses.count(Status.UNUSED)
            self._stats.accepted_draft_tokens += max(0, good - 1)
        if good == readout.rows:
            return
        outcome.unkept_rows.append((running, readout.rows - good))
        if statuses[good] == Status.NOT_FINITE:
            outcome.not_finite.add(running)
        if statuses[good] in _NO_TOKEN or sequence.finish_reason:
            return
        faults = {(i, row): message for result in results for i, row, message in result.faults}
        cause = _FAILURES.get(statuses[good]) or faults[number, good]
        if readout.kind is RowKind.PROMPT:
            error = f"{cause} (at prompt token {(sequence.next_prompt_row or 0) + 1})"
            _finish_all(sequence, FinishReason.ERROR, error, outcome)
        else:
            sequence.finish_reason = FinishReason.ERROR
            sequence.error = f"{cause} (at output token {len(sequence.tokens)})"
            outcome.finished.append(sequence)


def _record_starts(readouts: list[Readout], readers: list[RunningSequence]) -> list[int]:
    """The word of a step's gathered records at which each readout begins, and then their end."""
    starts = [0]
    for readout, running in zip(readouts, readers, strict=True):
        group = running.sequence.group
        row_format = group.prompt_format if readout.kind is RowKind.PROMPT else group.output_format
        assert row_format is not None
        starts.append(starts[-1] + readout.rows * row_format.words)
    return starts


def _finish_all(
    scorer: Sequence, reason: FinishReason, error: str | None, outcome: Outcome
) -> None:
    """End every choice of a request, because of what became of the prompt that `scorer` ran."""
    for sequence in reversed(scorer.group.sequences.values()):  # The scorer must leave last.
        if not sequence.finish_reason:
            sequence.finish_reason, sequence.error = reason, error
            outcome.finished.append(sequence)


def _keep_routes(step: Step, routes: memoryview) -> None:
    """Hand each sequence its rows of the forward pass. Call this before its tokens are taken.

    A sequence that has left gets its rows too, since its forks may still be running.
    """
    by_slot = {running.slot: running for running in step.scheduled}
    row_bytes, end = len(routes) // step.rows, 0
    for chunk in step.plan.chunks:
        running, start, end = by_slot[chunk.slot], end, end + chunk.rows * row_bytes
        assert running.routes is not None
        # Rows for tokens that the workers were given are never in doubt.
        confirmed = max(running.known, running.sequence.length - 1)
        running.routes.append(routes[start:end], confirmed)


def _attach_routes(sequence: Sequence, output: ChoiceOutput) -> None:
    """Routes come with tokens, or with the prompt's last score if there is no room for a token."""
    is_scored = not sequence.max_tokens and sequence.finish_reason is FinishReason.LENGTH
    if not (output.tokens or is_scored):
        return
    running = (sequence.group.sequences[0] if is_scored else sequence).running
    assert running is not None and running.routes is not None
    prompt, end = len(sequence.prompt), sequence.length - 1  # The last token has not run.
    if not sequence.reported:
        start = sequence.group.params.routed_experts_prompt_start or 0
        output.prompt_routes = running.routes.read_prompt(start, min(prompt, end))
    output.routes = running.routes.read(prompt + max(0, sequence.reported - 1), end)
