"""Routes requests to replicas, applies their outputs, and moves requests when a replica fails.

Only the engine's thread calls this, and so only that thread writes to a request.
"""

import contextlib
import functools
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, wait

import msgspec

from tokenshard.api.config import LoadFormat
from tokenshard.api.errors import EngineError, WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import ReplicaStatus
from tokenshard.driver.profile import Profile
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.driver.replicas.loras import LoRARegistry
from tokenshard.driver.replicas.replica import EngineHooks, Replica, ReplicaState
from tokenshard.driver.replicas.router import ReplicaRouter
from tokenshard.driver.replicas.suspects import Suspects
from tokenshard.driver.replicas.worker_group import check_platforms
from tokenshard.driver.replicas.worker_groups import WorkerGroups
from tokenshard.driver.requests.open_requests import OpenRequests
from tokenshard.driver.requests.request import Request
from tokenshard.protocol.core import Crash
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.timing import Stages, Stopwatch
from tokenshard.scheduler.cache.manager import StateManager

logger = logging.getLogger(__name__)

# Both in seconds. A replica that hangs is only rebuilt at `step_timeout`, which is far longer.
ABORT_WAIT = 2.0  # for the tokens that a core still holds of an aborted request
PASS_OVER_AFTER = 5.0  # of silence, after which new requests go to the other replicas


class ReplicaPool:
    def __init__(
        self, setup: WorkerSetup, host: ReplicaHost, hooks: EngineHooks, profile: Profile | None
    ) -> None:
        """Takes over `host`."""
        self._config, self._host, self._profile = setup.config, host, profile
        self.replicas = _start_replicas(setup, host, hooks)
        num_blocks = [replica.workers.num_blocks for replica in self.replicas]
        # Any request must fit any replica, since it may have to move.
        self.max_tokens = StateManager(setup, min(num_blocks)).max_tokens
        self._router, self._suspects = ReplicaRouter(setup.config, num_blocks), Suspects()
        is_dummy = setup.config.load_format is LoadFormat.DUMMY
        self.loras = LoRARegistry(setup.config.enable_lora)
        self.workers = WorkerGroups(
            self.replicas, host, self._router, hooks.wake, is_dummy, self.loras
        )
        self.requests = OpenRequests()
        self.is_closing = False  # Any thread may set this, and then no rebuild is begun.
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # for a replica
        self._waiting_sequences = 0
        self._placed: dict[Request, Replica] = {}
        self._aborted: dict[Request, float] = {}  # with the time until which their tokens may come

    def step(self, frozen: bool) -> bool:
        """One round of the engine's loop. Returns False if the loop may sleep until it is woken.

        Raises EngineError once every replica has been given up.
        """
        if self._aborted:
            self._end_overdue_aborts()
        if self._suspects.isolated:
            self._try_suspects()
        if self._waiting and not frozen:
            self._route()
        is_busy = False
        for replica in self.replicas:
            is_busy |= self._receive(replica, frozen)
            is_busy |= self._run_jobs(replica)
        if all(replica.state is ReplicaState.GIVEN_UP for replica in self.replicas):
            raise EngineError(self.problem)
        return is_busy

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.finished:
                self._waiting[request] = None
                self._waiting_sequences += request.progress.unfinished

    def abort(self, requests: Iterable[Request], waits_for_cores: bool = False) -> None:
        """A request that is on a replica ends once its core has reported its last tokens.

        Without `waits_for_cores`, a core that is slow to report them is given `ABORT_WAIT`.
        """
        deadline = math.inf if waits_for_cores else time.monotonic() + ABORT_WAIT
        for request in requests:
            if replica := self._placed.get(request):
                replica.abort(request)
                self._aborted.setdefault(request, deadline)
            else:
                self.end([request], FinishReason.ABORT)

    def end(self, requests: list[Request], reason: FinishReason, error: str | None = None) -> None:
        """End requests at once, with the tokens that they have."""
        for request in requests:
            self._withdraw(request)
            request.end(reason, error)
        self._publish(requests)

    def forget_unloaded_loras(self) -> None:
        """Let go of the adapters that have neither a name nor an open request."""
        self.loras.drop_unnamed({request.lora_id for request in self.requests.find()})

    def abort_all_and_wait(self) -> None:
        self.abort(self.requests.find())
        while self._aborted:
            for replica in {self._placed[request] for request in self._aborted}:
                if not self._receive(replica, frozen=False):
                    time.sleep(0.001)
            self._end_overdue_aborts()

    @property
    def is_recomputing(self) -> bool:
        """Whether some sequence has gained no token since the cache was last forgotten."""
        return any(replica.is_serving and replica.is_recomputing for replica in self.replicas)

    def close(self) -> None:
        """This may run as the interpreter exits, when no thread can be started any more."""
        with contextlib.closing(self._host), contextlib.ExitStack() as stack:
            for replica in self.replicas:
                stack.callback(replica.close)

    # Called from any thread

    def statuses(self) -> list[ReplicaStatus]:
        """The sequences that wait for a replica count in equal shares."""
        available = self._available()
        statuses = [
            ReplicaStatus(replica=r.index, problem=self._problem(r, available), stats=r.stats())
            for r in self.replicas
        ]
        share, rest = divmod(self._waiting_sequences, len(statuses))
        for status in statuses:
            status.stats.waiting += share + (status.replica < rest)
        for request, replica in list(self._suspects.isolated.items()):
            if request not in self._placed:
                statuses[replica].stats.waiting += request.progress.unfinished
        return statuses

    @property
    def problem(self) -> str | None:
        """Why no replica can run a step, if none can."""
        available = self._available()
        problems = [self._problem(replica, available) for replica in self.replicas]
        return "; ".join(filter(None, problems)) if all(problems) else None

    def _problem(self, replica: Replica, available: list[Replica]) -> str | None:
        if problem := replica.problem:
            return problem
        task, seconds = replica.delay()
        is_passed_over = replica.is_serving and replica not in available
        if is_passed_over or seconds > self._config.step_timeout:
            return f"replica {replica.index} has been held up by {task} for {seconds:.0f} s"
        if self.workers.has_weights and not replica.workers.has_weights:
            return f"replica {replica.index} has lost its weights; update all of them"
        return None

    def _available(self) -> list[Replica]:
        """The replicas that take new requests. If all are slow, none is passed over."""
        serving = [replica for replica in self.replicas if replica.is_serving]
        return [replica for replica in serving if replica.delay()[1] < PASS_OVER_AFTER] or serving

    # Routing and outputs

    def _route(self) -> None:
        reserved = set(self._suspects.isolated.values())
        loads = {r.index: r.load for r in self._available() if r.index not in reserved}
        while self._waiting:
            request = next(iter(self._waiting))
            if (index := self._router.choose(request, loads)) is None:
                return
            self._withdraw(request)
            self._place(request, self.replicas[index], request.report_every)
            loads[index] = self.replicas[index].load

    def _place(self, request: Request, replica: Replica, report_every: int) -> None:
        lora = None if request.lora_id is None else self.loras.by_id[request.lora_id]
        if lora and lora.digest not in replica.workers.adapters:
            cause = "the workers have lost this request's adapter, and its backup; load it again"
            self.end([request], FinishReason.ERROR, cause)
            return
        self._placed[request] = replica
        replica.add(request, report_every)

    def _withdraw(self, request: Request) -> None:
        """Take a request off its replica, or out of the queue."""
        self._aborted.pop(request, None)
        if replica := self._placed.pop(request, None):
            replica.remove(request)
        elif request in self._waiting:
            del self._waiting[request]
            self._waiting_sequences -= request.progress.unfinished

    def _requeue(self, request: Request) -> None:
        """Results are a pure function of the request, so any replica may go on with it."""
        self._withdraw(request)
        self.add([request])
        self._waiting.move_to_end(request, last=False)

    def _receive(self, replica: Replica, frozen: bool) -> bool:
        if (outputs := replica.receive(frozen, self.workers.version, self.loras.by_id)) is None:
            return False
        watch = Stopwatch()
        self._publish(replica.apply(outputs))
        if self._profile:
            if outputs.choices:
                watch.record("publish")
            own = Stages(watch.timings, None, len(outputs.choices), 0)
            self._profile.add(replica.index, outputs.stages, own)
        if outputs.crash:
            self._fail(replica, outputs.crash)
        return True

    def _publish(self, changed: list[Request]) -> None:
        for request in changed:
            if request.finished:
                self._withdraw(request)
                self._suspects.forget(request)
        self.requests.publish(changed)

    def _end_overdue_aborts(self) -> None:
        now = time.monotonic()
        self.end([r for r, until in self._aborted.items() if now > until], FinishReason.ABORT)

    # Failure

    def _run_jobs(self, replica: Replica) -> bool:
        has_failed = False
        while not self.is_closing:
            try:
                return replica.run_jobs() or has_failed
            except WorkerError as error:
                self._fail(replica, Crash(error, request_ids=[]))
                has_failed = True
        return False

    def _fail(self, replica: Replica, crash: Crash) -> None:
        """Have the replica rebuilt, and find its requests another place meanwhile."""
        replica.fail(crash.error, self.workers.spare_for(replica))
        self._router.forget(replica.index)
        self.end([r for r in replica.requests.values() if r in self._aborted], FinishReason.ABORT)
        lost_core = crash.request_ids is None
        ids = list(replica.requests) if crash.request_ids is None else crash.request_ids
        present = [request for each in ids if (request := replica.requests.get(each))]
        if culprit := self._suspects.note_crash(replica.index, present, lost_core):
            cause = f"this request brings the workers down even when it runs alone: {crash.error}"
            self.end([culprit], FinishReason.ERROR, cause)
        for request in reversed(list(replica.requests.values())):
            if request in self._suspects.isolated:
                self._withdraw(request)
            else:
                self._requeue(request)

    def _try_suspects(self) -> None:
        """Each replica runs its isolated requests alone and in turn, until they are cleared."""
        for replica in self.replicas:
            while replica.state is not ReplicaState.REBUILDING and (
                suspect := self._suspects.next_on(replica.index)
            ):
                if replica.state is ReplicaState.GIVEN_UP:
                    # Moved elsewhere, the request might use up every replica in turn.
                    cause = f"this request was in several steps that failed, and {replica.problem}"
                    self.end([suspect], FinishReason.ERROR, cause)
                elif suspect in self._aborted:
                    break
                elif self._suspects.is_cleared(suspect) or not replica.is_serving:
                    del self._suspects.isolated[suspect]
                    self._requeue(suspect)
                    # The next suspect must not be blamed for a step of this one's.
                    replica.queue("trying a request alone")
                else:
                    if suspect not in self._placed:
                        # A suspect's probation is counted in tokens, so none is held back.
                        self._place(suspect, replica, report_every=1)
                    break


def _start_replicas(setup: WorkerSetup, host: ReplicaHost, hooks: EngineHooks) -> list[Replica]:
    """All of them side by side, or none."""
    started, count, starts = time.monotonic(), setup.config.data_parallel_size, []
    try:
        for index in range(count):
            own = msgspec.structs.replace(setup, replica=index)
            starts.append(host.run(functools.partial(Replica, own, host, hooks)))
        for start in wait(starts, return_when=FIRST_EXCEPTION).done:
            start.result()
        replicas = [start.result() for start in starts]
        check_platforms(setup.config, [info for r in replicas for info in r.workers.infos])
    except BaseException:
        with contextlib.closing(host):
            host.interrupt()
            for start in starts:
                if start.exception() is None:
                    start.result().close()
        raise
    ready = "the engine is" if count == 1 else f"{count} replicas are"
    logger.info("%s ready after %.1f s", ready, time.monotonic() - started)
    return replicas
