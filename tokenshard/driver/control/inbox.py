"""How other threads get work done on the engine's thread, and never wait for it for ever."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import EngineError
from tokenshard.driver.replicas.worker_groups import Operation

T = TypeVar("T")

POLL_INTERVAL = 0.25  # seconds between a waiting caller's looks at the watchdog
# An executor's own deadline should pass first, because it can name the rank and replace it.
GRACE = 15.0


class _Task(NamedTuple):
    name: str
    started: float
    limit: float


class Watchdog:
    """What the engine's thread is doing, and since when. Any thread may read it.

    Nothing can interrupt an inline rank, so this is the only deadline that its callers have.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._task: _Task | None = None

    def start_step(self) -> None:
        self._task = _Task("a step", time.monotonic(), self._config.step_timeout)

    def start_slow_task(self, name: str) -> None:
        """For work that may have to load the model."""
        limit = self._config.placement_timeout + self._config.startup_timeout
        self._task = _Task(name, time.monotonic(), limit)

    def stop(self) -> None:
        self._task = None

    def delay(self) -> str | None:
        """What has kept requests waiting for longer than `step_timeout`, if anything has."""
        return _overrun(self._task, self._config.step_timeout)

    def hang(self) -> str | None:
        """What has run past its deadline, if anything has."""
        return (task := self._task) and _overrun(task, task.limit + GRACE)


def _overrun(task: _Task | None, seconds: float) -> str | None:
    if task is None or (elapsed := time.monotonic() - task.started) <= seconds:
        return None
    return f"the engine has been held up by {task.name} for {elapsed:.0f} s"


@dataclass(eq=False)
class _ControlCall:
    """An operation for the engine's thread, and a caller who waits for its outcome."""

    name: str
    operation: Operation[Any]
    is_due: Callable[[], object]
    uses_workers: bool
    outcome: Future[Any] = field(default_factory=Future)

    def advance(self) -> None:
        try:
            next(self.operation)
        except StopIteration as end:
            self.outcome.set_result(end.value)
        except Exception as error:
            self.outcome.set_exception(error)


class Inbox:
    def __init__(self, engine_thread: threading.Thread, watchdog: Watchdog) -> None:
        self._engine_thread, self._watchdog = engine_thread, watchdog
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._calls: list[_ControlCall] = []
        self._closed: str | None = None

    # Called from any thread

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run soon, perhaps with steps in flight. It must not raise."""
        self._posted.put(action)

    def wake(self) -> None:
        """End the wait of an idle engine."""
        self._posted.put(lambda: None)

    def call(
        self,
        name: str,
        operation: Operation[T],
        is_due: Callable[[], object] = lambda: True,
        uses_workers: bool = False,
    ) -> T:
        """Have the engine's loop run `operation` to its end, and return its result.

        It begins once `is_due()`, which is asked between steps. Generation and other calls go on
        whenever it waits, except that calls which use the workers run one at a time.
        """
        if threading.current_thread() is self._engine_thread:
            raise EngineError(f"{name} cannot be called from the engine's own thread")
        call = _ControlCall(name, operation, is_due, uses_workers)
        self.post(lambda: self._calls.append(call))
        try:
            while not wait([call.outcome], POLL_INTERVAL).done:
                problem = self._closed or self._watchdog.hang()
                if problem and not call.outcome.done():
                    undone = call.outcome.cancel() or self._closed
                    raise EngineError(problem if undone else f"{problem}; it may yet take effect")
        finally:
            call.outcome.cancel()  # A caller that was interrupted no longer wants it to begin.
        return call.outcome.result()

    # The engine's thread

    def serve(self) -> bool:
        """Run what was posted, and advance the control calls. Returns whether one has ended."""
        for _ in range(self._posted.qsize()):  # No more, so that a flood cannot starve the steps.
            self._posted.get()()
        for call in self._calls:
            if call.outcome.running() or self._begin(call):
                call.advance()
        count, self._calls = len(self._calls), [c for c in self._calls if not c.outcome.done()]
        return len(self._calls) < count

    def wait_for_post(self, timeout: float) -> None:
        try:
            action = self._posted.get(timeout=timeout)
        except queue.Empty:
            return
        action()

    def close(self, reason: str) -> None:
        """Calls that are open, and all later ones, raise EngineError with this reason."""
        self._closed = reason

    def _begin(self, call: _ControlCall) -> bool:
        if call.uses_workers and any(c.uses_workers and c.outcome.running() for c in self._calls):
            return False
        return bool(call.is_due()) and call.outcome.set_running_or_notify_cancel()
