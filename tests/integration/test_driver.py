"""A real model on Ray actors. Actors are slow to start, so most tests share one driver."""

import contextlib
import os
import signal
import subprocess
import sys
import tomllib

import msgspec
import pytest
import ray
import torch
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint
from tests.integration.clusters import ROOT
from tests.integration.processes import eventually, is_running
from tests.integration.scripted import RunAheadModelActor
from tests.integration.workload import assert_serves, on_ray, pids
from tokenshard import EngineConfig, WeightUpdateError
from tokenshard.executors.ray import ranks
from tokenshard.protocol.weight_transfer import WeightBroadcast

pytestmark = pytest.mark.usefixtures("_private_connection")

NORM = "model.norm.weight"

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

# Sends a checkpoint twice, and dies halfway through the second time.
TRAINER = """
import os, sys, msgspec, torch
from safetensors.torch import load_file
from tokenshard.training import WeightSender

class Fatal(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *rest):
        if function.__name__ == "copy_":
            os._exit(9)
        return super().__torch_function__(function, *rest)

def send(tensors):
    print(msgspec.json.encode(sender.send(tensors)).decode(), flush=True)
    sender.wait()

sender = WeightSender(receivers=2, device=sys.argv[2])
tensors = load_file(sys.argv[1] + "/model.safetensors")
send(tensors)
input()
halfway = list(tensors)[9]
send({name: t.as_subclass(Fatal) if name == halfway else 2 * t for name, t in tensors.items()})
"""


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.fixture(scope="module")
def fuse(tmp_path_factory):
    """While this file exists, a request of the workload kills its rank in the middle of a step."""
    folder = tmp_path_factory.mktemp("extension")
    (folder / "kill_once.py").write_text(KILL_ONCE)
    with pytest.MonkeyPatch.context() as patch:
        # This Ray is running already, and only the driver's sys.path leads to the extension.
        patch.syspath_prepend(folder)
        yield folder / "fuse"


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def shared(request, checkpoint, fuse, _private_connection):
    extensions = {"logits_processors": ("kill_once:KillOnce",)}
    with on_ray(checkpoint, request.param, 2, **extensions) as driver:
        yield driver


@pytest.fixture
def two_ranks(shared, checkpoint):
    yield shared
    shared.update_weights(checkpoint, "default")


def test_two_ranks_give_the_bits_of_one(two_ranks, checkpoint):
    before = pids(two_ranks)
    assert_serves(two_ranks, checkpoint)
    assert pids(two_ranks) == before


def test_updates_from_the_object_store_and_from_a_folder(two_ranks, checkpoint, newer):
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (checkpoint, newer))
    for source, folder in [
        ([(name, ray.put(tensor)) for name, tensor in new.items()], newer),
        (ray.put(old), checkpoint),
        (newer, newer),
    ]:
        two_ranks.update_weights(source, "default")
        assert_serves(two_ranks, folder)
    two_ranks.sleep(level=2)
    two_ranks.wake_up()
    assert_serves(two_ranks, newer)


@pytest.mark.slow
def test_a_broadcast_outlives_its_trainer_and_then_a_rank(two_ranks, newer, fuse, monkeypatch):
    on_gpu = two_ranks.config.device == "cuda" and torch.cuda.device_count() > 2
    command = [sys.executable, "-c", TRAINER, newer, "cuda:2" if on_gpu else "cpu"]
    first = pids(two_ranks)

    def next_broadcast():
        return msgspec.json.decode(trainer.stdout.readline(), type=WeightBroadcast)

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer,
        contextlib.ExitStack() as cleanup,
    ):
        cleanup.callback(trainer.kill)
        two_ranks.update_weights(next_broadcast(), "default")
        trainer.stdin.write(b"\n")
        trainer.stdin.flush()
        with pytest.raises(WeightUpdateError, match="the broadcast failed"):
            two_ranks.update_weights(next_broadcast())
        assert (trainer.wait(), pids(two_ranks)) == (9, first)
    assert_serves(two_ranks, newer)

    # The new ranks launch ahead, as on CUDA, which must change no bit either.
    monkeypatch.setattr(ranks, "RankActor", RunAheadModelActor)
    fuse.touch()
    assert_serves(two_ranks, newer)
    assert not fuse.exists()
    assert not any(map(is_running, first))


@pytest.mark.slow
def test_a_rank_that_dies_asleep_comes_back_with_a_partial_update(two_ranks, checkpoint, newer):
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (checkpoint, newer))
    two_ranks.update_weights(new | {NORM: old[NORM]})
    two_ranks.update_weights({NORM: new[NORM]}, "default")
    two_ranks.sleep()
    restarts = two_ranks.stats().restarts
    os.kill(two_ranks.workers[1].pid, signal.SIGKILL)
    eventually(lambda: two_ranks.stats().restarts > restarts)
    two_ranks.wake_up()
    assert_serves(two_ranks, newer)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
def test_the_example_settings_are_valid(path):
    settings = tomllib.loads(path.read_text())
    assert settings.keys() <= set(EngineConfig.__struct_fields__)
    msgspec.convert(settings | {"model": "any"}, EngineConfig)
