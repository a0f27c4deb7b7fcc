"""Pausing, sleeping and resetting the cache.

Any thread may call these. Each takes effect at one moment on the engine's thread, so calls that
race end as if one had come after the other.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import EngineError, InvalidRequestError
from tokenshard.driver.control.arguments import listed, one_of
from tokenshard.driver.control.inbox import Inbox
from tokenshard.driver.replicas.pool import ReplicaPool
from tokenshard.driver.replicas.worker_groups import Operation, ended
from tokenshard.protocol.weight_transfer import Memory

logger = logging.getLogger(__name__)


class PauseMode(StrEnum):
    ABORT = "abort"  # end the open requests, and refuse new ones
    WAIT = "wait"  # let them finish, and refuse new ones
    KEEP = "keep"  # freeze them, and queue new ones


class PauseCause(StrEnum):
    PAUSE = "paused"  # until `resume`
    SLEEP = "asleep"  # until `wake_up`


@dataclass(eq=False)
class _Wait:
    """A call in mode "wait" that has not taken effect yet, because requests are still open."""

    cause: PauseCause
    cancelled_by: str | None = None


class Controls:
    def __init__(self, config: EngineConfig, inbox: Inbox, pool: ReplicaPool) -> None:
        self._config, self._inbox, self._pool = config, inbox, pool
        self._requests, self._workers = pool.requests, pool.workers
        self._in_effect: dict[PauseCause, PauseMode] = {}
        self._waits: list[_Wait] = []
        self._has_cleared_cache = True  # whether the latest pause did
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
        workers_are_ready = self._workers.has_weights and not self._workers.is_asleep
        return PauseMode.KEEP in self._modes.values() or not workers_are_ready

    @property
    def keeps_state(self) -> bool:
        """Whether open requests keep their state across a weight update that is committed now."""
        is_kept = self._in_effect.get(PauseCause.PAUSE) is PauseMode.KEEP
        return is_kept and not self._has_cleared_cache

    def refusal(self) -> str | None:
        """Why new requests are refused, if they are."""
        causes = [cause for cause, mode in self._modes.items() if mode is not PauseMode.KEEP]
        return f"the engine is {causes[0]}" if causes else None

    def pause(self, mode: str, clear_cache: bool) -> None:
        clear_cache = clear_cache is not None and one_of((False, True), clear_cache, "clear_cache")
        chosen = one_of(PauseMode, mode, "mode")

        def drain() -> Operation[None]:
            self._has_cleared_cache = clear_cache
            yield from self._drain("pause", clear_cache)

        self._stop("pause", PauseCause.PAUSE, chosen, drain())
        logger.info("paused in mode %s", mode)

    def resume(self) -> None:
        self._inbox.call("resume", _at_once(lambda: self._lift(PauseCause.PAUSE, "resume")))
        logger.info("resumed")

    def sleep(self, level: int, mode: str) -> None:
        level, chosen = one_of((0, 1, 2), level, "level"), one_of(PauseMode, mode, "mode")
        then = self._workers.sleep(keep_weights=level == 1) if level else self._drain("sleep")
        self._stop("sleep", PauseCause.SLEEP, chosen, then, uses_workers=level > 0)
        logger.info("asleep at level %d", level)

    def wake_up(self, tags: Iterable[str] | None, resumes: bool = False) -> None:
        """With `resumes`, the call that ends a sleep ends a pause too."""
        named = [] if tags is None else listed(tags)
        memories = {one_of(Memory, tag, "tags") for tag in named or Memory}

        def wake() -> Operation[None]:
            yield from self._workers.wake(memories)
            if not self._workers.is_asleep:
                if resumes and PauseCause.SLEEP in self._in_effect:
                    self._lift(PauseCause.PAUSE, "wake_up")
                self._lift(PauseCause.SLEEP, "wake_up")

        self._inbox.call(
            "wake_up", wake(), lambda: not self._workers.is_rebuilding, uses_workers=True
        )
        logger.info("woke up: %s", ", ".join(sorted(memories)))

    def reset_prefix_cache(self, running_too: bool) -> bool:
        """Returns False, with nothing done, if sequences are running and `running_too` is off."""
        name = "reset_prefix_cache"

        def reset() -> Operation[bool]:
            if not running_too:
                yield from self._drain(name)  # The replicas' counts may be a step behind.
                if any(status.stats.running for status in self._pool.statuses()):
                    return False
            yield from self._drain(name, forget_cache=True)
            return True

        return self._inbox.call(name, reset(), self.streams_have_advanced())

    def streams_have_advanced(self) -> Callable[[], bool]:
        """The condition for discarding the KV cache: that the streams have recovered from the last.

        Each time, they must compute their KV again. Without this wait, frequent updates would
        leave them no time to gain a token.
        """
        deadline = time.monotonic() + self._config.step_timeout
        return lambda: (
            self.is_frozen or not self._pool.is_recomputing or time.monotonic() > deadline
        )

    def _drain(self, name: str, forget_cache: bool = False) -> Operation[None]:
        yield from ended(self._workers.drain(name, forget_cache))

    def _stop(
        self,
        name: str,
        cause: PauseCause,
        mode: PauseMode,
        then: Operation[None],
        uses_workers: bool = False,
    ) -> None:
        """Stop generating, and begin `then` before any other call or step can come between."""
        wait = _Wait(cause)

        def can_begin() -> bool:
            return not (uses_workers and self._workers.is_rebuilding)

        def begin_waiting() -> None:
            self._waits.append(wait)
            self._update_modes()  # New requests are refused before the open ones are counted.
            if self.is_frozen and self._requests:
                self._cancel_waits([wait], name)
                raise InvalidRequestError("cannot wait for requests that are frozen", "mode")

        def is_over() -> bool:
            if self._requests:
                return bool(wait.cancelled_by) or self.is_frozen
            return bool(wait.cancelled_by) or can_begin()

        def stop() -> Operation[None]:
            if mode is PauseMode.WAIT:
                self._end_wait(name, wait)
            self._in_effect[cause] = mode
            if mode is PauseMode.KEEP:
                self._cancel_waits(self._waits, f'{name}(mode="keep")')
            self._update_modes()
            if mode is PauseMode.ABORT:
                self._workers.drain(name)  # The steps in flight still give their tokens.
                self._pool.abort(self._requests.find(), waits_for_cores=True)
            yield from then

        if mode is not PauseMode.WAIT:
            self._inbox.call(name, stop(), can_begin, uses_workers)
            return
        try:
            self._inbox.call(name, _at_once(begin_waiting), can_begin)
            self._inbox.call(name, stop(), is_over, uses_workers)
        except BaseException:
            self._inbox.post(lambda: self._cancel_waits([wait], "its caller"))
            raise

    def _end_wait(self, name: str, wait: _Wait) -> None:
        """Raises EngineError unless the wait is over because the requests have ended."""
        if wait.cancelled_by:
            raise EngineError(f"{name} was cancelled by {wait.cancelled_by} while it waited")
        if self._requests:
            self._cancel_waits([wait], name)
            raise EngineError(f"{name} gave up, because the requests it waited for are frozen")
        self._waits.remove(wait)

    def _lift(self, cause: PauseCause, name: str) -> None:
        self._in_effect.pop(cause, None)
        self._cancel_waits([wait for wait in self._waits if wait.cause is cause], name)

    def _cancel_waits(self, waits: list[_Wait], name: str) -> None:
        for wait in waits:
            wait.cancelled_by = name
        self._waits = [wait for wait in self._waits if not wait.cancelled_by]
        self._update_modes()

    def _update_modes(self) -> None:
        self._modes = self._in_effect | {wait.cause: PauseMode.WAIT for wait in self._waits}


def _at_once(action: Callable[[], None]) -> Operation[None]:
    """An operation that never waits."""
    action()
    yield from ()
