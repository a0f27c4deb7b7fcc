"""Tells a request that brings the workers down from those that only ran beside it."""

from collections.abc import Collection
from dataclasses import dataclass

from tokenshard.driver.requests.request import Request

# After this many crashes a request runs alone, in case it is their cause. A lost core says less:
# its node may have been taken away, and nobody knows which of its requests were in a step.
_ISOLATE_AFTER, _ISOLATE_AFTER_LOST_CORE = 2, 3
_LONGEST_PROBATION = 256  # tokens


@dataclass
class _Record:
    crashes: int = 0  # since the request was last cleared
    # The new tokens that clear the request. This doubles with each crash, so that a request which
    # crashes the workers every few tokens is caught too.
    probation: int = 1
    cleared_at: int = 0  # The request is cleared once its choices have this many tokens in all.


class Suspects:
    """The requests that were in a step when a replica failed, until they have made progress.

    An isolated request stays with the replica of its last crash, which runs it alone. So however
    many replicas there are, a request that crashes the workers each time brings down two at most.
    """

    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}
        self.isolated: dict[Request, int] = {}  # with their replicas, in the order of their turns

    def next_on(self, replica: int) -> Request | None:
        """The request that this replica must run alone now, if there is one."""
        return next((request for request, own in self.isolated.items() if own == replica), None)

    def note_crash(
        self, replica: int, requests: Collection[Request], lost_core: bool
    ) -> Request | None:
        """Returns the culprit, if the replica failed under a request that was running alone."""
        if len(requests) == 1 and (alone := self.next_on(replica)) in requests:
            return alone
        for request in requests:
            record, tokens = self._records.setdefault(request, _Record()), request.progress.tokens
            record.crashes = record.crashes + 1 if tokens < record.cleared_at else 1
            record.probation = min(2 * record.probation, _LONGEST_PROBATION)
            # A core that was lost may have been ahead of its last report.
            unreported = request.report_every * request.progress.unfinished if lost_core else 0
            record.cleared_at = tokens + unreported + record.probation
            if record.crashes >= (_ISOLATE_AFTER_LOST_CORE if lost_core else _ISOLATE_AFTER):
                self.isolated[request] = replica
        return None

    def is_cleared(self, request: Request) -> bool:
        return request.progress.tokens >= self._records[request].cleared_at

    def forget(self, request: Request) -> None:
        self._records.pop(request, None)
        self.isolated.pop(request, None)
