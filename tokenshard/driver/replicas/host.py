"""Where a pool's replicas run: a lone one on the engine's thread, and several on Ray."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from tokenshard.api.config import EngineConfig
from tokenshard.driver.replicas.core_client import CoreClient, LocalCore
from tokenshard.executors import start_executor
from tokenshard.executors.base import Executor
from tokenshard.executors.placement import Placement
from tokenshard.protocol.setup import WorkerSetup

T = TypeVar("T")


class ReplicaHost(Protocol):
    """Holds room for every replica. Several threads may start replicas at once."""

    def start_executor(self, setup: WorkerSetup) -> Executor:
        """The workers of replica `setup.replica`."""

    def open_core(self, replica: int, wake: Callable[[], None]) -> CoreClient:
        """A core that is yet to be started. Its process starts up while the workers load."""

    def run(self, work: Callable[[], T]) -> Future[T]:
        """Do work that waits for one replica's workers, without holding up another replica."""
        return run_on_thread(work)

    def share(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        """Arguments for `Executor.call` that do the same as these, and are stored only once."""
        return call

    def interrupt(self) -> None:
        """Make the starts that are under way fail soon, where that is possible."""
        return

    def close(self) -> None:
        """Release the room, if any is held."""
        return


class LoneHost(ReplicaHost):
    """An only replica uses no other thread: an inline rank's OpenMP team belongs to its thread."""

    def __init__(self, placement: Placement | None) -> None:
        self._placement = placement

    def start_executor(self, setup: WorkerSetup) -> Executor:
        return start_executor(setup, self._placement)

    def open_core(self, replica: int, wake: Callable[[], None]) -> CoreClient:
        return LocalCore()

    def run(self, work: Callable[[], T]) -> Future[T]:
        _settle(outcome := Future[T](), work)
        return outcome


def open_host(config: EngineConfig, placement: Placement | None) -> ReplicaHost:
    if config.data_parallel_size == 1:
        return LoneHost(placement)
    from tokenshard.driver.replicas.ray_host import RayHost  # One replica may not need Ray.

    return RayHost(config, placement or Placement())


def run_on_thread(work: Callable[[], T]) -> Future[T]:
    # Python would wait for any thread but a daemon before it lets the engine close at exit.
    outcome = Future[T]()
    threading.Thread(None, _settle, "tokenshard-job", [outcome, work], daemon=True).start()
    return outcome


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
