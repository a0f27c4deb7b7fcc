"""The driver's end of one scheduler process. Only the engine's thread uses it."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokenshard.driver.replicas.host import SchedulerProcess
from tokenshard.driver.replicas.scheduler_loop import Command, Report


class SchedulerLink:
    def __init__(self, process: SchedulerProcess, wake: Callable[[], None]) -> None:
        """`wake` is called, on any thread, when there is a report to take."""
        self._process, self._wake = process, wake
        self._unsent: list[Command] = []
        self.commands = 0  # given so far
        self.commands_done = 0  # as of the last report
        self.is_lost = False
        self._next: Future[bytes] | None = None
        self._asked_at = 0.0

    def command(self, method: Callable[..., None], *args: Any) -> None:
        """Queue a call of a method of `SchedulerLoop`, for `flush` to send."""
        self._unsent.append((method, args))
        self.commands += 1

    def flush(self) -> Future[bytes]:
        """Send the commands, and ask for the next report unless that has been done."""
        if self._unsent:
            commands, self._unsent = self._unsent, []
            self._process.send(commands)
        if self._next is None:
            self._next, self._asked_at = self._process.report(), time.monotonic()
            self._next.add_done_callback(lambda _: self._wake())
        return self._next

    def take_report(self) -> Report | None:
        """Raises WorkerError if the process is lost."""
        if self._next is None or not self._next.done():
            return None
        arrived, self._next = self._next, None
        report: Report = pickle.loads(arrived.result())
        self.commands_done = report.commands
        return report

    def silence(self) -> float:
        """The seconds that the next report has been awaited. Any thread may ask."""
        awaited = self._next
        return 0.0 if awaited is None or awaited.done() else time.monotonic() - self._asked_at

    def restart_clock(self) -> None:
        self._asked_at = time.monotonic()

    def close(self) -> None:
        self._process.close()
