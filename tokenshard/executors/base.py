"""What the engine needs from a group of workers, wherever they run."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.workers.maintenance import Maintenance

P = ParamSpec("P")
T = TypeVar("T")
Backups = Sequence[tuple[Any, Collection[str]]]  # each with the names of the tensors to take


class Executor(Protocol):
    """Started by its constructor, which leaves nothing behind if it fails.

    One thread at a time calls it. Every wait has a deadline. When a rank dies, raises or hangs, a
    method raises `WorkerError`, and only `restart` and `close` may follow. A `ConfigError` that a
    starting worker raises reaches the caller as it is.
    """

    workers: list[WorkerInfo]

    def allocate_cache(self, num_blocks: int) -> None:
        """Give every rank its KV cache. Called once after each start."""

    def launch(self, plan: StepPlan) -> None:
        """Start a step on every rank. At most two are launched and not yet collected."""

    def collect(self) -> list[StepResult]:
        """Wait for the oldest launched step, and return each rank's result."""

    def check_health(self) -> None:
        """Raise `WorkerError` if a rank is gone. Called about once a second while idle."""

    def call(
        self, method: Callable[Concatenate[Maintenance, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Each rank's answer to a method of its `Maintenance`. No step may be in flight."""

    def back_up(self, names: Sequence[str]) -> Any:
        """Keep each rank's staged slices of these tensors where they outlive the rank.

        A backup takes memory until the caller drops it. By default, that of the caller's process.
        """
        return self.call(Maintenance.export_staged, names)

    def stage_backups(self, backups: Backups) -> list[str | None]:
        """Stage backups, over anything that is staged already. Returns each rank's refusal."""
        return self.call(_stage_own_slices, backups)

    def restart(self, setup: WorkerSetup | None = None) -> None:
        """Replace all workers with fresh ones, on the same resources, perhaps with a new setup."""

    def close(self) -> None:
        """End the workers and release what they held. Safe to call again."""


def _stage_own_slices(maintenance: Maintenance, backups: Backups) -> str | None:
    own = ((by_rank[maintenance.rank], names) for by_rank, names in backups)
    return maintenance.stage_exported(own)
