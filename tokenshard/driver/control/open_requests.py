"""The requests that have been submitted and have not ended."""

import threading
from collections.abc import Callable, Collection, Iterable

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.driver.control.interfaces import Scheduling
from tokenshard.driver.requests.request import Request


class OpenRequests:
    def __init__(self, scheduler: Scheduling) -> None:
        self._scheduler = scheduler
        self._by_id: dict[str, Request] = {}
        self._lock = threading.RLock()  # a signal handler may abort while its thread submits

    # Called from any thread

    def add(self, requests: list[Request], check_accepting: Callable[[], None]) -> None:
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

    def find(self, ids: Collection[str] | None = None) -> list[Request]:
        """Those with these ids, or all."""
        with self._lock:
            if ids is None:
                return list(self._by_id.values())
            return [self._by_id[request_id] for request_id in ids if request_id in self._by_id]

    def __len__(self) -> int:
        with self._lock:
            return len(self._by_id)

    # The engine's thread

    def schedule(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.finished:
                self._scheduler.add(request)

    def recompute(self) -> None:
        """The weights have changed, so every request starts again from the tokens that it has."""
        self._scheduler.forget_cache()
        for request in self.find():
            request.forget_prompt_rows()

    def catch_up(self) -> None:
        """Give every request the tokens that the scheduler still holds for it."""
        for request in self.find():
            self._scheduler.catch_up(request)

    def end(
        self, requests: Iterable[Request], reason: FinishReason, error: str | None = None
    ) -> None:
        for request in requests:
            self._scheduler.catch_up(request)
            request.end(reason, error)
            self.publish([request])

    def publish(self, requests: Iterable[Request]) -> None:
        """Wake the readers of these requests, and let go of those that have finished."""
        for request in requests:
            if not (request.progress.unfinished or request.done):
                self._scheduler.remove(request)
                with self._lock:
                    del self._by_id[request.id]
            request.publish()
