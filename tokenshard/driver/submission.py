"""Runs any number of requests in order, with only a window of them in memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine
    from tokenshard.driver.requests.handle import RequestHandle
    from tokenshard.driver.requests.request import Request

T = TypeVar("T")

# Waiting for this much room lets requests arrive in groups, where equal prompts share a prefill.
_REFILL_AT = 0.75


@dataclass(frozen=True)
class Job(Generic[T]):
    item: T  # The caller's own value, which is handed back with the request's handle.
    request: "Request | None"  # A job without one only keeps its item's place in the order.
    share: float  # The part of the window that the job fills. A job above 1 runs alone.


def submit_ahead(
    engine: "Engine", jobs: Iterable[Job[T]]
) -> Iterator[tuple[T, "RequestHandle | None"]]:
    """Yield each job's item and handle in order, while the jobs after it are already running."""
    jobs = iter(jobs)
    window: deque[tuple[Job[T], RequestHandle | None]] = deque()
    filled, upcoming = 0.0, next(jobs, None)
    while upcoming or window:
        if upcoming and filled <= _REFILL_AT:
            group: list[Job[T]] = []
            while upcoming and (filled + upcoming.share <= 1 or not (window or group)):
                group.append(upcoming)
                filled += upcoming.share
                upcoming = next(jobs, None)
            window += _submit(engine, group)
            del group  # The list would keep the results of its jobs alive until the next refill.
        job, handle = window.popleft()
        filled = filled - job.share if window else 0.0
        yield job.item, handle


def _submit(engine: "Engine", group: list[Job[T]]) -> list[tuple[Job[T], "RequestHandle | None"]]:
    requests = [job.request for job in group if job.request]
    handles = iter(engine.submit(requests) if requests else ())
    return [(job, next(handles) if job.request else None) for job in group]
