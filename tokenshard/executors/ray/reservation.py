"""The resources that the ranks run on: one bundle of a placement group for each."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenshard.api.config import Device, EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.executors.placement import Placement
from tokenshard.executors.ray.beside import Beside, locate
from tokenshard.executors.ray.cluster import Cluster, rank_variables
from tokenshard.executors.ray.keeper import removed_if_we_die

Resources = Mapping[str, float]

TOKEN_CPU = 0.001  # a private Ray has no other users to make room for, but no bundle may be empty
ROUNDING = 1e-4  # Ray counts resources in these steps


@dataclasses.dataclass(frozen=True)
class Bundles:
    cluster: Cluster
    group: PlacementGroup
    bundles: Sequence[int]  # by rank
    per_rank: Resources

    def actor_options(self, rank: int) -> dict[str, Any]:
        variables = rank_variables(self.cluster, on_gpu="GPU" in self.per_rank)
        return {
            "num_cpus": self.per_rank.get("CPU", 0),
            "num_gpus": self.per_rank.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundles[rank]),
            "runtime_env": {"env_vars": variables} if variables else None,
        }

    def wait_until_free(self, timeout: float) -> None:
        """Actors that find no room would wait in silence, as if they were slow to start."""
        deadline = time.monotonic() + timeout
        while (obstacle := self._obstacle()) is not None:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"no room for the workers after placement_timeout ({timeout:g} s): {obstacle}"
                )
            time.sleep(0.05)

    def nodes(self) -> collections.Counter[str]:
        """How many of the ranks each node has."""
        node_of = placement_group_table(self.group)["bundles_to_node_id"]
        return collections.Counter(node_of[bundle] for bundle in self.bundles)

    def narrow(self, placement: Placement) -> Placement:
        """The placement of these ranks alone."""
        group, bundles = self.group, self.bundles
        return dataclasses.replace(placement, placement_group=group, bundle_indices=bundles)

    def _obstacle(self) -> str | None:
        state = placement_group_table(self.group).get("state", "REMOVED")
        if state == "REMOVED":
            raise ConfigError("the workers' placement group has been removed")
        if state != "CREATED":
            return _shortfall(self.group.bundle_specs)
        free = ray.available_resources()
        for bundle, name, needed in _needs(self.bundles, self.per_rank):
            left = free.get(f"{name}_group_{bundle}_{self.group.id.hex()}", 0)
            if left < needed - ROUNDING:
                return f"bundle {bundle} has {left:g} {name} free, and they need {needed:g}"
        return None


Reservation = Bundles | Beside


@contextlib.contextmanager
def reserve(
    config: EngineConfig, placement: Placement, cluster: Cluster, replica: int | None = None
) -> Iterator[Reservation]:
    """Bundles of the caller's group, or of a new one that lasts as long as the context.

    With `replica`, the placement is for all replicas, and this takes that one's share.
    """
    size = config.tensor_parallel_size
    all_ranks = size if replica is None else size * config.data_parallel_size
    first = size * (replica or 0)
    if placement.beside is not None:
        if len(placement.beside) != all_ranks:
            raise ConfigError(f"beside has {len(placement.beside)} actors for {all_ranks} ranks")
        own = slice(first, first + size)
        yield Beside(cluster, placement.beside[own], locate(placement.beside, config)[own])
        return
    if (group := placement.placement_group) is not None:
        bundles = _callers_bundles(placement, all_ranks)
        has_gpus = any("GPU" in group.bundle_specs[bundle] for bundle in bundles)
        per_rank = _per_rank(config, placement, cluster, has_gpus)
        for bundle, name, needed in _needs(bundles, per_rank):
            if (held := group.bundle_specs[bundle].get(name, 0)) < needed - ROUNDING:
                raise ConfigError(
                    f"bundle {bundle} holds {held:g} {name}, and its workers need {needed:g}: "
                    f"enlarge it, or lower {name.lower()}s_per_worker"
                )
        yield Bundles(cluster, group, bundles[first : first + size], per_rank)
        return

    total = ray.cluster_resources()
    per_rank = _per_rank(config, placement, cluster, has_gpus="GPU" in total)
    specs = [dict(per_rank) for _ in range(size)]
    if cluster.is_private and any(total.get(k, 0) < v * all_ranks for k, v in per_rank.items()):
        shortfall = _shortfall([per_rank] * all_ranks)
        raise ConfigError(f"this machine has no room for the workers: {shortfall}")
    group = placement_group(specs, strategy="PACK")
    try:
        with removed_if_we_die(group, cluster):
            yield Bundles(cluster, group, range(size), per_rank)
    finally:
        if cluster.is_connected:
            remove_placement_group(group)


def _callers_bundles(placement: Placement, size: int) -> Sequence[int]:
    if not isinstance(placement.placement_group, PlacementGroup):
        kind = type(placement.placement_group).__name__
        raise ConfigError(f"placement_group must be a Ray PlacementGroup, not {kind}")
    bundles = range(size) if placement.bundle_indices is None else placement.bundle_indices
    if len(bundles) != size:
        raise ConfigError(f"bundle_indices has {len(bundles)} entries for {size} ranks")
    count = placement.placement_group.bundle_count
    for rank, bundle in enumerate(bundles):
        if bundle not in range(count):
            raise ConfigError(
                f"rank {rank} needs bundle {bundle}, but the placement group ends at {count - 1}"
            )
    return bundles


def _per_rank(
    config: EngineConfig, placement: Placement, cluster: Cluster, has_gpus: bool
) -> Resources:
    cpus = placement.cpus_per_worker
    if config.device is Device.CUDA or (config.device is Device.AUTO and has_gpus):
        return {"GPU": placement.gpus_per_worker} | ({"CPU": cpus} if cpus else {})
    return {"CPU": cpus or (TOKEN_CPU if cluster.is_private else 1)}


def _needs(bundles: Sequence[int], per_rank: Resources) -> Iterator[tuple[int, str, float]]:
    """(bundle, resource, amount), with the ranks that share a bundle added up."""
    for bundle, ranks in collections.Counter(bundles).items():
        for name, amount in per_rank.items():
            yield bundle, name, ranks * amount


def _shortfall(specs: Sequence[Resources]) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    needed = {name: sum(spec.get(name, 0) for spec in specs) for spec in specs for name in spec}
    missing = [
        f"they need {amount:g} {name}, and Ray has {total.get(name, 0):g}, "
        f"of which {free.get(name, 0):g} free"
        for name, amount in needed.items()
        if free.get(name, 0) < amount - ROUNDING
    ]
    if total.get("GPU", 0) < needed.get("GPU", 0) - ROUNDING:
        missing.append("lower --tensor-parallel-size or -dp, or run on the CPU with --device cpu")
    return "; ".join(missing) or f"the free resources are not on nodes that fit the bundles {specs}"
