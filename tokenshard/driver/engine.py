"""The driver's loop, on a thread of its own. Other threads reach it through its inbox."""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, EngineError, WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats, ReplicaStatus, total
from tokenshard.driver.admission import Admission
from tokenshard.driver.control import arguments
from tokenshard.driver.control.inbox import HEALTH_INTERVAL, POLL_INTERVAL, Inbox, Watchdog
from tokenshard.driver.control.pause import Controls
from tokenshard.driver.control.updates import Updates
from tokenshard.driver.control.worker_group import WorkerGroup
from tokenshard.driver.openmp import disband_team
from tokenshard.driver.profile import Profile
from tokenshard.driver.replicas.host import reserve_replicas
from tokenshard.driver.replicas.pool import ReplicaPool
from tokenshard.driver.replicas.single import SingleReplica
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup.settings import ServedModel, prepare
from tokenshard.executors import start_executor
from tokenshard.executors.placement import Placement
from tokenshard.protocol.setup import WorkerInfo

logger = logging.getLogger(__name__)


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
        if not isinstance(placement, Placement | None):
            raise ConfigError(f"placement must be a Placement, not a {type(placement).__name__}")
        self._ended: str | None = None  # why no request is taken any more
        self._thread = threading.Thread(target=self._run, name="tokenshard-engine", daemon=True)
        self._watchdog = Watchdog(config)
        self._inbox = inbox = Inbox(self._thread, self._watchdog)
        with contextlib.ExitStack() as stack:
            self._replicas = replicas = self._start_replicas(placement, stack)
            self.admission = Admission(self.model, replicas.max_tokens)
            self._teardown = stack.pop_all()

        self._requests, self._scheduler = replicas.requests, replicas.scheduler
        self._group = replicas.workers
        self.controls = Controls(config, inbox, self._requests, self._scheduler, self._group)
        self.updates = Updates(self.model.setup, inbox, self._requests, self._group, self.controls)
        self._is_inline = self.workers[0].pid == os.getpid()
        self._yield_cores()
        self._thread.start()
        atexit.register(self.close)  # after Ray's own exit hook, so that it runs before it

    def _start_replicas(
        self, placement: Placement | None, stack: contextlib.ExitStack
    ) -> SingleReplica | ReplicaPool:
        config, setup, profile = self.config, self.model.setup, None
        if config.profile:
            profile = stack.enter_context(contextlib.closing(Profile(config.profile, config)))
        if config.data_parallel_size > 1:
            host = reserve_replicas(config, placement)
            pool = ReplicaPool(self.model, host, self._inbox.wake, profile)
            return stack.enter_context(contextlib.closing(pool))
        workers = WorkerGroup(setup, lambda own: start_executor(own, placement))
        self.executor = stack.enter_context(contextlib.closing(workers.executor))
        return SingleReplica(
            setup, workers, lambda: self.admission.grammars.vocabulary, self._watchdog, profile
        )

    # The engine's thread

    def _run(self) -> None:
        reason, message = FinishReason.ABORT, None
        try:
            while not self._ended:
                try:
                    self._serve_inbox()
                    self._watchdog.start_step()
                    if not self._replicas.step(self.controls.is_frozen):
                        self._idle()
                except WorkerError as error:
                    self._replicas.recover(error, is_closing=lambda: bool(self._ended))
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
            self._watchdog.start_step()
            self._replicas.drain()
            self._watchdog.start_slow_task(call.name)
            call.run()
        if problem := self._missing_weights():
            self._requests.end(self._requests.find(), FinishReason.ERROR, problem)

    def _idle(self) -> None:
        self._watchdog.stop()
        self._yield_cores()
        if not self._ended:
            self._inbox.wait_for_post(HEALTH_INTERVAL)

    # Called from any thread

    @property
    def weight_version(self) -> str:
        return self._group.version

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._group.infos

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
        self._inbox.post(lambda: self._replicas.abort(requests))
        return len(requests)

    def stats(self) -> EngineStats:
        return total(status.stats for status in self.replicas())

    def replicas(self) -> list[ReplicaStatus]:
        return self._replicas.statuses()

    def check_alive(self) -> None:
        if self._ended:
            raise EngineError(self._ended)

    def check_health(self) -> None:
        self.check_alive()
        if problem := self._replicas.problem or self._missing_weights() or self._watchdog.delay():
            raise EngineError(problem)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended = self._ended or "the driver is closed"
        self._inbox.wake()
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
