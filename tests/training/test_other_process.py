"""Weights from a trainer's own process, which shares its memory with the ranks."""

import contextlib
import os
import subprocess
import sys

import msgspec
import pytest
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint
from tests.ranks import run, threaded_driver
from tokenshard import WeightUpdateError
from tokenshard.protocol.weight_transfer import WeightBroadcast

REQUEST = [[5, 17, 3]], {"seed": 1, "max_tokens": 4, "logprobs": 2}
TRAINER = """
import os, signal, sys
import msgspec, torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from tokenshard import WeightUpdateError
from tokenshard.collectives import shared_memory
from tokenshard.training import WeightSender

def send(tensors):
    print(msgspec.json.encode(sender.send(tensors)).decode(), flush=True)
    sender.wait()

def spread(placement):
    return {name: DTensor.from_local(t, mesh, [placement]) for name, t in tensors.items()}

torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh, tensors, sender = init_device_mesh("cpu", (2,)), load_file(sys.argv[1]), WeightSender(2)
try:
    sender.send(spread(Shard(0)))
except WeightUpdateError as error:
    print(error, flush=True)
send(spread(Replicate()))
shared_memory.settle = lambda data: os.kill(os.getpid(), signal.SIGKILL)
send({name: 2 * tensor for name, tensor in tensors.items()})
"""


def mapped_buffers():
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "memfd:tokenshard" in line]


def test_whole_tensors_arrive_and_a_killed_trainer_leaves_no_memory(checkpoint, tmp_path):
    newer = tiny_checkpoint(tmp_path, seed=1)
    file, segments = f"{newer}/model.safetensors", set(os.listdir("/dev/shm"))
    command = [sys.executable, "-c", TRAINER, file]
    with (
        threaded_driver(checkpoint, tensor_parallel_size=2) as driver,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(trainer.kill)

        def update():
            offer = msgspec.json.decode(trainer.stdout.readline(), type=WeightBroadcast)
            driver.update_weights(offer)

        name, _, advice = trainer.stdout.readline().partition(" is sharded")
        assert name in load_file(file) and "full_tensor()" in advice
        update()
        with pytest.raises(WeightUpdateError, match=r"(the broadcast|the sender's memory) failed"):
            update()
        served = driver.generate(*REQUEST)[0].outputs[0].logprobs
        assert mapped_buffers() == []
    assert served == run(newer, *REQUEST)[0].outputs[0].logprobs
    assert not [name for name in set(os.listdir("/dev/shm")) - segments if "torch" in name]
