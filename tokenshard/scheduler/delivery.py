"""Hands the records of a step to the requests that they are for."""

from typing import NamedTuple

from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.protocol.plan import Readout, RowKind, StepResult
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD, Status
from tokenshard.scheduler.backlog import Backlog
from tokenshard.scheduler.cache.routed_experts import deliver_routes
from tokenshard.scheduler.sequence import RunningSequence, Sequence
from tokenshard.scheduler.step import Step

_FAILURES = {
    Status.NOT_FINITE: "the scores hold NaN or infinity",
    Status.EMPTY: "the constraints leave no token to draw",
    Status.OUTSIDE_MASK: "the traced token is outside the sampling mask",
}


class Outcome(NamedTuple):
    """Where a step went otherwise than planned."""

    unkept_rows: dict[RunningSequence, int]  # that were planned to give tokens, and gave none
    not_finite: set[RunningSequence]


def deliver(
    step: Step, results: list[StepResult], backlog: Backlog, version: str, stats: EngineStats
) -> Outcome:
    """Records that can wait go into the backlog all at once, and the rest one by one."""
    outcome = Outcome({}, set())
    if results[0].routes is not None:
        deliver_routes(step, results[0].routes)
    words = results[0].gathered.cast("i")
    due = backlog.hold(step, words)
    stats.generated_tokens += len(step.readers) - len(due)
    direct_ends, prompt_kind = [0] * len(results), RowKind.PROMPT
    faults = {(i, row): message for result in results for i, row, message in result.faults}
    for i, start in due:
        readout, running = step.plan.readouts[i], step.readers[i]
        sequence, rows = running.sequence, readout.rows
        request, choice = sequence.request, sequence.choice
        is_prompt = readout.kind is prompt_kind
        log = request.prompt_log if is_prompt else choice.log
        assert log is not None
        end, stride = start + rows * log.words, log.words
        direct = None
        if log.direct_bytes:
            direct = results[readout.owner].direct[direct_ends[readout.owner] :]
            direct_ends[readout.owner] += rows * log.direct_bytes
        if sequence.running is not running or choice.finish_reason:
            continue
        backlog.flush(running)
        if rows == 1 and not (is_prompt or words[start + STATUS_WORD] or choice.routes):
            with request.lock:  # This is the usual case, and a short form of all that follows.
                if choice.extend((words[start + TOKEN_WORD],), version):
                    stats.generated_tokens += 1
                    log.append(words[start:end], direct, 1)
            continue

        statuses, good, error = words[start + STATUS_WORD : end : stride].tolist(), rows, None
        if any(statuses):
            good = next(row for row, status in enumerate(statuses) if status)
            if statuses[good] not in (Status.REJECTED, Status.UNUSED, Status.UNSETTLED):
                cause = _FAILURES.get(Status(statuses[good])) or faults[i, good]
                error = f"{cause} (at {_place(sequence, readout, good)})"
            if statuses[good] == Status.NOT_FINITE:
                outcome.not_finite.add(running)

        with request.lock:
            taken = good
            if not is_prompt:
                tokens = words[start + TOKEN_WORD : start + good * stride : stride].tolist()
                taken = choice.extend(tokens, version)
                stats.generated_tokens += taken
            log.append(words[start : start + taken * stride], direct, taken)
            if choice.routes and taken:
                _report_routes(running, is_prompt)
            if error:
                for failed in request.choices if is_prompt else [choice]:
                    failed.finish(FinishReason.ERROR, error)

        if good < rows:
            outcome.unkept_rows[running] = rows - good
        if rows > 1 and readout.kind is RowKind.SAMPLE:
            stats.draft_tokens += rows - 1 - statuses.count(Status.UNUSED)
            stats.accepted_draft_tokens += max(0, good - 1)
    return outcome


def _report_routes(running: RunningSequence, is_prompt: bool) -> None:
    """Routes come with tokens, or with the prompt's last score if there is no room for a token."""
    request, choice = running.sequence.request, running.sequence.choice
    if is_prompt and not choice.finish_reason:
        return
    for each in request.choices if is_prompt else [choice]:
        assert each.routes is not None and running.routes is not None
        each.routes.extend(running.routes, len(each.tokens))


def _place(sequence: Sequence, readout: Readout, row: int) -> str:
    if readout.kind is RowKind.PROMPT:
        return f"prompt token {(sequence.request.next_prompt_row or 0) + row + 1}"
    return f"output token {len(sequence.choice.tokens) + row}"
