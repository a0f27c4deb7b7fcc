"""Where the workers run."""

from tokenshard.api.config import ExecutorKind
from tokenshard.api.errors import ConfigError
from tokenshard.executors.placement import Placement, cluster_is_present
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import collector_paused

# A Ray actor's process imports torch and the worker here, before any of its methods can run.
with collector_paused():
    from tokenshard.executors.base import Executor
    from tokenshard.executors.inline import InlineExecutor


def start_executor(setup: WorkerSetup, placement: Placement | None) -> Executor:
    kind = setup.config.executor
    if kind is ExecutorKind.AUTO:
        spread = setup.config.tensor_parallel_size > 1 or placement or cluster_is_present()
        kind = ExecutorKind.RAY if spread else ExecutorKind.INLINE
    if kind is ExecutorKind.INLINE:
        if placement:
            raise ConfigError("a placement needs the ray executor, but executor is inline")
        return InlineExecutor(setup)

    from tokenshard.executors.ray import RayExecutor  # one rank needs no Ray installed

    return RayExecutor(setup, placement)
