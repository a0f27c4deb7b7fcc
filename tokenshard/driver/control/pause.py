"""Pausing, sleeping and resetting the cache.

Any thread may call these. Each takes effect in one action on the engine's thread, so calls that
race end as if one had come after the other.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import EngineError, InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.driver.control.arguments import listed, one_of
from tokenshard.driver.control.inbox import Inbox
from tokenshard.driver.control.interfaces import Scheduling, Workers
from tokenshard.driver.control.open_requests import OpenRequests
from tokenshard.protocol.weight_transfer import Memory

logger = logging.getLogger(__name__)
T = TypeVar("T")


class PauseMode(StrEnum):
    ABORT = "abort"  # end the open requests, and refuse new ones
    WAIT = "wait"  # let them finish, and refuse new ones
    KEEP = "keep"  # freeze them, and queue new ones


class PauseCause(StrEnum):
    PAUSE = "paused"  # until `resume`
    SLEEP = "asleep"  # until `wake_up`


@dataclass(eq=False)
class _Drain:
    """A call in mode "wait" that has not taken effect yet, because requests are still open."""

    cause: PauseCause
    cancelled_by: str | None = None


class Controls:
    def __init__(
        self,
        config: EngineConfig,
        inbox: Inbox,
        requests: OpenRequests,
        scheduler: Scheduling,
        workers: Workers,
    ) -> None:
        self._config, self._inbox, self._requests = config, inbox, requests
        self._scheduler, self._workers = scheduler, workers
        self._in_effect: dict[PauseCause, PauseMode] = {}
        self._drains: list[_Drain] = []
        # Both of the above in one. It is replaced and never changed, so any thread may read it.
        self._modes: dict[PauseCause, PauseMode] = {}

    @property
    def is_paused(self) -> bool:
        return PauseCause.PAUSE in self._modes

    @property
    def is_sleeping(self) -> bool:
        return PauseCause.SLEEP in self._modes

    @property
    def is_frozen(self) -> bool:
        """Whether open requests must take no step."""
        return PauseMode.KEEP in self._modes.values() or not self._workers.ready

    def refusal(self) -> str | None:
        """Why new requests are refused, if they are."""
        causes = [cause for cause, mode in self._modes.items() if mode is not PauseMode.KEEP]
        return f"the engine is {causes[0]}" if causes else None

    def pause(self, mode: str, clear_cache: bool) -> None:
        clear_cache = clear_cache is not None and one_of((False, True), clear_cache, "clear_cache")

        def clear() -> None:
            if clear_cache:
                self._scheduler.forget_cache()

        self._stop("pause", PauseCause.PAUSE, one_of(PauseMode, mode, "mode"), then=clear)
        logger.info("paused in mode %s", mode)

    def resume(self) -> None:
        self._inbox.call("resume", lambda: self._lift(PauseCause.PAUSE, "resume"))
        logger.info("resumed")

    def sleep(self, level: int, mode: str) -> None:
        level = one_of((0, 1, 2), level, "level")

        def release() -> None:
            if level:
                self._scheduler.forget_cache()
                self._workers.sleep(keep_weights=level == 1)

        chosen = one_of(PauseMode, mode, "mode")
        if level and self._workers.is_rebuilding:
            self._inbox.call("sleep", lambda: None, self._no_rebuild_is_under_way)
        self._stop("sleep", PauseCause.SLEEP, chosen, then=release)
        logger.info("asleep at level %d", level)

    def wake_up(self, tags: Iterable[str] | None) -> None:
        named = [] if tags is None else listed(tags)
        memories = {one_of(Memory, tag, "tags") for tag in named or Memory}

        def wake() -> None:
            self._workers.wake(memories)
            if not self._workers.asleep:
                self._lift(PauseCause.SLEEP, "wake_up")

        self._inbox.call("wake_up", wake, self._no_rebuild_is_under_way)
        logger.info("woke up: %s", ", ".join(sorted(memories)))

    def reset_prefix_cache(self, running_too: bool) -> bool:
        """Returns False, with nothing done, if sequences are running and `running_too` is off."""

        def reset() -> bool:
            if self._scheduler.running and not running_too:
                return False
            self._scheduler.forget_cache()
            return True

        return self.once_streams_have_advanced("reset_prefix_cache", reset)

    def once_streams_have_advanced(self, name: str, action: Callable[[], T]) -> T:
        """Run an action that discards the KV cache, once the streams have recovered from the last.

        Each such action makes them compute their KV again. Without this wait, frequent updates
        would leave them no time to gain a token.
        """
        deadline = time.monotonic() + self._config.step_timeout

        def is_due() -> bool:
            return (
                self.is_frozen or not self._scheduler.recomputing() or time.monotonic() > deadline
            )

        return self._inbox.call(name, action, is_due)

    def _no_rebuild_is_under_way(self) -> bool:
        """A call that waits for this, before it runs, lets the other replicas and calls go on."""
        return not self._workers.is_rebuilding

    def _stop(
        self, name: str, cause: PauseCause, mode: PauseMode, then: Callable[[], None]
    ) -> None:
        """Stop generating, and run `then` before any other call or step can come between."""

        def stop() -> None:
            self._in_effect[cause] = mode
            if mode is PauseMode.KEEP:
                self._cancel_drains(self._drains, f'{name}(mode="keep")')
            self._update_modes()
            if mode is PauseMode.ABORT:
                self._requests.end(self._requests.find(), FinishReason.ABORT)
            then()

        if mode is PauseMode.WAIT:
            self._after_draining(name, cause, stop)
        else:
            self._inbox.call(name, stop)

    def _after_draining(self, name: str, cause: PauseCause, action: Callable[[], None]) -> None:
        """Refuse new requests, and run `action` once the open ones have ended."""
        drain = _Drain(cause)

        def begin() -> None:
            before = self._modes
            self._drains.append(drain)
            self._update_modes()
            if self.is_frozen and self._requests:
                self._drains.remove(drain)
                self._modes = before
                raise InvalidRequestError("cannot wait for requests that are frozen", "mode")

        def is_over() -> bool:
            return bool(drain.cancelled_by) or self.is_frozen or not self._requests

        def finish() -> None:
            if drain.cancelled_by:
                raise EngineError(f"{name} was cancelled by {drain.cancelled_by} while it waited")
            if self._requests:
                self._cancel_drains([drain], name)
                raise EngineError(f"{name} gave up, because the requests it waited for are frozen")
            self._drains = [other for other in self._drains if other is not drain]
            action()

        try:
            self._inbox.call(name, begin)
            self._inbox.call(name, finish, is_over)
        except BaseException:
            self._inbox.post(lambda: self._cancel_drains([drain], "its caller"))
            raise

    def _lift(self, cause: PauseCause, name: str) -> None:
        self._in_effect.pop(cause, None)
        self._cancel_drains([drain for drain in self._drains if drain.cause is cause], name)

    def _cancel_drains(self, drains: list[_Drain], name: str) -> None:
        for drain in drains:
            drain.cancelled_by = name
        self._drains = [drain for drain in self._drains if not drain.cancelled_by]
        self._update_modes()

    def _update_modes(self) -> None:
        self._modes = self._in_effect | {drain.cause: PauseMode.WAIT for drain in self._drains}
