"""Removes the placement group of a driver that was killed inside a Ray actor or task.

Ray ties a group to the job that made it. That serves a driver that is the job, but one replica of
an orchestrator would leave its devices reserved for as long as the orchestrator runs.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from tokenshard.executors.ray.cluster import Cluster


@contextlib.contextmanager
def removed_if_we_die(group: PlacementGroup, cluster: Cluster) -> Iterator[None]:
    if not _is_in_actor_or_task():
        yield
        return

    # A local class travels by value, so its process imports neither this package nor torch.
    class PlacementGroupKeeper:
        def __init__(self, lifeline: list[ray.ObjectRef]) -> None:
            myself = ray.get_runtime_context().current_actor
            threading.Thread(target=self._watch, args=(lifeline, myself), daemon=True).start()

        def _watch(self, lifeline: list[ray.ObjectRef], myself: ray.actor.ActorHandle) -> None:
            with contextlib.suppress(RayError):
                while True:
                    ray.get(lifeline)  # an object is lost when the process that made it dies
                    time.sleep(1)
            remove_placement_group(group)
            ray.kill(myself)

    lifeline = [ray.put(None)]  # in a list, or Ray would pass its value
    keeper: Any = (
        ray.remote(PlacementGroupKeeper)
        .options(num_cpus=0, lifetime="detached", scheduling_strategy="DEFAULT")
        .remote(lifeline)
    )
    try:
        yield
    finally:
        if cluster.is_connected:
            ray.kill(keeper)


def _is_in_actor_or_task() -> bool:
    def drop(_: logging.LogRecord) -> bool:
        return False

    context, logger = ray.get_runtime_context(), logging.getLogger("ray.runtime_context")
    logger.addFilter(drop)  # Ray warns a job's main process that it has no task id
    try:
        return bool(context.get_actor_id() or context.get_task_id())
    finally:
        logger.removeFilter(drop)
