"""Ranks on a cluster of two nodes, the second of which claims to have two GPUs."""

import contextlib
import os

import pytest
import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group

from tests.integration import workload
from tests.integration.clusters import live_actors
from tests.integration.scripted import ScriptedWorker, worker_setup
from tokenshard import Driver, Placement
from tokenshard.executors.ray import RayExecutor, ranks
from tokenshard.executors.ray.actor import RankActor, gpu_index

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def _second_node(_shared_connection):
    with _shared_connection.second_node(gpus=2, CUDA_VISIBLE_DEVICES="5,3"):
        yield


def test_ranks_on_two_nodes_give_the_same_bits(checkpoint):
    group = placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
    config = workload.config(checkpoint, "cpu", tensor_parallel_size=2)
    with Driver(config, placement=Placement(group, cpus_per_worker=1)) as driver:
        assert len({actor["Address"]["NodeID"] for actor in live_actors()}) == 2
        workload.assert_serves(driver, checkpoint)
    remove_placement_group(group)


class GpuSpyActor(RankActor):
    def build_worker(self, setup, group, device):
        worker = ScriptedWorker(group, device, runs_ahead=False)
        [gpu] = ray.get_gpu_ids()
        worker.platform = f"{gpu} is {gpu_index(gpu)} of {os.environ['CUDA_VISIBLE_DEVICES']}"
        return worker


@pytest.mark.skipif(torch.cuda.is_available(), reason="makes up GPUs")
def test_auto_reserves_the_clusters_gpus_and_each_rank_sees_all_of_them(monkeypatch):
    monkeypatch.setattr(ranks, "RankActor", GpuSpyActor)
    with contextlib.closing(RayExecutor(worker_setup(tensor_parallel_size=2))) as executor:
        assert {w.platform for w in executor.workers} == {"5 is 0 of 5,3", "3 is 1 of 5,3"}
