"""How other threads get work done on the engine's thread, and never wait for it for ever."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import EngineError, WorkerError

T = TypeVar("T")

POLL_INTERVAL = 0.25  # seconds between a waiting caller's looks at the watchdog
HEALTH_INTERVAL = 1.0  # seconds between checks of idle workers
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


class ControlCall:
    """An action that needs the workers to itself, and a caller who waits for its outcome."""

    def __init__(self, name: str, action: Callable[[], Any], is_due: Callable[[], bool]) -> None:
        self.name, self.is_due, self._action = name, is_due, action
        self.outcome: Future[Any] = Future()

    def run(self) -> None:
        """If a rank fails, the call stays open, and gets one more try on the rebuilt workers."""
        second_try = self.outcome.running()
        if not second_try and not self.outcome.set_running_or_notify_cancel():
            return
        try:
            self.outcome.set_result(self._action())
        except WorkerError as error:
            if second_try:
                message = f"the workers failed twice during {self.name}: {error}"
                self.outcome.set_exception(EngineError(message))
            raise
        except Exception as error:
            self.outcome.set_exception(error)


class Inbox:
    def __init__(self, engine_thread: threading.Thread, watchdog: Watchdog) -> None:
        self._engine_thread, self._watchdog = engine_thread, watchdog
        self._posted: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._calls: list[ControlCall] = []
        self._closed: str | None = None

    # Called from any thread

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run soon, perhaps with steps in flight. It must not raise."""
        self._posted.put(action)

    def wake(self) -> None:
        """End the wait of an idle engine."""
        self._posted.put(lambda: None)

    def call(
        self, name: str, action: Callable[[], T], is_due: Callable[[], bool] = lambda: True
    ) -> T:
        """Run `action` with no step in flight, and return its result.

        Generation and other calls go on until `is_due()`, which is asked between steps.
        """
        if threading.current_thread() is self._engine_thread:
            raise EngineError(f"{name} cannot be called from the engine's own thread")
        call = ControlCall(name, action, is_due)
        self.post(lambda: self._calls.append(call))
        try:
            while not wait([call.outcome], POLL_INTERVAL).done:
                problem = self._closed or self._watchdog.hang()
                if problem and not call.outcome.done():
                    undone = call.outcome.cancel() or self._closed
                    raise EngineError(problem if undone else f"{problem}; it may yet take effect")
        finally:
            call.outcome.cancel()  # a caller that was interrupted no longer wants it
        return call.outcome.result()

    # The engine's thread

    def run_posted(self) -> None:
        for _ in range(self._posted.qsize()):  # no more, so that a flood cannot starve the steps
            self._posted.get()()

    def wait_for_post(self, timeout: float) -> None:
        try:
            action = self._posted.get(timeout=timeout)
        except queue.Empty:
            return
        action()

    def next_call(self) -> ControlCall | None:
        """The oldest open call that is due, or that a rank's failure has cut short."""
        self._calls = [call for call in self._calls if not call.outcome.done()]
        return next((call for call in self._calls if call.outcome.running() or call.is_due()), None)

    def close(self, reason: str) -> None:
        """Calls that are open, and all later ones, raise EngineError with this reason."""
        self._closed = reason
