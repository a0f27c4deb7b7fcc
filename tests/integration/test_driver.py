"""A real model on Ray actors."""

import os
import sys
import tomllib

import msgspec
import pytest
import torch

from tests.integration import workload
from tests.integration.clusters import ROOT, live_actors, live_groups
from tests.integration.processes import assert_ended, is_running
from tests.integration.scripted import RunAheadModelActor
from tokenshard import Driver, EngineConfig
from tokenshard.driver.executors.ray import ranks

pytestmark = pytest.mark.usefixtures("private_ray")


def check_bits(checkpoint, device, size, **settings):
    """Returns the workers that the driver started and ended with."""
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    settings |= {"executor": "ray", "tensor_parallel_size": size}
    with Driver(workload.config(checkpoint, device, **settings)) as driver:
        first = driver.workers
        assert len({worker.pid for worker in first} - {os.getpid()}) == size
        assert all(worker.device.startswith(device) for worker in first)
        workload.assert_as_expected(workload.run(driver), checkpoint, device)
        last = driver.workers
    assert not live_actors()
    assert not live_groups()
    assert_ended(worker.pid for worker in last)
    return first, last


@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "replicated"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_output_has_the_same_bits_at_any_size(checkpoint, device, size, sharded):
    first, last = check_bits(checkpoint, device, size, enable_batch_sharded_sampling=sharded)
    assert first == last


def test_launching_ahead_as_on_cuda_changes_no_bit(checkpoint, monkeypatch):
    monkeypatch.setattr(ranks, "RankActor", RunAheadModelActor)
    first, last = check_bits(checkpoint, "cpu", 2)
    assert first == last


KILL_ONCE = """
import os, pathlib, signal

class KillOnce:
    def __call__(self, scores, params, history, position):
        fuse = pathlib.Path(__file__).with_name("fuse")
        if params.seed == 4 and position == 3 and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return scores
"""


def test_a_rank_killed_while_decoding_costs_no_bit(checkpoint, device, tmp_path, monkeypatch):
    # This Ray is running already, and only the driver's sys.path leads to the extension.
    (tmp_path / "kill_once.py").write_text(KILL_ONCE)
    (tmp_path / "fuse").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "kill_once", raising=False)
    first, last = check_bits(checkpoint, device, 2, logits_processors=("kill_once:KillOnce",))
    assert not (tmp_path / "fuse").exists()
    assert not {worker.pid for worker in first} & {worker.pid for worker in last}
    assert not any(is_running(worker.pid) for worker in first)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
def test_the_example_settings_are_valid(path):
    settings = tomllib.loads(path.read_text())
    assert settings.keys() <= set(EngineConfig.__struct_fields__)
    msgspec.convert(settings | {"model": "any"}, EngineConfig)
