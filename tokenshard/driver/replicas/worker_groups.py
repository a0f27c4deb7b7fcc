"""The workers of all replicas as one group, for weight updates and sleep.

Each method runs on the engine's thread while every scheduler is held, and calls the replicas side
by side. A replica that fails in it is rebuilt, and the others are left as they are.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed

from tokenshard.api.errors import EngineError, WeightUpdateError, WorkerError
from tokenshard.collectives import broadcast
from tokenshard.driver.control.saved_weights import CheckpointFiles, SavedWeights
from tokenshard.driver.control.worker_group import WorkerGroup, check_room
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.driver.replicas.remote import RemoteReplica, State
from tokenshard.protocol.setup import WorkerInfo
from tokenshard.protocol.weight_transfer import Memory, WeightBroadcast

Errors = dict[RemoteReplica, BaseException]


class WorkerGroups:
    def __init__(
        self,
        replicas: list[RemoteReplica],
        host: ReplicaHost,
        fail: Callable[[RemoteReplica, WorkerError], None],
        await_rebuilds: Callable[[], None],
    ) -> None:
        self._replicas, self._host = replicas, host
        self._fail, self._await_rebuilds = fail, await_rebuilds
        self.version = "default"
        self.asleep: set[Memory] = set()
        self.reloads = 0  # each time, some ranks lose what was staged
        self.reload_cause = ""

    @property
    def has_weights(self) -> bool:
        return any(group.has_weights for group in self._groups())

    @property
    def ready(self) -> bool:
        return self.has_weights and not self.asleep

    @property
    def is_rebuilding(self) -> bool:
        return any(replica.state is State.REBUILDING for replica in self._replicas)

    @property
    def infos(self) -> list[WorkerInfo]:
        return [info for group in self._groups() for info in group.infos]

    def note_reload(self, cause: str) -> None:
        self.reloads, self.reload_cause = self.reloads + 1, cause

    def spare_for(self, replica: RemoteReplica) -> SavedWeights | None:
        """The saved weights of a replica on another node."""
        others = (r.workers for r in self._up() if r.is_serving and _node(r) != _node(replica))
        return next((group.saved for group in others), None)

    def stage(self, method: Callable[..., str | None], *args: object) -> None:
        self._await_rebuilds()
        call = self._host.share((method, *args))
        self._raise(self._on_each(self._up(), lambda replica: replica.workers.stage(*call)))

    def stage_broadcast(self, source: WeightBroadcast) -> None:
        self._await_rebuilds()
        replicas, init = self._up(), source.init_info
        ranks = len(replicas[0].workers.infos)
        check_room(init, ranks * len(replicas))
        if len(replicas) < len(self._replicas) == (init.world_size - 1) / ranks:
            broadcast.call_off(init, source.update_info)
            raise WeightUpdateError(
                f"the sender waits for {init.world_size - 1} receivers, but a replica has been "
                f"given up; make a new one for the {ranks * len(replicas)} ranks that are left"
            )

        def receive(replica: RemoteReplica) -> None:
            try:
                replica.workers.stage_broadcast(source)
            except (WorkerError, WeightUpdateError):
                # The other replicas would wait for this one's ranks until they time out.
                broadcast.call_off(init, source.update_info)
                raise

        self._raise(self._on_each(replicas, receive))

    def discard_staged(self) -> None:
        """A replica that fails holds nothing staged once it is rebuilt, so that is no error."""
        self._survive(self._on_each(self._up(), lambda replica: replica.workers.discard_staged()))

    def commit(self, version: str, files: CheckpointFiles | None) -> None:
        """Two phases. A failure in the first changes nothing, and the second cannot be undone."""
        self._await_rebuilds()
        replicas = self._up()
        # Every replica holds the same slices, so one backup serves all those on a node.
        keepers = {_node(replica): replica for replica in reversed(replicas)}
        saved: dict[str, SavedWeights] = {}

        def prepare(replica: RemoteReplica) -> None:
            replica.workers.check_staged()
            if keepers[_node(replica)] is replica:
                saved[_node(replica)] = replica.workers.save_staged(files)

        self._raise(self._on_each(replicas, prepare))
        self.version = version
        for replica in replicas:  # One that fails from here on is rebuilt with the new weights.
            replica.workers.note_committed(version, saved[_node(replica)])
        self._survive(self._on_each(replicas, lambda replica: replica.workers.serve_staged()))

    def sleep(self, keep_weights: bool) -> None:
        self._await_rebuilds()
        self.asleep = set(Memory)
        self._survive(self._on_each(self._up(), lambda r: r.workers.sleep(keep_weights)))

    def wake(self, memories: set[Memory]) -> None:
        """If any rank lacks the memory, all go back to sleep, and this raises EngineError."""
        self._await_rebuilds()
        replicas, before = self._up(), [group.reloads for group in self._groups()]
        errors = self._on_each(replicas, lambda replica: replica.workers.wake(memories))
        if before != [group.reloads for group in self._groups()]:
            self.note_reload("they woke from sleep level 2")
        if any(not isinstance(error, WorkerError) for error in errors.values()):
            awake = [replica for replica in replicas if replica not in errors]
            self.asleep = set(Memory)
            errors |= self._on_each(awake, lambda r: r.workers.sleep(keep_weights=True))
        self._raise(errors)
        self.asleep = set().union(*(group.asleep for group in self._groups()))

    def _groups(self) -> list[WorkerGroup]:
        return [r.workers for r in self._replicas if r.state is not State.GIVEN_UP]

    def _up(self) -> list[RemoteReplica]:
        return [replica for replica in self._replicas if replica.state is State.UP]

    def _on_each(
        self, replicas: Iterable[RemoteReplica], action: Callable[[RemoteReplica], None]
    ) -> Errors:
        """What each raised, the first to fail first."""
        with ThreadPoolExecutor(len(self._replicas), "tokenshard-control") as threads:
            calls = {threads.submit(action, replica): replica for replica in replicas}
            return {calls[c]: error for c in as_completed(calls) if (error := c.exception())}

    def _survive(self, errors: Errors) -> None:
        """Rebuild the replicas that have failed, and raise any other error."""
        for replica, error in errors.items():
            if isinstance(error, WorkerError):
                self._fail(replica, error)
        for replica, error in errors.items():
            if not isinstance(error, WorkerError):
                if isinstance(error, WeightUpdateError | EngineError):
                    raise type(error)(f"{replica.workers.name}: {error}") from error
                raise error

    def _raise(self, errors: Errors) -> None:
        """A replica's failure is raised before a refusal, which it may have caused."""
        failures: Errors = {r: e for r, e in errors.items() if isinstance(e, WorkerError)}
        self._survive(failures or errors)
        for replica, error in failures.items():
            raise WorkerError(f"{replica.workers.name}: {error}") from error


def _node(replica: RemoteReplica) -> str:
    return replica.workers.infos[0].node
