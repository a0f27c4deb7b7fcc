"""Tells a request that brings the workers down from those that only ran beside it."""

from collections.abc import Collection
from dataclasses import dataclass

from tokenshard.driver.requests.request import Request

_ISOLATE_AFTER = 2  # crashes, after which a request runs alone in case it is their cause
_LONGEST_PROBATION = 256  # tokens


@dataclass
class _Record:
    crashes: int = 0  # since the request was last cleared
    # The new tokens that clear it. This doubles with each crash, so that a request which crashes
    # the workers every few tokens is caught too.
    probation: int = 1
    cleared_at: int = 0  # tokens in all


class Suspects:
    """The requests that were in a step when the workers failed, until they have made progress."""

    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}
        self._isolated: dict[Request, None] = {}  # in the order that they take their turns

    @property
    def runs_alone(self) -> Request | None:
        """While there is such a request, no other may run."""
        return next(iter(self._isolated), None)

    def note_crash(self, requests: Collection[Request]) -> Request | None:
        """Returns the culprit, if the workers failed under a request that was running alone."""
        if len(requests) == 1 and self.runs_alone in requests:
            return self.runs_alone
        for request in requests:
            record = self._records.setdefault(request, _Record())
            record.crashes = record.crashes + 1 if _tokens(request) < record.cleared_at else 1
            record.probation = min(2 * record.probation, _LONGEST_PROBATION)
            record.cleared_at = _tokens(request) + record.probation
            if record.crashes >= _ISOLATE_AFTER:
                self._isolated[request] = None
        return None

    def clear_one(self) -> bool:
        """End the turn of the request that runs alone, if it has run long enough without harm."""
        request = self.runs_alone
        if request is None or _tokens(request) < self._records[request].cleared_at:
            return False
        del self._isolated[request]
        return True

    def discard(self, request: Request) -> None:
        self._records.pop(request, None)
        self._isolated.pop(request, None)


def _tokens(request: Request) -> int:
    return sum(len(choice.tokens) for choice in request.choices)
