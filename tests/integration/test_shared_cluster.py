"""The executor on a cluster that someone else started and also uses."""

import contextlib
import os
import signal
import sys
import time

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from tests.integration.clusters import assert_nothing_is_left, live_actors, live_groups
from tests.integration.host import running_host
from tests.integration.processes import assert_ended, assert_on_loopback, eventually, family
from tests.integration.scripted import InOrderActor, worker_setup
from tokenshard.api.errors import ConfigError
from tokenshard.executors.placement import Placement
from tokenshard.executors.ray import RayExecutor, ranks
from tokenshard.executors.ray.connection import connect
from tokenshard.executors.ray.reservation import reserve

pytestmark = pytest.mark.usefixtures("cluster")


@contextlib.contextmanager
def callers_group(bundles, **options):
    group = placement_group(bundles, **options)
    try:
        # Ray can lose the resources of a group that is removed while it is being placed.
        assert group.wait(60)
        yield group
    finally:
        remove_placement_group(group)


def test_a_host_joins_the_cluster_from_ray_start_and_leaves_no_worker_when_killed(cluster):
    environment = dict(cluster.environment)
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    with running_host("main", environment) as (host, report):
        assert report["address"] == cluster.address
        assert report["after"] == report["before"]
        assert_on_loopback(family(cluster.pid) + family(host.pid))
        assert len(live_groups()) == 1
        host.kill()
        assert_ended(report["workers"])
    assert not list(cluster.folder.glob("tokenshard-*"))


def test_a_cluster_that_is_too_small_or_too_busy_is_described_at_the_deadline():
    started = time.monotonic()
    with pytest.raises(ConfigError, match=r"\(1 s\): they need 3 CPU, and Ray has 2, of which 2"):
        RayExecutor(worker_setup(tensor_parallel_size=3, device="cpu", placement_timeout=1))
    assert time.monotonic() - started > 1

    complaint = r"need 1 CPU, and Ray has 2, of which 0\.5 free"
    with callers_group([{"CPU": 1.5}]), pytest.raises(ConfigError, match=complaint):
        RayExecutor(worker_setup(device="cpu", placement_timeout=1))
    assert ray.is_initialized()


@pytest.mark.parametrize(
    ("placement", "complaint"),
    [
        ({"bundle_indices": [0]}, "has 1 entries for 2 ranks"),
        ({"bundle_indices": [0, 2]}, "rank 1 needs bundle 2, but the placement group ends at 1"),
        ({"bundle_indices": [0, 0]}, "bundle 0 holds 1 CPU, and its workers need 2"),
        ({}, r"bundle 1 holds 0\.5 CPU, and its workers need 1"),
        ({"gpus_per_worker": 2}, r"gpus_per_worker must be in \(0, 1\]"),
        ({"gpus_per_worker": "1"}, "gpus_per_worker must be in"),
        ({"bundle_indices": 1}, "must be a list of integers"),
        ({"cpus_per_worker": float("nan")}, "cpus_per_worker must be above 0"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(placement, complaint):
    bundles = [{"CPU": 1}, {"CPU": 0.5}]
    with callers_group(bundles) as group, pytest.raises(ConfigError, match=complaint):
        RayExecutor(worker_setup(tensor_parallel_size=2), Placement(group, **placement))


def test_workers_take_their_share_of_the_callers_bundles_and_give_it_back(monkeypatch):
    monkeypatch.setattr(ranks, "RankActor", InOrderActor)
    with callers_group([{"CPU": 0.5}, {"CPU": 0.5}]) as group:
        placement = Placement(group, [1, 1], cpus_per_worker=0.25)
        setup = worker_setup(tensor_parallel_size=2, placement_timeout=1)
        with contextlib.closing(RayExecutor(setup, placement)) as executor:
            assert ray.available_resources()[f"CPU_group_0_{group.id.hex()}"] == 0.5
            with pytest.raises(ConfigError, match=r"bundle 1 has 0 CPU free, and they need 0\.5"):
                RayExecutor(setup, placement)
        assert not live_actors()
        assert_ended(worker.pid for worker in executor.workers)
        assert [record["state"] for record in live_groups()] == ["CREATED"]


class Replica:
    def reserve_and_release(self):
        with connect() as cluster, reserve(worker_setup(device="cpu").config, Placement(), cluster):
            return len(live_groups())

    def start(self):
        ranks.RankActor = InOrderActor
        self.executor = RayExecutor(worker_setup(device="cpu"))
        return os.getpid(), self.executor.workers[0].pid

    def patches_ray(self):
        return "tokenshard.executors.ray.guest" in sys.modules


def test_a_driver_in_an_actor_leaves_nothing_when_it_closes_or_is_killed():
    replica = ray.remote(num_cpus=0)(Replica).remote()
    assert ray.get(replica.reserve_and_release.remote()) == 1
    assert not live_groups()
    eventually(lambda: not live_actors("Keeper"))

    driver, worker = ray.get(replica.start.remote())
    assert not ray.get(replica.patches_ray.remote())  # the connection is not ours
    os.kill(driver, signal.SIGKILL)
    assert_ended([worker])
    assert_nothing_is_left()  # although the job that made the group, this one, goes on


@pytest.mark.slow
def test_ranks_start_beside_actors_that_hold_all_of_a_node(cluster, monkeypatch):
    @ray.remote(num_cpus=1, num_gpus=1)
    class Trainer:
        pass

    monkeypatch.setattr(ranks, "RankActor", InOrderActor)
    setup = worker_setup(tensor_parallel_size=2, placement_timeout=60)
    with cluster.second_node(gpus=2, CUDA_VISIBLE_DEVICES="5,7") as node:
        trainers = [Trainer.remote(), Trainer.remote()]
        held = ray.get([t.__ray_call__.remote(lambda _: ray.get_gpu_ids()) for t in trainers])
        with pytest.raises(ConfigError, match="beside has 1 actors for 2 ranks"):
            RayExecutor(setup, Placement(beside=trainers[:1]))
        with pytest.raises(ConfigError, match="beside takes Ray actors, not a str"):
            RayExecutor(setup, Placement(beside=[trainers[0], "a name"]))
        placement = Placement(beside=trainers)
        with connect() as connected, reserve(setup.config, placement, connected) as reserved:
            assert reserved.sites == [(node, str(gpu)) for (gpu,) in held]
        with contextlib.closing(RayExecutor(setup, placement)):
            assert [rank["Address"]["NodeID"] for rank in live_actors("InOrder")] == [node, node]
        for trainer in trainers:
            ray.kill(trainer)
