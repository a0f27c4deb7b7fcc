"""Which rank is at fault.

When one fails the others fail or wait too, so the first to complain is often a victim.
"""

import dataclasses
import re
from collections.abc import Sequence

from tokenshard.api.errors import ConfigError, WorkerError
from tokenshard.executors.ray.messages import Fault, FaultKind, RankStatus


@dataclasses.dataclass(frozen=True)
class RankReport:
    """What the driver could learn of a rank. With neither status nor loss, it did not answer."""

    name: str
    status: RankStatus | None = None
    loss: str | None = None  # Ray's account of why it cannot be reached


def blame(reports: Sequence[RankReport], missed: str | None) -> WorkerError:
    """The error for a failed call. `missed` is the deadline that passed, if one did."""
    faults = _faults(reports)
    for report, fault in faults:
        if fault.kind is not FaultKind.COLLECTIVE:
            return _raised(report, fault)
    if lost := [f"{r.name} died: {cause_of_loss(r.loss)}" for r in reports if r.loss is not None]:
        return WorkerError("; ".join(lost))
    suffix = "" if missed is None else f", and missed {missed}"
    if silent := [report.name for report in reports if report.status is None]:
        return WorkerError(f"{', '.join(silent)} stopped answering{suffix}")
    if faults:
        return _raised(*faults[0])
    return _stuck(reports, suffix)


def config_error(reports: Sequence[RankReport]) -> ConfigError | None:
    """The user's mistake, if a rank found one."""
    mistakes = (fault for _, fault in _faults(reports) if fault.kind is FaultKind.CONFIG)
    return next((ConfigError(fault.message) for fault in mistakes), None)


def cause_of_loss(account: str) -> str:
    """The one line of Ray's account that says what happened."""
    if "connection error code" in account:
        return "its process crashed or was killed, perhaps for lack of memory"
    lines = [line for line in account.splitlines() if line.strip() and line[0] != "\t"] or [account]
    # A traceback ends with its cause. Anything else starts with it, after a stock sentence.
    if "Traceback" in account or "creation task" in account:
        return lines[-1].strip()
    line = lines[1] if len(lines) > 1 and lines[0].startswith("The actor died") else lines[0]
    line = re.sub(r"^(.*Worker exit detail: |The actor (died|is dead) because )", "", line)
    return re.sub(r"\. [\w ]+ [Ii]d: .*", "", line)  # Ray's ids mean nothing to the user


def _faults(reports: Sequence[RankReport]) -> list[tuple[RankReport, Fault]]:
    return [(r, r.status.fault) for r in reports if r.status and r.status.fault]


def _raised(report: RankReport, fault: Fault) -> WorkerError:
    error = WorkerError(f"{report.name} raised {fault.message}")
    error.add_note(fault.traceback.rstrip())
    return error


def _stuck(reports: Sequence[RankReport], suffix: str) -> WorkerError:
    """Of the ranks that are still at work, the others wait for the one that is furthest behind."""
    busy = [(r.name, r.status) for r in reports if r.status and r.status.stack]
    if not busy:
        return WorkerError(f"the ranks are idle, yet their replies did not arrive{suffix}")
    fewest = min(status.collectives for _, status in busy)
    behind = [(name, status) for name, status in busy if status.collectives == fewest]
    names, stack = ", ".join(name for name, _ in behind), behind[0][1].stack
    error = WorkerError(f"{names} got stuck in {stack[-1]}{suffix}")
    error.add_note("\n  ".join(["Its stack, innermost call last:", *stack]))
    return error
