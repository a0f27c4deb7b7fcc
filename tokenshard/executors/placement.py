"""Where workers go on a Ray cluster, and whether there is one. Nothing here imports Ray."""

import dataclasses
import math
import operator
import os
import socket
import sys
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import psutil

from tokenshard.api.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Placement:
    """The Ray resources that a driver's workers run on.

    Attributes:
        placement_group: The caller's `ray.util.PlacementGroup`, which outlives the driver.
            Without one the driver makes its own, and removes it when it closes.
        bundle_indices: Each rank's bundle in that group. By default rank i takes bundle i.
            With several replicas, their ranks follow each other.
        gpus_per_worker: The share of one GPU that a CUDA worker reserves.
        cpus_per_worker: The CPUs that a worker reserves, and the threads it runs. By default a
            CPU worker reserves one, a CUDA worker none, and a node's ranks divide its cores.
        beside: A Ray actor for each rank, such as a trainer's. The rank runs on that actor's node
            and GPU, and reserves nothing.
    """

    placement_group: Any = None
    bundle_indices: Sequence[int] | None = None
    gpus_per_worker: float = 1.0
    cpus_per_worker: float | None = None
    beside: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.beside is not None:
            if not isinstance(self.beside, Sequence):
                raise ConfigError("beside must be a list of Ray actors, one for each rank")
            if self.placement_group is not None or self.gpus_per_worker != 1:
                raise ConfigError("beside goes with neither placement_group nor gpus_per_worker")
            object.__setattr__(self, "beside", tuple(self.beside))
        if self.bundle_indices is not None:
            if self.placement_group is None:
                raise ConfigError("bundle_indices needs a placement_group")
            try:
                indices = tuple(map(operator.index, self.bundle_indices))
            except TypeError:
                raise ConfigError("bundle_indices must be a list of integers") from None
            object.__setattr__(self, "bundle_indices", indices)
        gpus, cpus = self.gpus_per_worker, self.cpus_per_worker
        if not (isinstance(gpus, Real) and 0 < float(gpus) <= 1):
            raise ConfigError(f"gpus_per_worker must be in (0, 1], not {gpus!r}")
        if cpus is not None and not (isinstance(cpus, Real) and 0 < float(cpus) < math.inf):
            raise ConfigError(f"cpus_per_worker must be above 0, not {cpus!r}")


def cluster_is_present() -> bool:
    """Whether this process is connected to Ray, or has a cluster to connect to."""
    ray = sys.modules.get("ray")
    return (ray is not None and ray.is_initialized()) or cluster_address() is not None


def cluster_address() -> str | None:
    """The cluster that RAY_ADDRESS names (as in any Ray job), or a live one from `ray start`."""
    address = os.environ.get("RAY_ADDRESS", "")
    if address == "local":
        return None
    # An HTTP address is for `ray job submit`, and is no way into the cluster.
    if address and not address.startswith(("http://", "https://")):
        return address
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(temp, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None
    # The file outlives a cluster that crashed, and its port may be someone else's by now.
    return address if _has_local_node(address) and is_listening(address) else None


def is_listening(address: str) -> bool:
    """Whether `host:port` accepts a connection."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _has_local_node(address: str) -> bool:
    flag = f"--gcs-address={address}"
    return any(flag in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
