"""The driver's loop, on a thread of its own. Other threads reach it through its inbox."""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, EngineError, InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats, ReplicaStatus, total
from tokenshard.driver.admission import Admission
from tokenshard.driver.control import arguments
from tokenshard.driver.control.inbox import POLL_INTERVAL, Inbox, Watchdog
from tokenshard.driver.control.loras import LoRAControls
from tokenshard.driver.control.pause import Controls
from tokenshard.driver.control.updates import Updates
from tokenshard.driver.openmp import disband_team
from tokenshard.driver.profile import Profile
from tokenshard.driver.replicas.host import open_host
from tokenshard.driver.replicas.pool import ReplicaPool
from tokenshard.driver.replicas.replica import EngineHooks
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.driver.requests.open_requests import Watcher
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup.settings import ServedModel, prepare
from tokenshard.executors.placement import Placement
from tokenshard.protocol.setup import WorkerInfo
from tokenshard.scheduler.core import HEALTH_INTERVAL

logger = logging.getLogger(__name__)


class Engine:
    """Internal. `Driver`, the command line and the server all run their requests on this.

    They check requests with `admission`, pause and sleep with `controls`, replace weights with
    `updates`, and load adapters with `loras`. The `pool` of replicas is the engine's thread's.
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
        hooks = EngineHooks(
            wake=inbox.wake,
            on_job=self._watchdog.start_slow_task,
            vocabulary=lambda: self.admission.grammars.vocabulary,
        )
        with contextlib.ExitStack() as stack:
            profile = None
            if config.profile:
                profile = stack.enter_context(contextlib.closing(Profile(config.profile, config)))
            pool = ReplicaPool(self.model.setup, open_host(config, placement), hooks, profile)
            self.pool = stack.enter_context(contextlib.closing(pool))
            self.admission = Admission(self.model, pool.max_tokens, pool.loras)
            stack.callback(self.admission.grammars.close)
            self._teardown = stack.pop_all()

        self._requests = pool.requests
        self.controls = Controls(config, inbox, pool)
        self.updates = Updates(self.model, inbox, pool, self.controls)
        self.loras = LoRAControls(config, inbox, pool, self.controls, self.updates)
        self._is_inline = self.workers[0].pid == os.getpid()
        self._yield_cores()
        self._thread.start()
        atexit.register(self.close)  # after Ray's own exit hook, so that it runs before it
        try:
            self.loras.load_configured()
        except BaseException:
            self.close()
            raise

    # The engine's thread

    def _run(self) -> None:
        reason, message = FinishReason.ABORT, None
        try:
            while not self._ended:
                self._watchdog.start_step()
                has_ended_a_call = self._inbox.serve()
                if problem := self._missing_weights():
                    self.pool.end(self._requests.find(), FinishReason.ERROR, problem)
                if not self.pool.step(self.controls.is_frozen) and not has_ended_a_call:
                    self._idle()
            self.pool.abort_all_and_wait()
        except Exception as error:
            reason, message = FinishReason.ERROR, f"the engine has failed: {error}"
            logger.error(message, exc_info=not isinstance(error, EngineError | ConfigError))
        finally:
            self._ended = message or self._ended or "the engine has failed"
            self._inbox.close(self._ended)
            self._requests.end_all(reason, message)
            self._watchdog.start_slow_task("ending the workers")
            self._teardown.close()

    def _idle(self) -> None:
        self._watchdog.stop()
        self._yield_cores()
        if not self._ended:
            self._inbox.wait_for_post(HEALTH_INTERVAL)

    # Called from any thread

    @property
    def weight_version(self) -> str:
        return self.pool.workers.version

    @property
    def workers(self) -> list[WorkerInfo]:
        return self.pool.workers.infos

    def submit(
        self, requests: list[Request], watchers: Mapping[Request, Watcher] | None = None
    ) -> list[RequestHandle]:
        """Queue admitted requests, all or none. Those with the same prompt share its prefill."""
        self._yield_cores()
        self._requests.add(requests, watchers or {}, lambda: self._check_accepting(requests))
        self._inbox.post(lambda: self.pool.add(requests))
        return [RequestHandle(request, self.abort) for request in requests]

    def abort(self, request_ids: object = None) -> int:
        """Takes what `Driver.abort` does. The requests end before the next step."""
        ids = None if request_ids is None else arguments.request_ids(request_ids)
        requests = self._requests.find(ids)
        self._inbox.post(lambda: self.pool.abort(requests))
        return len(requests)

    def fail(self, request: Request, error: str) -> None:
        """End a request with this error, before the next step."""
        self._inbox.post(lambda: self.pool.end([request], FinishReason.ERROR, error))

    def stats(self) -> EngineStats:
        return total(status.stats for status in self.replicas())

    def replicas(self) -> list[ReplicaStatus]:
        return self.pool.statuses()

    def check_alive(self) -> None:
        if self._ended:
            raise EngineError(self._ended)

    def check_health(self) -> None:
        self.check_alive()
        if problem := self.pool.problem or self._missing_weights() or self._watchdog.delay():
            raise EngineError(problem)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended = self._ended or "the driver is closed"
        self.pool.is_closing = True
        self._inbox.wake()
        while self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(POLL_INTERVAL)
            if self._thread.is_alive() and (problem := self._watchdog.hang()):
                logger.error("closing without the workers: %s", problem)
                self._requests.end_all(FinishReason.ERROR, problem)
                return

    def _check_accepting(self, requests: list[Request]) -> None:
        if problem := self._ended or self.controls.refusal() or self._missing_weights():
            raise EngineError(problem)
        for lora_id in {request.lora_id for request in requests}:
            if lora_id is not None and not self.pool.loras.is_named(lora_id):
                raise InvalidRequestError("the request's adapter has just been unloaded", "lora")

    def _missing_weights(self) -> str | None:
        """A paused or sleeping engine lacks nothing yet: an update may come before it goes on."""
        if self.pool.workers.has_weights or self.controls.is_paused or self.controls.is_sleeping:
            return None
        if random := sorted(self.pool.workers.random_tensors):
            more = f" and {len(random) - 3} more" if len(random) > 3 else ""
            return (
                f"no update has replaced the dummy weights of {', '.join(random[:3])}{more}; "
                "send those too, with the buffers and frozen tensors of state_dict()"
            )
        return (
            f"the engine needs its weights again: the workers no longer hold version "
            f"{self.pool.workers.version!r}, and no unchanged folder does; update the weights"
        )

    def _yield_cores(self) -> None:
        """An inline rank shares the process's cores with the threads that call the engine."""
        if self._is_inline:
            disband_team()
