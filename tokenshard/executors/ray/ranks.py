"""The ranks' actors, from one start to the next restart: calling them, and ending them."""

import copy
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError

from tokenshard.api.codec import decode, encode
from tokenshard.api.errors import EngineError, TokenshardError
from tokenshard.executors.ray.actor import COLLECT_THREAD, STATUS_THREAD, RankActor
from tokenshard.executors.ray.blame import RankReport, blame, config_error
from tokenshard.executors.ray.cluster import OwnCluster
from tokenshard.executors.ray.messages import Location, RankStatus
from tokenshard.executors.ray.reservation import Reservation
from tokenshard.protocol.setup import WorkerSetup

T = TypeVar("T")
Replies = list[ray.ObjectRef]  # by rank

# All in seconds.
FAILURE_CHECK = 0.1  # between looks for a failed rank, while waiting for the others
ANSWER_TIMEOUT = 2.0  # for a status thread to answer, or for idle ranks to leave their group
KILL_TIMEOUT = 10.0


class Deadline(NamedTuple):
    name: str  # the setting that it comes from
    seconds: float
    start: float

    @classmethod
    def after(cls, name: str, seconds: float) -> "Deadline":
        return cls(name, seconds, time.monotonic())

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self.start + self.seconds

    def __str__(self) -> str:
        return f"{self.name} ({self.seconds:g} s)"


class Ranks:
    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        self._actors: list[ray.actor.ActorHandle] = []
        self._names: list[str] = []
        self._ping: tuple[Replies, Deadline] | None = None
        self._failed = False
        self.starting = True  # during start-up, a rank's ConfigError is passed on as it is

    def create(self, setup: WorkerSetup, deadline: Deadline) -> list[Location]:
        """Apart from the constructor, so that `end` can clear up after a failure halfway."""
        threads: dict[str, Any] = {"concurrency_groups": {COLLECT_THREAD: 1, STATUS_THREAD: 1}}
        actor_class: Any = ray.remote(**threads)(RankActor)
        encoded, level = encode(setup), logging.getLogger("tokenshard").getEffectiveLevel()
        for rank in range(setup.config.tensor_parallel_size):
            options = self._reservation.actor_options(rank)
            configured = actor_class.options(enable_task_events=False, **options)
            self._actors.append(configured.remote(encoded, rank, level))
            self._names.append(f"rank {rank}")
        places = self.wait(self.call("locate"), Location, deadline)
        self._names = [f"rank {r} (pid {p.pid} on {p.host})" for r, p in enumerate(places)]
        return places

    def for_an_actor(self) -> Self:
        other = copy.copy(self)
        cluster = OwnCluster(self._reservation.cluster.is_private, connection_id=None)
        other._reservation = dataclasses.replace(self._reservation, cluster=cluster)
        other._ping = None
        return other

    def call(self, method: str, *args: object) -> Replies:
        """Queue a call on every rank."""
        return [self.call_one(rank, method, *args) for rank in range(len(self._actors))]

    def call_one(self, rank: int, method: str, *args: object) -> ray.ObjectRef:
        self._check_connection()
        return getattr(self._actors[rank], method).remote(*args)

    def wait(
        self,
        replies: Replies,
        kind: type[T],
        deadline: Deadline,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[T]:
        """All of the replies, or an error as soon as one rank fails: its peers may never reply."""
        while True:
            self._check_connection()
            try:
                payloads = ray.get(replies, timeout=FAILURE_CHECK)
            except GetTimeoutError:
                if any(_has_failed(reply) for reply in _arrived(replies, timeout=0)):
                    raise self._diagnose(replies) from None
                if deadline.has_passed:
                    raise self._diagnose(replies, deadline) from None
                meanwhile()
            except RayError:
                raise self._diagnose(replies) from None
            else:
                if None in payloads:
                    raise self._diagnose(replies)
                return [decode(payload, kind) for payload in payloads]

    def check_alive(self, deadline: Deadline) -> None:
        """Ping the ranks. A slow answer is left for a later call, so as not to delay a request."""
        self._check_connection()
        replies, deadline = self._ping = self._ping or (self.call("status"), deadline)
        arrived = _arrived(replies, timeout=FAILURE_CHECK)
        if any(_has_failed(reply) for reply in arrived):
            raise self._diagnose(replies)
        if len(arrived) == len(replies):
            self._ping = None
        elif deadline.has_passed:
            raise self._diagnose(replies, deadline)

    def end(self) -> None:
        """Returns once Ray knows every actor to be dead."""
        if not self._actors or not self._reservation.cluster.is_connected:
            return
        try:
            if not (self._failed or self.starting):
                _settle(self.call("leave_group"), ANSWER_TIMEOUT)
        finally:
            for actor in self._actors:
                ray.kill(actor)
            self._await_death()
            self._actors = []

    def _await_death(self) -> None:
        deadline = time.monotonic() + KILL_TIMEOUT
        while (left := deadline - time.monotonic()) > 0:
            if all(isinstance(reply, RayError) for reply in _settle(self.call("status"), left)):
                return

    def _diagnose(self, replies: Replies, missed: Deadline | None = None) -> TokenshardError:
        self._failed = True
        answers = _settle(self.call("status"), ANSWER_TIMEOUT)
        # A call can be lost although its rank answers again, as after a network fault.
        lost = {r: o for r, o in enumerate(_settle(replies, 0)) if isinstance(o, RayError)}
        reports = [
            _report(name, answer if isinstance(answer, RayError) else lost.get(rank, answer))
            for rank, (name, answer) in enumerate(zip(self._names, answers, strict=True))
        ]
        mistake = config_error(reports) if self.starting else None
        return mistake or blame(reports, None if missed is None else str(missed))

    def _check_connection(self) -> None:
        if not self._reservation.cluster.is_connected:
            raise EngineError("Ray was shut down while the engine was running")


def _arrived(replies: Replies, timeout: float) -> Replies:
    return ray.wait(replies, num_returns=len(replies), timeout=timeout)[0]


def _outcome(reply: ray.ObjectRef) -> bytes | RayError | None:
    try:
        return ray.get(reply, timeout=ANSWER_TIMEOUT)
    except RayError as error:
        return error


def _has_failed(reply: ray.ObjectRef) -> bool:
    return not isinstance(_outcome(reply), bytes)


def _settle(replies: Replies, timeout: float) -> Sequence[bytes | RayError | None]:
    """What became of each call within `timeout`: None if nothing has."""
    arrived = _arrived(replies, timeout)
    return [_outcome(reply) if reply in arrived else None for reply in replies]


def _report(name: str, answer: bytes | RayError | None) -> RankReport:
    if isinstance(answer, RayError):
        return RankReport(name, loss=str(answer))
    return RankReport(name, status=None if answer is None else decode(answer, RankStatus))
