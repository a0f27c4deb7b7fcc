"""Several replicas behind one engine. This takes the scheduler's place on the engine's thread.

It places requests and takes in the replicas' reports, and has no part in their steps.
"""

import contextlib
import dataclasses
import logging
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, ThreadPoolExecutor, wait

import msgspec

from tokenshard.api.errors import EngineError, WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import ReplicaStatus
from tokenshard.driver.control.inbox import POLL_INTERVAL
from tokenshard.driver.control.open_requests import OpenRequests
from tokenshard.driver.control.worker_group import check_platforms
from tokenshard.driver.profile import Profile
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.driver.replicas.remote import RemoteReplica, State
from tokenshard.driver.replicas.router import Router
from tokenshard.driver.replicas.worker_groups import WorkerGroups
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.scheduler.cache.manager import StateManager

logger = logging.getLogger(__name__)

_ABORT_WAIT = 2.0  # seconds, so that a replica which hangs cannot hold up an abort
_MAX_LOST_SCHEDULERS = 3  # with one request, which is then taken for the cause


class ReplicaPool:
    def __init__(
        self,
        model: ServedModel,
        host: ReplicaHost,
        wake: Callable[[], None],
        profile: Profile | None,
    ) -> None:
        """Takes over `host`. `wake` may be called on any thread, when there is work for `step`."""
        self._host, self._profile = host, profile
        self.replicas = _start_replicas(model, host, wake)
        num_blocks = [replica.workers.num_blocks for replica in self.replicas]
        # Any request must fit any replica, since it may have to move.
        self.max_tokens = StateManager(model.setup, min(num_blocks)).max_tokens
        self.workers = WorkerGroups(self.replicas, host, self._fail, self._await_rebuilds)
        self.scheduler, self.requests = self, OpenRequests(self)
        self._router = Router(model.setup.config, num_blocks)
        self._unplaced: OrderedDict[Request, None] = OrderedDict()
        self._unplaced_sequences = 0
        self._placed: dict[Request, RemoteReplica] = {}
        self._aborted: dict[Request, float] = {}  # with how long their last tokens are awaited
        self._crashed: weakref.WeakSet[Request] = weakref.WeakSet()  # in a step that failed
        self._lost_schedulers: weakref.WeakKeyDictionary[Request, int] = weakref.WeakKeyDictionary()

    # What the engine's loop calls

    def step(self, frozen: bool) -> bool:
        """Returns False, since the engine's thread is woken whenever there is more to do."""
        self._take_reports()
        self._end_rebuilds()
        self._end_overdue_aborts()
        if not frozen:
            self._place()
        for replica in self._up():
            replica.set_held(frozen or not replica.workers.ready)
            replica.flush()
        return False

    def drain(self) -> None:
        """Wait until no replica has a step in flight, and every request has all its tokens."""
        for replica in self._up():
            replica.set_held(True)
        while reports := [replica.flush() for replica in self._up() if not replica.is_up_to_date]:
            wait(reports, POLL_INTERVAL, FIRST_COMPLETED)
            self._take_reports()

    def abort(self, requests: list[Request]) -> None:
        """A replica ends those of which it may hold more tokens than it has reported."""
        for request in requests:
            replica = self._placed.get(request)
            if replica and replica.state is State.UP and not request.is_streamed:
                replica.abort(request)
                self._aborted.setdefault(request, time.monotonic() + _ABORT_WAIT)
            else:
                self.requests.end([request], FinishReason.ABORT)

    def recover(self, error: WorkerError, is_closing: Callable[[], bool]) -> None:
        """The replica at fault is being rebuilt already, while the others go on."""

    def close(self) -> None:
        """This may run as the interpreter exits, when no thread can be started any more."""
        with contextlib.closing(self._host), contextlib.ExitStack() as stack:
            for replica in self.replicas:
                stack.callback(replica.close)

    # What requests and control calls need of a scheduler

    def add(self, request: Request) -> None:
        self._unplaced[request] = None
        self._unplaced_sequences += request.params.n

    def remove(self, request: Request) -> None:
        if replica := self._placed.pop(request, None):
            replica.remove(request)
        elif request in self._unplaced:
            del self._unplaced[request]
            self._unplaced_sequences -= request.params.n

    def catch_up(self, request: Request) -> None:
        """`drain` and `abort` have fetched all the tokens that there are."""

    def forget_cache(self) -> None:
        for replica in self._up():  # The others will have no cache.
            replica.recompute()
            self._router.forget(replica.index)

    @property
    def running(self) -> int:
        return sum(replica.status().stats.running for replica in self.replicas)

    def recomputing(self) -> bool:
        return any(replica.is_recomputing for replica in self._up() if replica.is_serving)

    # Called from any thread

    def statuses(self) -> list[ReplicaStatus]:
        """The sequences that wait for a replica count in equal shares."""
        statuses = [replica.status() for replica in self.replicas]
        share, rest = divmod(self._unplaced_sequences, len(statuses))
        for status in statuses:
            status.stats.waiting += share + (status.replica < rest)
        return statuses

    @property
    def problem(self) -> str | None:
        """Why no replica can run a step, if none can."""
        problems = [status.problem for status in self.statuses()]
        return "; ".join(filter(None, problems)) if all(problems) else None

    def _up(self) -> list[RemoteReplica]:
        return [replica for replica in self.replicas if replica.state is State.UP]

    def _place(self) -> None:
        loads = {replica.index: replica.load for replica in self.replicas if replica.is_serving}
        while self._unplaced:
            request = next(iter(self._unplaced))
            if (index := self._router.choose(request, loads)) is None:
                return
            self.remove(request)
            replica = self._placed[request] = self.replicas[index]
            replica.add(request)
            loads[index] = replica.load

    def _end_overdue_aborts(self) -> None:
        for request, deadline in list(self._aborted.items()):
            if request not in self._placed or time.monotonic() > deadline:
                del self._aborted[request]
                self.requests.end([request], FinishReason.ABORT)

    def _take_reports(self) -> None:
        for replica in self._up():
            try:
                report = replica.take_report()
            except WorkerError as error:
                self._blame_for_lost_scheduler(replica, error)
                self._fail(replica, error)
                continue
            if report is None:
                continue
            self.requests.publish(replica.apply(report, self.workers.version))
            if self._profile:
                for stages in report.stages:
                    self._profile.add(stages, replica.index)
            if failure := report.failure:
                present = {r for ticket in failure.tickets if (r := replica.requests.get(ticket))}
                # A request that has been in two failed steps may be their cause. It stays, so that
                # it brings down no other replica, and this one's scheduler will try it alone.
                staying = {request for request in present if request in self._crashed}
                self._crashed |= present
                self._fail(replica, failure.error, staying)

    def _blame_for_lost_scheduler(self, replica: RemoteReplica, error: WorkerError) -> None:
        for request in list(replica.requests.values()):
            count = self._lost_schedulers[request] = self._lost_schedulers.get(request, 0) + 1
            if count >= _MAX_LOST_SCHEDULERS:
                cause = (
                    f"{count} replicas lost their scheduler while they ran this request: {error}"
                )
                self.requests.end([request], FinishReason.ERROR, cause)

    def _fail(
        self, replica: RemoteReplica, error: WorkerError, staying: Collection[Request] = ()
    ) -> None:
        self._move_requests(replica, staying)
        self._router.forget(replica.index)
        self.workers.note_reload(f"{replica.workers.name}: {error}")
        replica.begin_rebuild(error, self.workers.spare_for(replica))

    def _move_requests(self, replica: RemoteReplica, staying: Collection[Request] = ()) -> None:
        """They go to the head of the queue. Results are a pure function of the request."""
        for request in reversed(list(replica.requests.values())):
            if request not in staying:
                self.remove(request)
                self.add(request)
                self._unplaced.move_to_end(request, last=False)

    def _end_rebuilds(self) -> None:
        """Raises EngineError once every replica has been given up."""
        for replica in self.replicas:
            if replica.rebuilding and replica.rebuilding.done():
                replica.end_rebuild()
                if replica.state is State.GIVEN_UP:
                    # Those that stayed are suspects, and might use up every replica in turn.
                    cause = f"this request was in two steps that failed, and {replica.problem}"
                    self.requests.end(list(replica.requests.values()), FinishReason.ERROR, cause)
                elif not replica.is_serving:
                    self._move_requests(replica)
        if all(replica.state is State.GIVEN_UP for replica in self.replicas):
            raise EngineError(self.problem)

    def _await_rebuilds(self) -> None:
        wait([replica.rebuilding for replica in self.replicas if replica.rebuilding])
        self._end_rebuilds()


def _start_replicas(
    model: ServedModel, host: ReplicaHost, wake: Callable[[], None]
) -> list[RemoteReplica]:
    """All of them side by side, or none."""
    config, started = model.setup.config, time.monotonic()
    tokenizer = model.tokenizer and model.tokenizer.without_chat()
    starts = []
    with ThreadPoolExecutor(config.data_parallel_size, "tokenshard-start") as threads:
        try:
            for index in range(config.data_parallel_size):
                setup = msgspec.structs.replace(model.setup, replica=index)
                own = dataclasses.replace(model, setup=setup, tokenizer=tokenizer)
                starts.append(threads.submit(RemoteReplica, own, host, wake))
            for start in wait(starts, return_when=FIRST_EXCEPTION).done:
                start.result()
            replicas = [start.result() for start in starts]
            check_platforms(config, [info for r in replicas for info in r.workers.infos])
        except BaseException:
            with contextlib.closing(host):
                host.interrupt()
                for start in starts:
                    if start.exception() is None:
                        start.result().close()
            raise
    logger.info("%d replicas are ready after %.1f s", len(replicas), time.monotonic() - started)
    return replicas
