"""Where the workers run."""

from tokenshard.driver.executors.base import Executor
from tokenshard.driver.executors.inline import InlineExecutor
from tokenshard.driver.executors.placement import Placement, cluster_is_present
from tokenshard.schema.config import ExecutorKind
from tokenshard.schema.errors import ConfigError
from tokenshard.schema.workers import WorkerSetup


def start_executor(setup: WorkerSetup, placement: Placement | None) -> Executor:
    kind = setup.config.executor
    if kind is ExecutorKind.AUTO:
        spread = setup.config.tensor_parallel_size > 1 or placement or cluster_is_present()
        kind = ExecutorKind.RAY if spread else ExecutorKind.INLINE
    if kind is ExecutorKind.INLINE:
        if placement:
            raise ConfigError("a placement needs the ray executor, but executor is inline")
        return InlineExecutor(setup)

    from tokenshard.driver.executors.ray import RayExecutor  # one rank needs no Ray installed

    return RayExecutor(setup, placement)
