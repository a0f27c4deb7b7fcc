"""The requests that have been submitted and have not ended."""

import threading
from collections.abc import Callable, Collection, Mapping

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.driver.requests.request import Request
from tokenshard.driver.requests.waiters import wake

Watcher = Callable[[], None]  # The engine's thread calls it whenever its request has changed.


class OpenRequests:
    def __init__(self) -> None:
        self._by_id: dict[str, Request] = {}
        self._watchers: dict[Request, Watcher] = {}
        self._lock = threading.RLock()  # A signal handler may abort while its thread submits.

    # Called from any thread

    def add(
        self,
        requests: list[Request],
        watchers: Mapping[Request, Watcher],
        check_accepting: Callable[[], None],
    ) -> None:
        """Add all or none.

        The check runs under the lock. So whoever stops accepting requests and then lists them
        sees every request that was not refused.
        """
        with self._lock:
            check_accepting()
            for request in requests:
                if request.id in self._by_id:
                    message = f"request id {request.id!r} is already in use"
                    raise InvalidRequestError(message, "request_id")
            self._by_id |= {request.id: request for request in requests}
            self._watchers |= watchers

    def find(self, ids: Collection[str] | None = None) -> list[Request]:
        """The requests with these ids, or all."""
        with self._lock:
            if ids is None:
                return list(self._by_id.values())
            return [self._by_id[request_id] for request_id in ids if request_id in self._by_id]

    def __len__(self) -> int:
        with self._lock:
            return len(self._by_id)

    def end_all(self, reason: FinishReason, error: str | None) -> None:
        """For an engine that has ended or hangs, and whose replicas need not be told."""
        for request in (requests := self.find()):
            request.end(reason, error)
        self.publish(requests)

    # The engine's thread

    def publish(self, requests: list[Request]) -> None:
        """Tell these requests' watchers and readers of a change, and let go of those that ended."""
        waiters = []
        for request in requests:
            if watch := self._watchers.get(request):
                watch()
            if request.finished and not request.done:
                with self._lock:
                    del self._by_id[request.id]
                    self._watchers.pop(request, None)
                request.done = True
            if request.waiters:
                waiters += request.due_waiters()
        wake(waiters)
