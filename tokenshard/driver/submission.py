"""Runs any number of requests in order, with only a window of them in memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
    item: T  # The caller's own value, which is handed back with the requests' handles.
    requests: Sequence["Request"]  # A job without any only keeps its item's place in the order.
    share: float  # The part of the window that the job fills. A job above 1 runs alone.


def submit_ahead(
    engine: "Engine", jobs: Iterable[Job[T]]
) -> Iterator[tuple[T, list["RequestHandle"]]]:
    """Yield each job's item and handles in order, while the jobs after it are already running."""
    jobs = iter(jobs)
    window: deque[tuple[Job[T], list[RequestHandle]]] = deque()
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
        job, handles = window.popleft()
        filled = filled - job.share if window else 0.0
        yield job.item, handles


def _submit(engine: "Engine", group: list[Job[T]]) -> list[tuple[Job[T], list["RequestHandle"]]]:
    requests = [request for job in group for request in job.requests]
    handles = iter(engine.submit(requests) if requests else ())
    return [(job, [next(handles) for _ in job.requests]) for job in group]
