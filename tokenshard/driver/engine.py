"""The driver's loop, on a thread of its own. Other threads reach it through its inbox."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tokenshard.driver.control import arguments
from tokenshard.driver.control.inbox import POLL_INTERVAL, Inbox, Watchdog
from tokenshard.driver.control.open_requests import OpenRequests
from tokenshard.driver.control.pause import Controls
from tokenshard.driver.control.restarts import RestartBudget
from tokenshard.driver.control.updates import Updates
from tokenshard.driver.control.worker_group import WorkerGroup
from tokenshard.driver.executors import start_executor
from tokenshard.driver.executors.placement import Placement
from tokenshard.driver.intake.admission import Admission
from tokenshard.driver.intake.settings import ServedModel, prepare
from tokenshard.driver.openmp import disband_team
from tokenshard.driver.profile import Profile
from tokenshard.driver.results.handle import RequestHandle
from tokenshard.driver.results.request import Request
from tokenshard.driver.scheduling.delivery import deliver
from tokenshard.driver.scheduling.scheduler import Scheduler
from tokenshard.driver.scheduling.step import Step
from tokenshard.schema.config import EngineConfig
from tokenshard.schema.errors import ConfigError, EngineError, WorkerError
from tokenshard.schema.outputs import FinishReason
from tokenshard.schema.plan import StepResult
from tokenshard.schema.stats import EngineStats
from tokenshard.schema.timing import Stopwatch
from tokenshard.schema.workers import WorkerInfo
from tokenshard.workers.maintenance import Maintenance

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL = 1.0  # seconds between checks of idle workers
_GRAMMAR_WAIT = 0.005  # seconds that an engine with nothing to run waits for a grammar at a time


class Engine:
    """Internal. `Driver`, the command line and the server all run their requests on this.

    They check requests with `admission`, pause and sleep with `controls`, and replace weights with
    `updates`. The scheduler and the workers belong to the engine's thread.
    """

    def __init__(
        self,
        settings: ServedModel | EngineConfig | Mapping[str, Any],
        placement: Placement | None = None,
    ) -> None:
        self.model = settings if isinstance(settings, ServedModel) else prepare(settings)
        self.config = config = self.model.setup.config
        with contextlib.ExitStack() as stack:
            self._profile = None
            if config.profile:
                self._profile = Profile(config.profile, config.tensor_parallel_size)
                stack.callback(self._profile.close)
            self._group = WorkerGroup(self.model.setup, lambda s: start_executor(s, placement))
            self.executor, num_blocks = self._group.executor, self._group.num_blocks
            stack.callback(self.executor.close)
            self._stats = EngineStats(kv_blocks=num_blocks)
            self._scheduler = Scheduler(self.model.setup, num_blocks, self._stats)
            self.admission = Admission(self.model, self._scheduler.states.max_tokens)
            self._teardown = stack.pop_all()

        self._requests = OpenRequests(self._scheduler)
        self._in_flight: deque[Step] = deque()
        self._restarts = RestartBudget(config.max_restarts)
        self._ended: str | None = None  # why no request is taken any more
        self._rebuilding: str | None = None  # why the workers are being rebuilt
        self._health_check_due = 0.0

        self._thread = threading.Thread(target=self._run, name="tokenshard-engine", daemon=True)
        self._watchdog = Watchdog(config)
        self._inbox = Inbox(self._thread, self._watchdog)
        self.controls = Controls(config, self._inbox, self._requests, self._scheduler, self._group)
        self.updates = Updates(
            self.model.setup, self._inbox, self._requests, self._group, self.controls
        )
        self._is_inline = self.workers[0].pid == os.getpid()
        self._yield_cores()
        self._thread.start()
        atexit.register(self.close)  # after Ray's own exit hook, so that it runs before it

    # The engine's thread

    def _run(self) -> None:
        reason, message = FinishReason.ABORT, None
        try:
            while not self._ended:
                try:
                    self._serve_inbox()
                    self._compile_grammars()
                    self._step()
                except WorkerError as error:
                    self._recover(error)
        except Exception as error:
            reason, message = FinishReason.ERROR, f"the engine has failed: {error}"
            logger.error(message, exc_info=not isinstance(error, EngineError | ConfigError))
        finally:
            self._ended = message or self._ended or "the engine has failed"
            self._inbox.close(self._ended)
            self._requests.end(self._requests.find(), reason, message)
            self._watchdog.start_slow_task("ending the workers")
            self._teardown.close()

    def _serve_inbox(self) -> None:
        """Take in new requests and aborts, and run the control calls that are due."""
        self._inbox.run_posted()
        while call := self._inbox.next_call():
            while self._in_flight:
                self._collect()
            self._watchdog.start_slow_task(call.name)
            call.run()
        if problem := self._missing_weights():
            self._requests.end(self._requests.find(), FinishReason.ERROR, problem)

    def _compile_grammars(self) -> None:
        """Send new grammars to the workers, and queue the requests whose grammars are ready."""
        scheduler = self._scheduler
        if not scheduler.grammars.has_work:
            return
        self._watchdog.start_step()
        update = scheduler.grammars.next_update(self.admission.grammars.vocabulary)
        is_busy = (scheduler.running or scheduler.waiting) and not self.controls.is_frozen
        ready = self.executor.call(
            Maintenance.update_grammars, update, 0 if is_busy else _GRAMMAR_WAIT
        )
        for request in scheduler.grammars.note_compiled(ready):
            scheduler.enqueue(request)

    def _step(self) -> None:
        """Launch the next step, then take in the one before, so that the workers never wait."""
        frozen = self.controls.is_frozen
        launched = not frozen and self._launch()
        may_stay_in_flight = 1 if launched and self.config.async_scheduling else 0
        if len(self._in_flight) > may_stay_in_flight:
            self._collect()
        elif not launched and (frozen or not self._scheduler.waiting):
            self._idle()

    def _launch(self) -> bool:
        """Returns False if there is nothing to run."""
        self._watchdog.start_step()
        watch = Stopwatch()
        if not (step := self._scheduler.plan(self._in_flight)):
            return False
        watch.record("plan")
        self._in_flight.append(step)
        self.executor.launch(step.plan)
        watch.record("launch")
        self._trace(watch, step)
        return True

    def _collect(self) -> None:
        self._watchdog.start_step()
        watch = Stopwatch()
        results = self.executor.collect()
        watch.record("wait")
        step = self._in_flight.popleft()
        outcome = deliver(step, results, self._scheduler.backlog, self._group.version, self._stats)
        self._scheduler.confirm(step, outcome)
        self._stats.steps += 1
        self._restarts.note_healthy(steps=1)
        self._requests.publish(step.requests)
        watch.record("deliver")
        self._trace(watch, step, results)

    def _idle(self) -> None:
        self._watchdog.stop()
        self._yield_cores()
        if self._ended or self._scheduler.grammars.has_work:
            return
        # By the clock, since an inbox that is never quiet must not hide a dead rank.
        if time.monotonic() >= self._health_check_due:
            self.executor.check_health()
            self._restarts.note_healthy(steps=0)
            self._health_check_due = time.monotonic() + _HEALTH_INTERVAL
        self._inbox.wait_for_post(_HEALTH_INTERVAL)

    def _recover(self, error: WorkerError) -> None:
        """Rebuild the workers. Results are a pure function of the request, so none changes."""
        if culprit := self._scheduler.note_crash(self._in_flight):
            message = f"this request brings the workers down even when it runs alone: {error}"
            self._requests.end([culprit], FinishReason.ERROR, message)
        self._in_flight.clear()

        while not self._ended:
            self._restarts.spend(error)
            self._rebuilding = f"rebuilding the workers: {error}"
            self._stats.restarts += 1
            logger.warning("\n".join([self._rebuilding, *getattr(error, "__notes__", ())]))
            self._watchdog.start_slow_task("rebuilding the workers")
            try:
                self._group.rebuild(cause=str(error))
            except WorkerError as again:
                error = again
            else:
                self._restarts.note_rebuilt()
                self._rebuilding = None
                return

    def _trace(self, watch: Stopwatch, step: Step, results: Iterable[StepResult] = ()) -> None:
        if self._profile:
            size = {"sequences": step.sequences, "tokens": step.rows}
            self._profile.add(watch.timings, None, **size)
            for rank, result in enumerate(results):
                self._profile.add(result.timings, rank, **size)

    # Called from any thread

    @property
    def weight_version(self) -> str:
        return self._group.version

    @property
    def workers(self) -> list[WorkerInfo]:
        return self.executor.workers

    def submit(self, requests: list[Request]) -> list[RequestHandle]:
        """Queue admitted requests, all or none. Those with the same prompt share its prefill."""
        self._yield_cores()
        self._requests.add(requests, self._check_accepting)
        self._inbox.post(lambda: self._requests.schedule(requests))
        return [RequestHandle(request, self.abort) for request in requests]

    def abort(self, request_ids: object = None) -> int:
        """Takes what `Driver.abort` does. The requests end before the next step."""
        ids = None if request_ids is None else arguments.request_ids(request_ids)
        requests = self._requests.find(ids)
        self._inbox.post(lambda: self._requests.end(requests, FinishReason.ABORT))
        return len(requests)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return msgspec.structs.replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(r.params.n for r in scheduler.grammars.held()),
            kv_blocks_in_use=scheduler.states.blocks_in_use,
        )

    def check_alive(self) -> None:
        if self._ended:
            raise EngineError(self._ended)

    def check_health(self) -> None:
        self.check_alive()
        if problem := self._rebuilding or self._missing_weights() or self._watchdog.delay():
            raise EngineError(problem)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended = self._ended or "the driver is closed"
        self._inbox.post(lambda: None)  # wakes the engine's thread if it is idle
        while self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(POLL_INTERVAL)
            if self._thread.is_alive() and (problem := self._watchdog.hang()):
                logger.error("closing without the workers: %s", problem)
                self._requests.end(self._requests.find(), FinishReason.ERROR, problem)
                return

    def _check_accepting(self) -> None:
        if problem := self._ended or self.controls.refusal() or self._missing_weights():
            raise EngineError(problem)

    def _missing_weights(self) -> str | None:
        """A paused or sleeping engine lacks nothing yet: an update may come before it goes on."""
        if self._group.has_weights or self.controls.is_paused or self.controls.is_sleeping:
            return None
        return (
            f"the engine needs its weights again: the workers no longer hold version "
            f"{self._group.version!r}, and no unchanged folder does; update the weights"
        )

    def _yield_cores(self) -> None:
        """An inline rank shares the process's cores with the threads that call the engine."""
        if self._is_inline:
            disband_team()
