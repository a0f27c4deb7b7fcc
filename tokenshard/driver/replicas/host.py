"""What a pool needs from the place where its replicas run."""

from concurrent.futures import Future
from typing import Any, Protocol

from tokenshard.api.config import EngineConfig
from tokenshard.driver.replicas.scheduler_loop import Command
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.executors.base import Executor
from tokenshard.executors.placement import Placement
from tokenshard.protocol.setup import WorkerSetup


class SchedulerProcess(Protocol):
    """A `SchedulerLoop`, wherever it runs."""

    def start(self, model: ServedModel, executor: Executor, num_blocks: int) -> None:
        """Wait until the loop runs, or raise WorkerError."""

    def send(self, commands: list[Command]) -> None: ...

    def report(self) -> Future[bytes]:
        """If the process is lost, the future fails with WorkerError."""

    def close(self) -> None: ...


class ReplicaHost(Protocol):
    """Holds room for every replica. Several threads may start replicas at once."""

    def start_executor(self, setup: WorkerSetup) -> Executor:
        """The workers of replica `setup.replica`."""

    def open_scheduler(self, replica: int) -> SchedulerProcess:
        """A process near the replica's workers. This does not wait for it."""

    def lend(self, executor: Executor) -> Executor:
        """What a scheduler process runs steps with, until the executor next restarts."""

    def share(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        """Arguments for `Executor.call` that do the same as these, and are stored only once."""

    def interrupt(self) -> None:
        """Make the starts that are under way fail soon, where that is possible."""

    def close(self) -> None: ...


def reserve_replicas(config: EngineConfig, placement: Placement | None) -> ReplicaHost:
    from tokenshard.executors.ray.replicas import RayHost  # One replica may not need Ray.

    return RayHost(config, placement or Placement())
