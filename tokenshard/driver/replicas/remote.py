"""One replica of a pool, as the driver sees it: its workers, its scheduler and its requests.

It belongs to the engine's thread, except that another thread rebuilds it while the others serve.
"""

import enum
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from tokenshard.api.errors import ConfigError, EngineError, WorkerError
from tokenshard.api.stats import EngineStats, ReplicaStatus, counters, total
from tokenshard.driver.control.inbox import GRACE
from tokenshard.driver.control.saved_weights import SavedWeights
from tokenshard.driver.control.worker_group import WorkerGroup
from tokenshard.driver.replicas.base import Replica
from tokenshard.driver.replicas.copies import Snapshot
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.driver.replicas.link import SchedulerLink
from tokenshard.driver.replicas.scheduler_loop import Report, SchedulerLoop
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup.settings import ServedModel

logger = logging.getLogger(__name__)


class State(enum.Enum):
    UP = enum.auto()
    REBUILDING = enum.auto()
    GIVEN_UP = enum.auto()


class RemoteReplica(Replica):
    def __init__(self, model: ServedModel, host: ReplicaHost, wake: Callable[[], None]) -> None:
        """Starts replica `model.setup.replica`, and waits for it."""
        self._model, self._host, self._wake = model, host, wake
        self._config, self.index = model.setup.config, model.setup.replica
        process = host.open_scheduler(self.index)  # It starts up while the workers load.
        workers = None
        try:
            workers = WorkerGroup(model.setup, host.start_executor)
            process.start(model, host.lend(workers.executor), workers.num_blocks)
        except BaseException:
            process.close()
            if workers:
                workers.executor.close()
            raise
        super().__init__(workers, self._config.max_restarts)
        self._link = SchedulerLink(process, wake)
        self.state = State.UP
        self.rebuilding: Future[None] | None = None
        self.requests: dict[str, Request] = {}  # by ticket
        self.load = 0  # the sequences of those requests
        self._tickets: dict[Request, str] = {}
        self._new_tickets = map(str, itertools.count())
        self._is_held, self._is_closing = True, False
        # Numbers of commands, by which a report tells whether it is newer than they are.
        self._attached_at = self._recompute_at = 0
        self._was_recomputing = False
        self._stats = EngineStats(kv_blocks=workers.num_blocks)
        self._earlier_stats = EngineStats()  # of scheduler processes that were lost

    @property
    def is_serving(self) -> bool:
        return self.state is State.UP and self.workers.has_weights

    # Requests

    def add(self, request: Request) -> None:
        ticket = self._tickets[request] = next(self._new_tickets)
        self.requests[ticket] = request
        self.load += request.params.n
        self._link.command(SchedulerLoop.add, ticket, Snapshot.of(request))

    def remove(self, request: Request) -> None:
        ticket = self._tickets.pop(request)
        del self.requests[ticket]
        self.load -= request.params.n
        self._link.command(SchedulerLoop.remove, ticket)

    def abort(self, request: Request) -> None:
        self._link.command(SchedulerLoop.abort, self._tickets[request])

    def apply(self, report: Report, version: str) -> list[Request]:
        """Bring the requests up to date. Returns those that have changed."""
        changed = []
        for news in report.news:
            if request := self.requests.get(news.ticket):  # Otherwise it was aborted or moved.
                news.apply(request, version)
                changed.append(request)
        return changed

    # The scheduler process

    def set_held(self, is_held: bool) -> None:
        if is_held is not self._is_held:
            self._is_held = is_held
            self._link.command(SchedulerLoop.hold if is_held else SchedulerLoop.release)

    def recompute(self) -> None:
        self._link.command(SchedulerLoop.recompute)
        self._recompute_at = self._link.commands

    @property
    def is_recomputing(self) -> bool:
        return self._was_recomputing or self._link.commands_done < self._recompute_at

    @property
    def is_up_to_date(self) -> bool:
        return self._link.commands_done == self._link.commands

    def flush(self) -> Future[bytes]:
        """Send the commands that are queued. Returns something to wait on for the next report."""
        return self._link.flush()

    def take_report(self) -> Report | None:
        """Raises WorkerError if the scheduler process has died or hangs."""
        try:
            # The scheduler's own deadline for a step passes first, since it can name the rank.
            if self._link.silence() > self._config.step_timeout + GRACE / 2:
                seconds = self._config.step_timeout
                raise WorkerError(f"its scheduler missed step_timeout ({seconds:g} s)")
            report = self._link.take_report()
        except WorkerError:
            self._link.is_lost = True
            raise
        if report:
            if report.failure and report.failure.commands < self._attached_at:
                report.failure = None
            if not report.failure:
                self._budget.note_healthy(report.stats.steps - self._stats.steps)
            self._stats, self._was_recomputing = report.stats, report.is_recomputing
        return report

    # Failure

    def begin_rebuild(self, error: WorkerError, spare: SavedWeights | None) -> None:
        """`spare` is another replica's copy of the weights, in case this one's is gone."""

        def attempt(cause: str) -> None:
            try:
                self.workers.rebuild(cause, spare)
                if self._link.is_lost:
                    self._replace_scheduler()
            except ConfigError as lack:  # A cluster that has lost a node may get another.
                raise WorkerError(str(lack)) from lack

        def rebuild(outcome: Future[None]) -> None:
            try:
                self._rebuild(error, attempt, lambda: self._is_closing)
            except BaseException as failure:
                outcome.set_exception(failure)
            else:
                outcome.set_result(None)

        self.state, self.problem = State.REBUILDING, f"rebuilding {self.workers.name}: {error}"
        self.set_held(True)
        self.rebuilding = Future()
        self.rebuilding.add_done_callback(lambda _: self._wake())
        # Python would wait for any other kind of thread before it lets the engine close at exit.
        threading.Thread(
            None, rebuild, "tokenshard-rebuild", [self.rebuilding], daemon=True
        ).start()

    def end_rebuild(self) -> None:
        """Call this once `rebuilding` is done."""
        assert self.rebuilding is not None
        rebuilding, self.rebuilding = self.rebuilding, None
        try:
            rebuilding.result()
        except EngineError as error:
            self.state, self.problem = State.GIVEN_UP, f"gave up {self.workers.name}: {error}"
            logger.error(self.problem)
            self.close()
            return
        self._link.command(SchedulerLoop.attach, self._host.lend(self.workers.executor))
        self._link.restart_clock()
        self._attached_at = self._link.commands
        self.state, self.problem = State.UP, None

    def _replace_scheduler(self) -> None:
        """The old one's requests have all been moved, so the engine's thread has no use for it."""
        self._link.close()
        process = self._host.open_scheduler(self.index)
        try:
            process.start(
                self._model, self._host.lend(self.workers.executor), self.workers.num_blocks
            )
        except BaseException:
            process.close()
            raise
        earlier = total([self._earlier_stats, counters(self._stats)])
        self._earlier_stats, self._stats = earlier, EngineStats(kv_blocks=self._stats.kv_blocks)
        self._link, self._recompute_at = SchedulerLink(process, self._wake), 0

    # Called from any thread

    def status(self) -> ReplicaStatus:
        stats, problem = self._stats, self.problem
        if self.state is not State.UP:
            blocks = stats.kv_blocks
            stats = msgspec.structs.replace(counters(stats), waiting=self.load, kv_blocks=blocks)
        elif (silence := self._link.silence()) > self._config.step_timeout:
            problem = f"{self.workers.name} has been held up by a step for {silence:.0f} s"
        elif not (self.workers.has_weights or self.workers.asleep):
            problem = f"{self.workers.name} has lost its weights; update all of them"
        own = EngineStats(restarts=self._restarts)
        stats = total([stats, self._earlier_stats, own])
        return ReplicaStatus(replica=self.index, problem=problem, stats=stats)

    def close(self) -> None:
        """Waits for an attempt at a rebuild that is under way. Safe to call again."""
        self._is_closing = True
        if rebuilding := self.rebuilding:
            rebuilding.exception()
        try:
            self._link.close()
        finally:
            self.workers.executor.close()
