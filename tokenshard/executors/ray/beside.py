"""Ranks on the nodes and GPUs that other actors hold, such as a trainer's. They reserve nothing."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenshard.api.config import Device, EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.executors.placement import Placement
from tokenshard.executors.ray.cluster import Cluster, rank_variables

GPU_VARIABLE = "TOKENSHARD_BORROWED_GPU"


class Site(NamedTuple):
    node_id: str
    gpu_id: str | None


@dataclasses.dataclass(frozen=True)
class Beside:
    cluster: Cluster
    actors: Sequence[Any]  # by rank, like `sites`
    sites: Sequence[Site]

    def actor_options(self, rank: int) -> dict[str, Any]:
        node_id, gpu_id = self.sites[rank]
        variables = rank_variables(self.cluster, on_gpu=gpu_id is not None)
        if gpu_id is not None:
            variables[GPU_VARIABLE] = gpu_id
        return {
            "num_cpus": 0,
            "num_gpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
            "runtime_env": {"env_vars": variables} if variables else None,
        }

    def wait_until_free(self, timeout: float) -> None:
        """There is always room for actors that reserve nothing."""

    def nodes(self) -> collections.Counter[str]:
        """How many of the ranks each node has."""
        return collections.Counter(site.node_id for site in self.sites)

    def narrow(self, placement: Placement) -> Placement:
        """The placement of these ranks alone."""
        return dataclasses.replace(placement, beside=self.actors)


def locate(actors: Sequence[Any], config: EngineConfig) -> list[Site]:
    for actor in actors:
        if not isinstance(actor, ray.actor.ActorHandle):
            raise ConfigError(f"beside takes Ray actors, not a {type(actor).__name__}")

    def where(_: object) -> tuple[str, list[str]]:  # Being local, it needs no import in the actor.
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])

    # An actor that is starting the driver could not answer its own call.
    own = ray.get_runtime_context().get_actor_id()
    asked = [
        ray.put(where(None)) if actor._actor_id.hex() == own else actor.__ray_call__.remote(where)
        for actor in actors
    ]
    try:
        answers = ray.get(asked, timeout=config.placement_timeout)
    except ray.exceptions.RayError as error:
        raise ConfigError(
            f"an actor in beside is dead, or busy for longer than placement_timeout: {error}"
        ) from error
    if config.device is Device.CUDA and not all(gpus for _, gpus in answers):
        raise ConfigError("device is cuda, but an actor in beside holds no GPU")
    sites: list[Site] = []
    for rank, (node_id, gpus) in enumerate(answers):
        turn = actors[:rank].count(actors[rank])  # An actor with several GPUs is named for each.
        uses_gpu = gpus and config.device is not Device.CPU
        sites.append(Site(node_id, str(gpus[turn % len(gpus)]) if uses_gpu else None))
    return sites
