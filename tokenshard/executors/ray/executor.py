"""The `Executor` that runs each rank in a Ray actor."""

import collections
import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Self, TypeVar

import ray

from tokenshard.api.codec import encode
from tokenshard.api.errors import ConfigError
from tokenshard.executors.base import Backups
from tokenshard.executors.placement import Placement
from tokenshard.executors.ray.actor import stage_from_object_store
from tokenshard.executors.ray.connection import connect
from tokenshard.executors.ray.messages import CoreShare, Location, Ready
from tokenshard.executors.ray.ranks import Deadline, Ranks, Replies
from tokenshard.executors.ray.reservation import reserve
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.workers.maintenance import Maintenance

T = TypeVar("T")

LARGEST_INLINE_PLAN = 100 * 1024  # Ray stores a larger argument, and would do so once per rank


class RayExecutor:
    workers: list[WorkerInfo]

    def __init__(
        self,
        setup: WorkerSetup,
        placement: Placement | None = None,
        neighbours: Mapping[str, int] | None = None,
    ) -> None:
        """`neighbours` counts the ranks of other replicas on each node, which share its cores."""
        self._setup, self._neighbours = setup, neighbours
        self._config = setup.config
        self._placement = placement or Placement()
        # The one way down, after a failed start as after a good one: actors, bundles, connection.
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(connect())
            self._reservation = stack.enter_context(reserve(self._config, self._placement, cluster))
            self._ranks = Ranks(self._reservation)
            stack.callback(lambda: self._ranks.end())
            self._start()
            self._teardown = stack.pop_all()

    def allocate_cache(self, num_blocks: int) -> None:
        replies = self._ranks.call("allocate_cache", num_blocks)
        self._ranks.wait(replies, NoneType, self._startup_deadline())
        self._ranks.starting = False

    def launch(self, plan: StepPlan) -> None:
        encoded = encode(plan)
        argument = ray.put(encoded) if len(encoded) > LARGEST_INLINE_PLAN else encoded
        if self._runs_ahead:
            self._ranks.call("launch", argument)  # a rank that fails here fails its `collect` too
            # Asked for now, the results are sent as soon as they are ready.
            self._steps.append(self._ranks.call("collect"))
        else:
            self._steps.append(self._ranks.call("step", argument))

    def collect(self) -> list[StepResult]:
        return self._ranks.wait(self._steps.popleft(), StepResult, self._step_deadline())

    def check_health(self) -> None:
        self._ranks.check_alive(self._step_deadline())

    def call(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        arguments = ray.put((args, kwargs))  # stored once for all ranks
        replies = self._ranks.call("maintenance", method, arguments)
        # Loading a model may take far longer than a step, but a rank must keep answering meanwhile.
        anything: Any = Any
        return self._ranks.wait(replies, anything, self._startup_deadline(), self.check_health)

    def back_up(self, names: Sequence[str]) -> Replies:
        """A call's result stays in its node's object store for as long as the caller refers to it.

        So the slices cross no network, outlive the rank, and go when the driver does.
        """
        backup = self._ranks.call("export_staged", names)
        self.call(_nothing)  # Calls run in order, so this waits for the export.
        return backup

    def stage_backups(self, backups: Backups) -> list[str | None]:
        return self.call(stage_from_object_store, backups)

    def restart(self, setup: WorkerSetup | None = None) -> None:
        self._setup = setup or self._setup
        self._ranks.end()
        self._ranks = Ranks(self._reservation)
        self._start()

    def close(self) -> None:
        self._teardown.close()

    def for_an_actor(self) -> Self:
        """A copy with which an actor can run steps on these ranks, but not restart or end them."""
        other = copy.copy(self)
        other._ranks, other._steps = self._ranks.for_an_actor(), collections.deque()
        del other._teardown
        return other

    def _start(self) -> None:
        ranks = self._ranks
        self._reservation.wait_until_free(self._config.placement_timeout)
        deadline = self._startup_deadline()
        places = ranks.create(self._setup, deadline)
        check_devices(places)
        url = None
        if len(places) > 1:
            [url] = ranks.wait([ranks.call_one(0, "open_rendezvous")], str, deadline)
        shares = core_shares(places, self._placement.cpus_per_worker, self._neighbours)
        replies = [ranks.call_one(rank, "start", url, share) for rank, share in enumerate(shares)]
        ready = ranks.wait(replies, Ready, deadline)
        self.workers = [rank.info for rank in ready]
        self._runs_ahead = ready[0].runs_ahead
        self._steps: collections.deque[Replies] = collections.deque()

    def _startup_deadline(self) -> Deadline:
        return Deadline.after("startup_timeout", self._config.startup_timeout)

    def _step_deadline(self) -> Deadline:
        return Deadline.after("step_timeout", self._config.step_timeout)


def _nothing(maintenance: Maintenance) -> None:
    pass


def core_shares(
    places: Sequence[Location],
    cpus_per_worker: float | None,
    neighbours: Mapping[str, int] | None = None,
) -> list[CoreShare]:
    """Ranks move in lockstep, so a node's ranks get equal shares and a spare core stays idle."""
    nodes, shares = [place.node_id for place in places], []
    for rank, place in enumerate(places):
        index, ranks = nodes[:rank].count(place.node_id), nodes.count(place.node_id)
        cpus = cpus_per_worker or place.cores / (ranks + (neighbours or {}).get(place.node_id, 0))
        threads = max(1, min(int(cpus), place.cores))
        shares.append(CoreShare(threads=threads, index=index, ranks=ranks))
    return shares


def check_devices(places: Sequence[Location]) -> None:
    """Both of these would otherwise show as a hang, or as an error deep inside NCCL."""
    on_cpu = [rank for rank, place in enumerate(places) if place.device == "cpu"]
    if on_cpu:
        if len(on_cpu) < len(places):
            raise ConfigError(f"torch finds no GPU on the node of rank {on_cpu[0]}, unlike others")
        return
    holders: dict[tuple[str, str], int] = {}
    for rank, place in enumerate(places):
        if (holder := holders.setdefault((place.node_id, place.device), rank)) != rank:
            raise ConfigError(
                f"ranks {holder} and {rank} were both given {place.device} on {place.host}, which "
                "NCCL refuses: give each rank a bundle on a GPU of its own"
            )
