"""The Ray cluster that this process is connected to."""

import dataclasses
import os
import sys

import ray


@dataclasses.dataclass(frozen=True)
class Cluster:
    is_private: bool  # started by this process, so that it has no other users and cannot grow
    connection_id: str | None

    @property
    def is_connected(self) -> bool:
        """Ask before calling Ray: after `ray.shutdown()`, any call would start a new cluster."""
        return connection_id() == self.connection_id


class OwnCluster(Cluster):
    """The cluster as one of its actors sees it, whose connection lasts as long as it does."""

    @property
    def is_connected(self) -> bool:
        return True


def connection_id() -> str | None:
    """Tells one of this process's connections from the next. None while there is none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id() + context.get_worker_id()  # a driver's id repeats across clusters


def rank_variables(cluster: Cluster, on_gpu: bool) -> dict[str, str]:
    """The environment variables of a rank's actor."""
    variables = {}
    if on_gpu:
        # NCCL needs to see a rank's peers. Set per actor, since Ray strips it from a job.
        variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    if cluster.is_private:
        # Same machine, same interpreter: what the driver can import, a worker must.
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return variables
