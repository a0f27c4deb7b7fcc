"""Replicas on Ray. Each has a placement group, or its share of the caller's, and a core's actor.

A group for each keeps a replica's ranks together, and a lost node out of the others' way.
"""

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, EngineError, WorkerError
from tokenshard.driver.replicas.core_client import RemoteCore
from tokenshard.driver.replicas.host import ReplicaHost
from tokenshard.executors.base import Executor
from tokenshard.executors.placement import Placement
from tokenshard.executors.ray.blame import cause_of_loss
from tokenshard.executors.ray.connection import connect
from tokenshard.executors.ray.executor import RayExecutor
from tokenshard.executors.ray.reservation import Reservation, reserve
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.core import EngineCore
from tokenshard.scheduler.process import CoreLoop, Message
from tokenshard.workers.maintenance import Maintenance

OUTPUTS_THREAD = "outputs"


class RayHost(ReplicaHost):
    def __init__(self, config: EngineConfig, placement: Placement) -> None:
        self._config, self._placement = config, placement
        self._reservations: list[Reservation] = []
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(connect())
            self._groups = stack.enter_context(contextlib.ExitStack())
            for replica in range(config.data_parallel_size):
                reservation = reserve(config, placement, cluster, replica)
                self._reservations.append(self._groups.enter_context(reservation))
            for replica, reserved in enumerate(self._reservations):
                try:
                    reserved.wait_until_free(config.placement_timeout)
                except ConfigError as error:
                    count = config.data_parallel_size
                    raise ConfigError(f"replica {replica} of {count}: {error}") from error
            self._nodes = [reserved.nodes() for reserved in self._reservations]
            self._teardown = stack.pop_all()

    def start_executor(self, setup: WorkerSetup) -> Executor:
        own = self._reservations[setup.replica].narrow(self._placement)
        others = [nodes for replica, nodes in enumerate(self._nodes) if replica != setup.replica]
        return RayExecutor(setup, own, neighbours=sum(others, collections.Counter()))

    def open_core(self, replica: int, wake: Callable[[], None]) -> RemoteCore:
        process = RayCoreProcess(self._reservations[replica], self._config)
        return RemoteCore(process, self._config.step_timeout, wake)

    def share(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        method, *args = call
        return _call_with_stored, method, [ray.put(args)]  # in a list, or Ray would pass its value

    def interrupt(self) -> None:
        self._groups.close()  # Ray ends the actors of a group that is removed.

    def close(self) -> None:
        self._teardown.close()


class RayCoreProcess:
    """It shares rank 0's bundle, so that a step's plan and results need not leave the node."""

    def __init__(self, reservation: Reservation, config: EngineConfig) -> None:
        self._cluster, self._timeout = reservation.cluster, config.startup_timeout
        threads: dict[str, Any] = {"concurrency_groups": {OUTPUTS_THREAD: 1}}
        actor_class: Any = ray.remote(**threads)(SchedulerActor)
        options = reservation.actor_options(rank=0) | {"num_cpus": 0, "num_gpus": 0}
        self._actor = actor_class.options(enable_task_events=False, **options).remote()

    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        self._check_connection()
        assert isinstance(executor, RayExecutor)
        try:
            started = self._actor.start.remote(setup, executor.for_an_actor(), num_blocks)
            ray.get(started, timeout=self._timeout)
        except GetTimeoutError:
            message = f"its scheduler missed startup_timeout ({self._timeout:g} s)"
            raise WorkerError(message) from None
        except RayError as error:
            raise _loss(error) from None

    def send(self, messages: list[Message]) -> None:
        self._check_connection()
        self._actor.send.remote(messages)

    def next_outputs(self) -> Future[bytes]:
        self._check_connection()
        outputs: Future[bytes] = Future()

        def pass_on(reply: Future[bytes | BaseException]) -> None:
            outcome = _loss(error) if (error := reply.exception()) else reply.result()
            if isinstance(outcome, BaseException):
                outputs.set_exception(outcome)
            else:
                outputs.set_result(outcome)

        self._actor.next_outputs.remote().future().add_done_callback(pass_on)
        return outputs

    def close(self) -> None:
        if self._cluster.is_connected:
            ray.kill(self._actor)

    def _check_connection(self) -> None:
        if not self._cluster.is_connected:
            raise EngineError("Ray was shut down while the engine was running")


class SchedulerActor:
    def __init__(self) -> None:
        # Ray repeats an actor's standard output on the driver's, which is for results.
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def start(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        self._loop = CoreLoop(EngineCore(setup, executor, num_blocks))

    def send(self, messages: list[Message]) -> None:
        self._loop.send(messages)

    @ray.method(concurrency_group=OUTPUTS_THREAD)
    def next_outputs(self) -> bytes | BaseException:
        """An error is returned, since Ray would wrap one that is raised."""
        outputs = self._loop.next_outputs()
        return outputs.exception() or outputs.result()


def _call_with_stored(
    maintenance: Maintenance, method: Callable[..., object], stored: list[ray.ObjectRef]
) -> object:
    return method(maintenance, *ray.get(stored[0]))


def _loss(error: BaseException) -> WorkerError:
    return WorkerError(f"its scheduler died: {cause_of_loss(str(error))}")
