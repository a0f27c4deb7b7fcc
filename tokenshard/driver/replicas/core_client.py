"""The driver's end of an `EngineCore`. Nothing else knows where a core runs."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from tokenshard.api.errors import WorkerError
from tokenshard.api.stats import EngineStats
from tokenshard.executors.base import Executor
from tokenshard.protocol.core import CoreOutputs, Crash
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.core import EngineCore
from tokenshard.scheduler.process import Message

# A core's own deadline for a step should pass first, because the core can name the rank at fault.
_GRACE = 7.5  # seconds


class CoreClient(Protocol):
    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        """Wait until the core runs on these workers, or raise WorkerError."""

    def send(self, method: Callable[..., None], *args: Any) -> None:
        """Have the core call one of its methods. Messages keep their order."""

    def receive(self) -> CoreOutputs | None:
        """The core's next outputs, or None if the caller may sleep until it is woken."""

    def stats(self) -> EngineStats:
        """Any thread may call this."""

    def silence(self) -> float:
        """The seconds for which outputs have been awaited. Any thread may call this."""

    def close(self) -> None: ...


class LocalCore:
    """A lone replica's core. It steps on the engine's thread, and nothing is encoded."""

    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        self._core = EngineCore(setup, executor, num_blocks)

    def send(self, method: Callable[..., None], *args: Any) -> None:
        method(self._core, *args)

    def receive(self) -> CoreOutputs | None:
        # Outputs that a message has caused, such as those of an abort, do not wait for a step.
        return self._core.take_outputs() if self._core.has_outputs or self._core.step() else None

    def stats(self) -> EngineStats:
        return self._core.stats()

    def silence(self) -> float:
        return 0.0  # The engine's watchdog times the engine's own thread.

    def close(self) -> None:
        """The core has no thread or process to end."""


class CoreProcess(Protocol):
    """A `CoreLoop`, wherever it runs."""

    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None: ...

    def send(self, messages: list[Message]) -> None: ...

    def next_outputs(self) -> Future[bytes]:
        """If the process is lost, the future fails with WorkerError."""

    def close(self) -> None: ...


class RemoteCore:
    """The core of one of several replicas, in a process of its own."""

    def __init__(self, process: CoreProcess, step_timeout: float, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when there are outputs to receive."""
        self._process, self._step_timeout, self._wake = process, step_timeout, wake
        self._unsent: list[Message] = []
        self._next: Future[bytes] | None = None
        self._asked_at = 0.0

    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        self._stats = EngineStats(kv_blocks=num_blocks)
        self._process.start(setup, executor, num_blocks)

    def send(self, method: Callable[..., None], *args: Any) -> None:
        self._unsent.append((method, args))  # `receive` sends them all in one call.

    def receive(self) -> CoreOutputs | None:
        if self._unsent:
            messages, self._unsent = self._unsent, []
            self._process.send(messages)
        if self._next is None:
            self._asked_at, self._next = time.monotonic(), self._process.next_outputs()
            self._next.add_done_callback(lambda _: self._wake())
        if self.silence() > self._step_timeout + _GRACE:
            missed = WorkerError(f"its scheduler missed step_timeout ({self._step_timeout:g} s)")
            return CoreOutputs(stats=self._stats, crash=Crash(missed, None))
        if not self._next.done():
            return None
        arrived, self._next = self._next, None
        try:
            outputs: CoreOutputs = pickle.loads(arrived.result())
        except WorkerError as loss:
            return CoreOutputs(stats=self._stats, crash=Crash(loss, None))
        self._stats = outputs.stats
        return outputs

    def stats(self) -> EngineStats:
        return self._stats

    def silence(self) -> float:
        awaited = self._next
        return 0.0 if awaited is None or awaited.done() else time.monotonic() - self._asked_at

    def close(self) -> None:
        self._process.close()
