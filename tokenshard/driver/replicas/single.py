"""An engine's only replica. Its steps run on the engine's thread, on the requests themselves."""

import time
from collections.abc import Callable

import msgspec

from tokenshard.api.errors import WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import ReplicaStatus
from tokenshard.driver.control.inbox import HEALTH_INTERVAL, Watchdog
from tokenshard.driver.control.worker_group import WorkerGroup
from tokenshard.driver.profile import Profile
from tokenshard.driver.replicas.base import Replica
from tokenshard.driver.requests.request import Request
from tokenshard.driver.stepper import Stepper
from tokenshard.protocol.grammars import Vocabulary
from tokenshard.protocol.setup import WorkerSetup


class SingleReplica(Replica):
    def __init__(
        self,
        setup: WorkerSetup,
        workers: WorkerGroup,
        vocabulary: Callable[[], Vocabulary],
        watchdog: Watchdog,
        profile: Profile | None,
    ) -> None:
        super().__init__(workers, setup.config.max_restarts)
        self._watchdog = watchdog
        self._stepper = Stepper(
            setup,
            workers.executor,
            workers.num_blocks,
            vocabulary,
            profile.add if profile else None,
        )
        self.scheduler, self.requests = self._stepper.scheduler, self._stepper.requests
        self.max_tokens = self.scheduler.states.max_tokens
        self._health_check_due = 0.0

    def step(self, frozen: bool) -> bool:
        """Returns False if there is nothing left to do for now."""
        before = self._stepper.steps
        is_busy = self._stepper.step(self.workers.version, frozen)
        if self._stepper.steps > before:
            self._budget.note_healthy(steps=1)
        # By the clock, since an inbox that is never quiet must not hide a dead rank.
        if not is_busy and time.monotonic() >= self._health_check_due:
            self.workers.executor.check_health()
            self._budget.note_healthy(steps=0)
            self._health_check_due = time.monotonic() + HEALTH_INTERVAL
        return is_busy

    def drain(self) -> None:
        self._stepper.drain(self.workers.version)

    def abort(self, requests: list[Request]) -> None:
        self.requests.end(requests, FinishReason.ABORT)

    def recover(self, error: WorkerError, is_closing: Callable[[], bool]) -> None:
        """Rebuild the workers. Results are a pure function of the request, so none changes."""

        def attempt(cause: str) -> None:
            self._watchdog.start_slow_task("rebuilding the workers")
            self.workers.rebuild(cause)

        self._stepper.note_crash(error)
        self._rebuild(error, attempt, is_closing)
        self.problem = None

    def statuses(self) -> list[ReplicaStatus]:
        stats = msgspec.structs.replace(self._stepper.stats(), restarts=self._restarts)
        return [ReplicaStatus(replica=0, problem=self.problem, stats=stats)]
