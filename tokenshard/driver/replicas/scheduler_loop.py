"""The loop of a replica's scheduler process. It takes commands in order, and writes reports.

It never waits for the driver. A report is written only when the driver has asked for one, so a
driver that falls behind gets fewer and larger reports, and the steps keep their pace.
"""

import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from tokenshard.api.errors import WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.driver.control.inbox import HEALTH_INTERVAL
from tokenshard.driver.profile import Stages
from tokenshard.driver.replicas.copies import Copy, News, Snapshot
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.driver.stepper import Stepper
from tokenshard.executors.base import Executor
from tokenshard.text.grammars import GrammarChecker

REPORT_INTERVAL = 0.25  # seconds after which a report is sent for its statistics alone

Command = tuple[Callable[..., None], tuple[Any, ...]]  # a method of SchedulerLoop, and arguments


class Failure(msgspec.Struct):
    error: WorkerError
    tickets: list[str]  # of the requests that were in a step
    commands: int  # done by then, which tells a failure of workers that have since been replaced


class Report(msgspec.Struct):
    commands: int  # done so far
    news: list[News]
    stats: EngineStats
    is_recomputing: bool
    stages: list[Stages]
    failure: Failure | None


class SchedulerLoop:
    def __init__(self, model: ServedModel, executor: Executor, num_blocks: int) -> None:
        self._model = model
        self._stages: list[Stages] = []
        grammars = GrammarChecker(model.tokenizer, model.setup.spec.vocab_size, model.eos_token_ids)
        profile = self._note_stages if model.setup.config.profile else None
        self._stepper = Stepper(
            model.setup, executor, num_blocks, lambda: grammars.vocabulary, profile, self._note_news
        )
        self._copies: dict[str, Copy] = {}
        self._due: dict[str, Copy] = {}  # for the next report
        self._is_held, self._has_workers, self._is_closed = True, True, False
        self._failure: Failure | None = None
        self._commands = self._reported_commands = 0
        self._report_due = self._health_check_due = 0.0

        self._inbox: queue.SimpleQueue[list[Command]] = queue.SimpleQueue()
        self._asked: queue.SimpleQueue[Future[bytes]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tokenshard-scheduler", daemon=True)
        self._thread.start()

    # Called from any thread

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def report(self) -> Future[bytes]:
        """The next Report, pickled. It comes within a step or so of REPORT_INTERVAL."""
        self._asked.put(report := Future[bytes]())
        self._inbox.put([])
        return report

    def close(self) -> None:
        self._is_closed = True
        self._asked.put(Future())
        self._inbox.put([])
        self._thread.join()

    # Commands

    def add(self, ticket: str, snapshot: Snapshot) -> None:
        copy = self._copies[ticket] = Copy(ticket, snapshot, self._model)
        self._stepper.requests.add([copy.request], check_accepting=lambda: None)
        self._stepper.requests.schedule([copy.request])

    def remove(self, ticket: str) -> None:
        if copy := self._copies.pop(ticket, None):
            self._due.pop(ticket, None)
            self._stepper.requests.end([copy.request], FinishReason.ABORT)

    def abort(self, ticket: str) -> None:
        """Unlike `remove`, this reports the tokens that the driver does not have yet."""
        if copy := self._copies.get(ticket):
            self._stepper.requests.end([copy.request], FinishReason.ABORT)
            self._due[ticket] = copy

    def recompute(self) -> None:
        self._stepper.requests.recompute()

    def hold(self) -> None:
        """Leave the workers to the driver, and tell it of every token so far."""
        self._is_held = True
        self._stepper.drain(version="")
        self._report_everything()

    def release(self) -> None:
        self._is_held = False

    def attach(self, executor: Executor) -> None:
        """Take the workers that have been rebuilt."""
        if self._has_workers:  # The driver met the failure in a call of its own.
            self._stepper.note_crash(WorkerError())
        self._stepper.executor, self._has_workers = executor, True

    # The loop's thread

    def _run(self) -> None:
        try:
            is_busy = False
            while not self._is_closed:
                try:
                    self._run_commands(wait=0 if is_busy else REPORT_INTERVAL)
                    is_busy = self._step()
                except WorkerError as error:
                    tickets = [request.id for request in self._stepper.note_crash(error)]
                    self._failure = Failure(error, tickets, self._commands)
                    self._is_held, self._has_workers = True, False
                    self._report_everything()
                self._report_if_due()
        except Exception as error:
            failure = WorkerError(f"its scheduler raised {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc().rstrip())
            self._asked.get().set_exception(failure)

    def _run_commands(self, wait: float) -> None:
        try:
            batches = [self._inbox.get(timeout=wait)]
        except queue.Empty:
            return
        batches += [self._inbox.get() for _ in range(self._inbox.qsize())]
        failure = None
        for method, args in (command for batch in batches for command in batch):
            self._commands += 1
            try:
                method(self, *args)
            except WorkerError as error:  # The commands after it must not be lost.
                failure = failure or error
        if failure:
            raise failure

    def _step(self) -> bool:
        if not self._has_workers:
            return False
        if not self._is_held and self._stepper.step(version="", frozen=False):
            return True
        if time.monotonic() >= self._health_check_due:
            self._stepper.executor.check_health()
            self._health_check_due = time.monotonic() + HEALTH_INTERVAL
        return False

    def _note_news(self, requests: list[Request]) -> None:
        for request in requests:
            if (copy := self._copies.get(request.id)) and copy.is_due:
                self._due[request.id] = copy

    def _note_stages(self, stages: Stages) -> None:
        self._stages.append(stages)

    def _report_everything(self) -> None:
        for copy in self._copies.values():
            self._stepper.scheduler.catch_up(copy.request)
        self._due, self._report_due = dict(self._copies), 0.0

    def _report_if_due(self) -> None:
        is_awaited = self._is_held and self._commands > self._reported_commands
        is_due = self._due or is_awaited or time.monotonic() >= self._report_due
        if is_due and not self._asked.empty():
            self._write_report()

    def _write_report(self) -> None:
        news = []
        for copy in self._due.values():
            if item := copy.take_news(self._stepper.steps):
                news.append(item)
            if copy.request.done:
                del self._copies[copy.request.id]
        is_recomputing = bool(self._stepper.scheduler.recomputing())
        stats = self._stepper.stats()
        report = Report(self._commands, news, stats, is_recomputing, self._stages, self._failure)
        self._due, self._stages, self._failure = {}, [], None
        self._reported_commands = self._commands
        self._report_due = time.monotonic() + REPORT_INTERVAL
        pickled = pickle.dumps(report, pickle.HIGHEST_PROTOCOL)
        self._asked.get().set_result(pickled)
