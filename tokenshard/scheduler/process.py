"""Runs an `EngineCore` in a process of its own, as each of several replicas needs.

The loop never waits for the driver. It sends outputs only when the driver has asked for them, so a
driver that falls behind gets fewer and larger outputs, and the steps keep their pace.
"""

import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokenshard.api.errors import WorkerError
from tokenshard.scheduler.core import EngineCore

_STATS_INTERVAL = 0.25  # seconds after which outputs are sent for their statistics alone

Message = tuple[Callable[..., None], tuple[Any, ...]]  # a method of EngineCore, and its arguments


class CoreLoop:
    """Any thread may call the public methods."""

    def __init__(self, core: EngineCore) -> None:
        self._core, self._is_closed = core, False
        self._inbox: queue.SimpleQueue[list[Message]] = queue.SimpleQueue()
        self._asked: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenshard-scheduler", daemon=True)
        self._thread.start()

    def send(self, messages: list[Message]) -> None:
        self._inbox.put(messages)

    def next_outputs(self) -> Future[bytes]:
        """The next `CoreOutputs`, pickled, since dense logits may exceed MessagePack's 4 GiB."""
        self._asked.put(outputs := Future[bytes]())
        self._inbox.put([])
        return outputs

    def close(self) -> None:
        self._is_closed = True
        self.next_outputs()  # A loop that has failed waits to be asked.
        self._thread.join()

    def _run(self) -> None:
        core, is_busy, stats_due = self._core, False, 0.0
        try:
            while not self._is_closed:
                self._handle_messages(wait=0 if is_busy else _STATS_INTERVAL)
                if not self._asked.empty() and (core.has_outputs or time.monotonic() >= stats_due):
                    pickled = pickle.dumps(core.take_outputs(), pickle.HIGHEST_PROTOCOL)
                    self._asked.get().set_result(pickled)
                    stats_due = time.monotonic() + _STATS_INTERVAL
                is_busy = core.step()
        except Exception as error:
            failure = WorkerError(f"its scheduler raised {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc().rstrip())
            self._asked.get().set_exception(failure)

    def _handle_messages(self, wait: float) -> None:
        try:
            batches = [self._inbox.get(timeout=wait)]
        except queue.Empty:
            return
        batches += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for batch in batches:
            for method, args in batch:
                method(self._core, *args)
