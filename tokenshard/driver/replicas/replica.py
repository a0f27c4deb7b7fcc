"""One copy of the model: a group of workers, the core that steps them, and its requests.

Work that needs the workers to itself, such as staging weights or a rebuild, is a job. A replica
drains its core, runs its jobs in order and then resumes, whatever the other replicas are doing.
"""

import contextlib
import enum
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenshard.api.errors import ConfigError, EngineError, WorkerError
from tokenshard.api.stats import EngineStats, counters, total
from tokenshard.driver.replicas.core_client import CoreClient
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.driver.replicas.loras import LoadedLoRA
from tokenshard.driver.replicas.saved_weights import SavedWeights
from tokenshard.driver.replicas.worker_group import WorkerGroup
from tokenshard.driver.requests.request import Request
from tokenshard.protocol.core import CoreOutputs
from tokenshard.protocol.grammars import Vocabulary
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.core import EngineCore

logger = logging.getLogger(__name__)

# `max_restarts` bounds a run of failures, and not all those of a server's long life. Workers that
# last for either of these have shown that the failures before were no pattern.
FORGIVE_AFTER_STEPS = 200
FORGIVE_AFTER_SECONDS = 60.0


class ReplicaState(enum.Enum):
    UP = enum.auto()
    REBUILDING = enum.auto()
    GIVEN_UP = enum.auto()


@dataclass(frozen=True)
class EngineHooks:
    """What replicas need from the engine above them."""

    wake: Callable[[], None]  # Any thread calls this when there is work for the engine's thread.
    on_job: Callable[[str], None]  # The engine's thread calls this with the name of a job.
    vocabulary: Callable[[], Vocabulary]


@dataclass
class _Job:
    name: str
    work: Callable[[], object] | None
    drain: int  # The job waits until the core has carried out this many drains.
    outcome: Future[None] = field(default_factory=Future)
    running: Future[object] | None = None
    started: float = 0.0


class Replica:
    """It belongs to the engine's thread, except that the host may run a job on another."""

    def __init__(self, setup: WorkerSetup, host: ReplicaHost, hooks: EngineHooks) -> None:
        """Starts replica `setup.replica`, and waits for it."""
        self._setup, self._host, self._hooks = setup, host, hooks
        self.index = setup.replica
        self.requests: dict[int, Request] = {}  # by the id that the core knows
        self.load = 0  # the unfinished choices of those requests
        self._ids: dict[Request, int] = {}
        self._new_ids = itertools.count()
        self._jobs: deque[_Job] = deque()
        self._job: _Job | None = None  # that is running
        self._restarts_left = setup.config.max_restarts
        self._earlier_stats = EngineStats()  # of the cores that were thrown away
        self._stats_lock = threading.Lock()
        with contextlib.ExitStack() as undo:
            self._core = undo.enter_context(contextlib.closing(self._open_core()))
            self.workers = WorkerGroup(setup, host.start_executor)
            undo.callback(self.workers.executor.close)
            self._core.start(setup, self.workers.executor, self.workers.num_blocks)
            undo.pop_all()
        self._come_up()

    def _open_core(self) -> CoreClient:
        return self._host.open_core(self.index, self._hooks.wake)

    def _come_up(self) -> None:
        """A new core is drained, and has been sent nothing."""
        self._is_drained, self._drains_sent, self._drains_done = True, 0, 0
        self._has_vocabulary = self.is_recomputing = False
        self._versions: dict[int | None, str] = {}  # by a request's `lora_id`
        self._up_since = time.monotonic()
        self.state = ReplicaState.UP
        self.problem: str | None = None  # why it is not up

    @property
    def is_serving(self) -> bool:
        return self.state is ReplicaState.UP and self.workers.has_weights

    # Requests

    def add(self, request: Request, report_every: int) -> None:
        if request.settings.grammar and not self._has_vocabulary:
            self._core.send(EngineCore.set_vocabulary, self._hooks.vocabulary())
            self._has_vocabulary = True
        core_id = self._ids[request] = next(self._new_ids)
        self.requests[core_id] = request
        self.load += request.progress.unfinished
        self._core.send(EngineCore.add, request.for_core(core_id, report_every))

    def abort(self, request: Request) -> None:
        """The request ends once the core has reported the tokens that it still holds."""
        self._core.send(EngineCore.finish, self._ids[request])

    def remove(self, request: Request) -> None:
        """Whatever the core reports of the request from now on is dropped."""
        if not request.finished and self.state is ReplicaState.UP:
            self.abort(request)
        del self.requests[self._ids.pop(request)]
        self.load -= request.progress.unfinished

    def receive(
        self, frozen: bool, version: str, loras: Mapping[int, LoadedLoRA]
    ) -> CoreOutputs | None:
        """Let the core run if nothing holds it back, and take its next outputs."""
        if self.state is not ReplicaState.UP or self._job:
            return None
        may_run = not (frozen or self._jobs) and self.workers.ready
        if may_run and self._is_drained:
            # Versions change only while the core is drained, so these are those of every output.
            self._versions = {None: version} | {key: lora.version for key, lora in loras.items()}
            self._is_drained = False
            if loras:
                self.set_loras(loras)
            self._core.send(EngineCore.resume)
        elif not (may_run or self._is_drained):
            self._drain()
        if (outputs := self._core.receive()) and not outputs.crash:
            self._drains_done, self.is_recomputing = outputs.drains, outputs.is_recomputing
            lasted = time.monotonic() - self._up_since
            if outputs.stats.steps >= FORGIVE_AFTER_STEPS or lasted >= FORGIVE_AFTER_SECONDS:
                self._restarts_left = self._setup.config.max_restarts
        return outputs

    def apply(self, outputs: CoreOutputs) -> list[Request]:
        """Write a core's outputs to their requests. Returns the requests that have changed."""
        changed: dict[Request, None] = {}
        for prompt in outputs.prompts:
            if request := self.requests.get(prompt.request_id):
                request.set_prompt_outputs(prompt)
        for output in outputs.choices:
            if not (request := self.requests.get(output.request_id)):
                continue
            changed[request], request.last_step = None, outputs.stats.steps
            before = request.progress.unfinished
            # A request that was aborted before the core resumed has neither version nor tokens.
            request.append(output, self._versions.get(request.lora_id, ""))
            if ended := before - request.progress.unfinished:
                self.load -= ended
                # The core does not know of a stop string, or of outputs past their limit.
                if ended > 1 or not output.finish_reason:
                    choices = None if request.finished else [output.index]
                    self._core.send(EngineCore.finish, output.request_id, choices)
        return list(changed)

    # Jobs

    def queue(self, name: str, work: Callable[[], object] | None = None) -> Future[None]:
        """Drain the core, and then do `work`. If the replica fails first, so does the future."""
        self._drain()
        self._jobs.append(job := _Job(name, work, self._drains_sent))
        return job.outcome

    def forget_cache(self, keeps_state: bool) -> None:
        """Like `set_loras`, this needs a core that is drained, as it is after `queue`."""
        self._core.send(EngineCore.forget_cache, keeps_state)

    def set_loras(self, loras: Mapping[int, LoadedLoRA], keeps_state: bool = False) -> None:
        digests = {key: lora.digest for key, lora in loras.items()}
        self._core.send(EngineCore.set_loras, digests, keeps_state)

    def run_jobs(self) -> bool:
        """Start and end the jobs that are ready for it. Returns whether any has ended.

        Raises WorkerError if the workers failed in one.
        """
        has_ended = False
        while job := self._job or self._start_job():
            if job.running and not job.running.done():
                break
            self._job, has_ended = None, True
            error = job.running.exception() if job.running else None
            if self.state is ReplicaState.REBUILDING:
                self._end_rebuild(error)
            elif error is None:
                job.outcome.set_result(None)
            else:
                job.outcome.set_exception(error)
                if isinstance(error, WorkerError):
                    raise error
        return has_ended

    def _start_job(self) -> _Job | None:
        if not self._jobs or self._jobs[0].drain > self._drains_done:
            return None
        job = self._jobs.popleft()
        job.started, self._job = time.monotonic(), job
        if job.work:
            self._hooks.on_job(job.name)
            job.running = self._host.run(job.work)
            job.running.add_done_callback(lambda _: self._hooks.wake())
        return job

    def _drain(self) -> None:
        self._is_drained, self._drains_sent = True, self._drains_sent + 1
        self._core.send(EngineCore.drain)

    # Failure

    def fail(self, error: WorkerError, spare: SavedWeights | None) -> None:
        """Throw the core away and queue a rebuild, or give up if no restart is left.

        `spare` is another replica's copy of the weights, in case this one's is gone.
        """
        while self._jobs:
            self._jobs.popleft().outcome.set_exception(error)
        if self.state is ReplicaState.UP:  # A rebuild's further attempts lose nothing more.
            self.workers.note_reload(str(error))
        if not self._restarts_left:
            limit = self._setup.config.max_restarts
            self._give_up(f"{error} (max_restarts={limit} are used up)")
            return
        self._restarts_left -= 1
        problem = f"rebuilding {self.workers.name}: {error}"
        self._go_down(ReplicaState.REBUILDING, problem, restarts=1)
        logger.warning("\n".join([problem, *getattr(error, "__notes__", ())]))

        def rebuild() -> None:
            self._core.close()
            self._core = self._open_core()
            try:
                self.workers.rebuild(spare)
                self._core.start(self._setup, self.workers.executor, self.workers.num_blocks)
            except ConfigError as lack:  # A cluster that has lost a node may get another.
                raise WorkerError(str(lack)) from lack

        self._jobs.append(_Job("rebuilding the workers", rebuild, drain=0))

    def _end_rebuild(self, error: BaseException | None) -> None:
        if error is None:
            self._come_up()
        elif isinstance(error, EngineError) and not isinstance(error, WorkerError):
            self._give_up(str(error))
        else:
            raise error

    def _go_down(self, state: ReplicaState, problem: str, restarts: int = 0) -> None:
        with self._stats_lock:
            ended = [counters(self._core.stats())] if self.state is ReplicaState.UP else []
            counted = [self._earlier_stats, *ended, EngineStats(restarts=restarts)]
            self._earlier_stats, self.problem, self.state = total(counted), problem, state

    def _give_up(self, cause: str) -> None:
        self._go_down(ReplicaState.GIVEN_UP, f"gave up {self.workers.name}: {cause}")
        logger.error(self.problem)
        self._jobs.append(_Job("ending the workers", self._end_processes, drain=0))

    def _end_processes(self) -> None:
        try:
            self._core.close()
        finally:
            self.workers.executor.close()

    def close(self) -> None:
        """Waits for a job that is running. Safe to call again."""
        if self._job and self._job.running:
            self._job.running.exception()
        self._end_processes()

    # Called from any thread

    def stats(self) -> EngineStats:
        with self._stats_lock:
            is_up = self.state is ReplicaState.UP
            own = self._core.stats() if is_up else EngineStats(kv_blocks=self.workers.num_blocks)
            return total([self._earlier_stats, own])

    def delay(self) -> tuple[str, float]:
        """What the replica is busy with, and for how many seconds it has not been heard from."""
        if job := self._job:
            return job.name, time.monotonic() - job.started
        return "a step", self._core.silence()
