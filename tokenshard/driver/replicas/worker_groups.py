"""The workers of all replicas as one group, for weight updates and sleep.

Each operation gives every replica a job, and is a generator that the engine's loop advances until
the jobs have ended. So a replica stops only for its own job, and never waits for one that hangs.
The caller starts one operation at a time, and only while no replica is being rebuilt.
"""

import functools
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from tokenshard.api.errors import EngineError, WeightUpdateError, WorkerError
from tokenshard.collectives import broadcast
from tokenshard.driver.replicas.host import ReplicaHost, run_on_thread
from tokenshard.driver.replicas.loras import LoRARegistry
from tokenshard.driver.replicas.replica import Replica, ReplicaState
from tokenshard.driver.replicas.router import ReplicaRouter
from tokenshard.driver.replicas.saved_weights import CheckpointFiles, SavedAdapter, SavedWeights
from tokenshard.driver.replicas.worker_group import WorkerGroup
from tokenshard.protocol.setup import WorkerInfo
from tokenshard.protocol.weight_transfer import Memory, WeightBroadcast
from tokenshard.workers.maintenance import Maintenance

T = TypeVar("T")
Operation = Generator[None, None, T]  # It yields whenever it has to wait.
Jobs = dict[Replica, Future[None]]

UPDATE = "a weight update"


def until(condition: Callable[[], object]) -> Operation[None]:
    while not condition():
        yield


def ended(jobs: Jobs) -> Operation[None]:
    """Wait for the jobs. A replica that fails in its job is rebuilt, so that is no error here."""
    yield from until(lambda: all(job.done() for job in jobs.values()))


class WorkerGroups:
    def __init__(
        self,
        replicas: list[Replica],
        host: ReplicaHost,
        router: ReplicaRouter,
        wake: Callable[[], None],
        is_dummy: bool,
        loras: LoRARegistry,
    ) -> None:
        self._replicas, self._host, self._router, self._wake = replicas, host, router, wake
        self.version, self.loras = "default", loras
        self._is_dummy = is_dummy  # until the first update
        self.random_tensors: frozenset[str] = frozenset()  # Dummy ones that updates have left.

    @property
    def has_weights(self) -> bool:
        """A model that is partly real and partly random does not count."""
        return not self.random_tensors and any(group.has_weights for group in self._groups())

    @property
    def is_asleep(self) -> bool:
        return any(group.asleep for group in self._groups())

    @property
    def is_rebuilding(self) -> bool:
        return any(replica.state is ReplicaState.REBUILDING for replica in self._replicas)

    @property
    def infos(self) -> list[WorkerInfo]:
        return [info for group in self._groups() for info in group.infos]

    @property
    def reloads(self) -> list[int]:
        """How often each replica's ranks have lost what was staged."""
        return [replica.workers.reloads for replica in self._replicas]

    def check_not_reloaded(self, since: list[int]) -> None:
        for replica, reloads in zip(self._replicas, since, strict=True):
            if replica.workers.reloads != reloads:
                raise WeightUpdateError(
                    f"the workers were reloaded during the update ({replica.workers.reload_cause}"
                    "); send it again"
                )

    def set_version(self, version: str) -> None:
        """Each replica takes it up when it next resumes."""
        self.version = version
        self.loras.set_version(version)

    def spare_for(self, replica: Replica) -> SavedWeights | None:
        """The saved weights of a replica on another node."""
        others = (r for r in self._replicas if r.is_serving and _node(r) != _node(replica))
        return next((other.workers.saved for other in others), None)

    def drain(self, name: str, forget_cache: bool = False) -> Jobs:
        """Once these jobs have ended, every request has all the tokens that were made before."""
        jobs = self._queue(name, None)
        if forget_cache:
            self._forget_cache()
        return jobs

    # Weight updates

    def stage(self, method: Callable[..., str | None], *args: object) -> Operation[None]:
        call = self._host.share((method, *args))
        yield from self._in_update(self._queue(UPDATE, lambda group: group.stage(*call)))

    def stage_broadcast(self, source: WeightBroadcast) -> Operation[None]:
        init, groups = source.init_info, self._groups()
        ranks, receivers = sum(len(group.infos) for group in groups), init.world_size - 1
        call_off = functools.partial(broadcast.call_off, init, source.update_info)
        if ranks > receivers:
            message = f"{ranks} ranks do not fit among the {receivers} receivers of this broadcast"
            raise WeightUpdateError(message)
        is_for_every_replica = receivers == len(self._replicas) * len(groups[0].infos)
        if is_for_every_replica and ranks < receivers:
            yield from self._off_thread(call_off)
            raise WeightUpdateError(
                f"the sender waits for {receivers} receivers, but a replica has been given up; "
                f"make a new one for the {ranks} ranks that are left"
            )
        reloads = self.reloads
        jobs = self._queue(UPDATE, lambda group: group.stage(Maintenance.stage_broadcast, source))
        yield from until(lambda: _errors(jobs) or all(job.done() for job in jobs.values()))
        if not all(job.done() for job in jobs.values()):
            # The other replicas would wait for the failed one's ranks until they time out.
            yield from self._off_thread(call_off)
        yield from self._in_update(jobs, reloads)

    def discard_staged(self) -> Operation[None]:
        """This may run during a rebuild, since new ranks hold nothing staged."""
        yield from _unless_refused(self._queue(UPDATE, WorkerGroup.discard_staged))

    def commit(
        self, version: str, files: CheckpointFiles | None, keeps_state: bool
    ) -> Operation[None]:
        """Two phases. A failure in the first changes nothing, and the second cannot be undone.

        With `keeps_state`, running sequences go on from the state that the old weights computed.
        """
        # Every replica holds the same slices, so one backup serves all those on a node.
        keepers = {_node(replica): replica.workers for replica in reversed(self._up())}
        saved: dict[WorkerGroup, SavedWeights] = {}
        left_random: set[str] = set()
        rescaled: set[WorkerGroup] = set()  # Their cached codes would be read with other scales.

        def prepare(group: WorkerGroup) -> None:
            group.check_staged()
            if keeps_state and group.changes_cache_scales():
                rescaled.add(group)
            if random := group.tensor_names() if self._is_dummy else self.random_tensors:
                left_random.update(random - group.staged_names())
            if group in keepers.values():
                saved[group] = group.save_staged(files)

        yield from self._in_update(self._queue(UPDATE, prepare))
        self.set_version(version)
        self._is_dummy, self.random_tensors = False, frozenset(left_random)
        for replica in self._up():  # A replica that fails from here on gets the new weights.
            replica.workers.note_committed(saved[keepers[_node(replica)]])
        reloads = self.reloads
        jobs = self._queue(UPDATE, WorkerGroup.serve_staged)
        self._forget_cache(keeps_state and not rescaled)
        yield from _unless_refused(jobs)
        # The caller may generate next, so some replica must serve the weights by then.
        yield from until(lambda: self._is_serving() or not self.is_rebuilding)
        if self.reloads != reloads and not self._is_serving():
            raise EngineError(
                f"the workers failed as they committed version {version!r}, and its backup is "
                "lost too; no weights serve until an update has every tensor"
            )

    def commit_adapter(
        self, config: Mapping[str, Any], register: Callable[[str], None], keeps_state: bool
    ) -> Operation[None]:
        """Like `commit`. Between the phases, `register` gets the digest, to put it in `loras`."""
        keepers = {_node(replica): replica.workers for replica in reversed(self._up())}
        saved: dict[WorkerGroup, SavedAdapter] = {}
        digests: set[str] = set()

        def prepare(group: WorkerGroup) -> None:
            group.check_staged()
            if group in keepers.values():
                digests.add(group.staged_digest())
                saved[group] = group.save_staged_adapter(config)

        yield from self._in_update(self._queue(UPDATE, prepare))
        (digest,) = digests
        register(digest)
        for replica in self._up():
            new = {digest: saved[keepers[_node(replica)]]}
            replica.workers.note_adapters(self._adapter_digests(), new)
        jobs = self._queue(UPDATE, lambda group: group.serve_adapters(digest))
        for replica in jobs:
            replica.set_loras(self.loras.by_id, keeps_state)
        yield from _unless_refused(jobs)

    def drop_adapters(self) -> Operation[None]:
        """Free those that are no longer in `loras`."""
        for replica in self._up():
            replica.workers.note_adapters(self._adapter_digests(), {})
        yield from _unless_refused(self._queue(UPDATE, lambda group: group.serve_adapters(None)))

    def _adapter_digests(self) -> set[str]:
        return {lora.digest for lora in self.loras.by_id.values()}

    # Sleep

    def sleep(self, keep_weights: bool) -> Operation[None]:
        for group in self._groups():
            group.note_asleep(keep_weights)
        jobs = self._queue("sleep", lambda group: group.sleep(keep_weights))
        self._forget_cache()
        yield from _unless_refused(jobs)
        # The peers of a rank that has died hold their memory until they are replaced.
        yield from until(lambda: not self.is_rebuilding)

    def wake(self, memories: set[Memory]) -> Operation[None]:
        """If any rank lacks the memory, all go back to sleep, and this raises EngineError."""
        for _ in range(2):  # A replica that fails is rebuilt asleep, and gets one more try.
            jobs = self._queue("wake_up", lambda group: group.wake(memories))
            yield from ended(jobs)
            if not (errors := _errors(jobs)):
                return
            yield from until(lambda: not self.is_rebuilding)
            if refusal := _refusal(errors):
                break
        else:
            replica, error = next(iter(errors.items()))
            cause = f"{replica.workers.prefix}{error}"
            refusal = EngineError(f"the workers failed twice during wake_up: {cause}")
        yield from self.sleep(keep_weights=True)
        raise refusal

    def _groups(self) -> list[WorkerGroup]:
        return [r.workers for r in self._replicas if r.state is not ReplicaState.GIVEN_UP]

    def _up(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state is ReplicaState.UP]

    def _is_serving(self) -> bool:
        return any(replica.is_serving for replica in self._replicas)

    def _queue(self, name: str, work: Callable[[WorkerGroup], None] | None) -> Jobs:
        return {r: r.queue(name, work and functools.partial(work, r.workers)) for r in self._up()}

    def _forget_cache(self, keeps_state: bool = False) -> None:
        """Call this right after `_queue`, which drains the cores."""
        for replica in self._up():
            replica.forget_cache(keeps_state)
            self._router.forget(replica.index)

    def _in_update(self, jobs: Jobs, reloads: list[int] | None = None) -> Operation[None]:
        """A replica's failure is raised before a refusal, which the failure may have caused."""
        reloads = reloads or self.reloads
        yield from ended(jobs)
        self.check_not_reloaded(since=reloads)
        yield from _unless_refused(jobs)

    def _off_thread(self, work: Callable[[], None]) -> Operation[None]:
        """Do work that may block, such as a call to the trainer, off the engine's thread."""
        outcome = run_on_thread(work)
        outcome.add_done_callback(lambda _: self._wake())
        yield from until(outcome.done)
        outcome.result()


def _unless_refused(jobs: Jobs) -> Operation[None]:
    """Wait for the jobs, and raise any error that no rebuild will mend."""
    yield from ended(jobs)
    if refusal := _refusal(_errors(jobs)):
        raise refusal


def _errors(jobs: Jobs) -> dict[Replica, BaseException]:
    return {r: error for r, job in jobs.items() if job.done() and (error := job.exception())}


def _refusal(errors: dict[Replica, BaseException]) -> BaseException | None:
    for replica, error in errors.items():
        if isinstance(error, WorkerError):
            continue
        if isinstance(error, WeightUpdateError | EngineError):
            return type(error)(f"{replica.workers.prefix}{error}")
        return error
    return None


def _node(replica: Replica) -> str:
    return replica.workers.infos[0].node
