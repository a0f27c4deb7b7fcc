"""What only a real device can show: its arithmetic, its compiler, its syncs and its memory."""

import subprocess
import sys

import msgspec
import pytest
import torch
import triton
from safetensors.torch import load_file

from tests.driver.faults import Killer
from tests.gpu import workload
from tests.gpu.engines import alone, assert_same_as_alone, inline_driver
from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.kernels.transfer import to_host
from tokenshard.protocol.weight_transfer import WeightBroadcast
from tokenshard.training import WeightSender

TRAINER = """
import sys, msgspec
from safetensors.torch import load_file
from tokenshard.training import WeightSender

sender = WeightSender(1, device="cuda:0", timeout=60)
print(msgspec.json.encode(sender.send(load_file(sys.argv[1], "cuda:0"))).decode(), flush=True)
sender.wait()
"""


def only_on_gpu(device):
    if device != "cuda":
        pytest.skip("means nothing on the CPU")


@pytest.mark.parametrize("numerics", ["exact", "fast"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_logits_are_close_to_the_cpu_engine(model, device, dtype, numerics):
    if (dtype, numerics) != ("float32", "fast"):
        only_on_gpu(device)
    _, expected = alone(model.folder, "cpu", 40)
    with inline_driver(model.folder, device, dtype=dtype, numerics=numerics) as driver:
        workload.assert_close(workload.logits(driver), expected, dtype)


def test_steps_neither_compile_nor_wait_for_the_device(model, device, monkeypatch):
    only_on_gpu(device)
    compiled = []
    with inline_driver(model.folder, device, num_speculative_tokens=2, max_restarts=0) as driver:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: compiled.append(facts)
        )
        torch.cuda.set_sync_debug_mode("error")  # the event that `collect` waits for is exempt
        try:
            results = driver.generate(*workload.requests(model.longest))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert {choice.finish_reason for r in results for choice in r.outputs} <= {"length", "stop"}
    assert [facts["repr"] for facts in compiled] == []


def test_a_large_tensor_reaches_pageable_memory_whole(device):
    only_on_gpu(device)
    flat = torch.arange(25_000_001, dtype=torch.int32, device=device)
    assert torch.equal(host := to_host(flat), flat.cpu()) and not host.is_pinned()


@pytest.mark.parametrize("way", ["dict", "nccl", "shared"])
def test_weights_on_a_gpu_update_an_engine_and_its_backup(model, device, way):
    only_on_gpu(device)
    if way == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("the sender needs a GPU of its own")
    own = "cuda:1" if way == "nccl" else "cuda:0"
    tensors = load_file(f"{model.retrained}/model.safetensors", device=own)
    sender = WeightSender(1, device=own)
    with inline_driver(model.folder, device) as driver:
        driver.update_weights(tensors if way == "dict" else sender.send(tensors), "default")
        sender.wait()
        assert_same_as_alone(driver, model.retrained, device, model.longest)
        Killer(driver).kill()
        assert_same_as_alone(driver, model.retrained, device, model.longest)
        assert driver.stats().restarts == 1


def test_a_trainer_on_the_same_gpu_updates_an_engine_by_cuda_ipc(model, device):
    only_on_gpu(device)
    command = [sys.executable, "-c", TRAINER, f"{model.retrained}/model.safetensors"]
    with inline_driver(model.folder, device) as driver:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
            offer = msgspec.json.decode(trainer.stdout.readline(), type=WeightBroadcast)
            driver.update_weights(offer, "default")
        assert trainer.returncode == 0
        assert_same_as_alone(driver, model.retrained, device, model.longest)


def test_the_heaviest_requests_fit_beside_a_cache_that_takes_all_it_may(model, device):
    only_on_gpu(device)
    share, total = 0.25, torch.cuda.mem_get_info()[1]
    params = SamplingParams(
        max_tokens=2,
        top_p=0.9,
        repetition_penalty=1.2,
        logprobs=1024,
        prompt_logprobs=1024,
        return_prompt_logits=True,
        return_sampling_mask=True,
    )
    # So many sequences that memory, and not their length, bounds the cache.
    config = EngineConfig(
        model.folder, executor="inline", gpu_memory_utilization=share, max_num_seqs=2048
    )
    with Driver(config) as driver:
        torch.cuda.reset_peak_memory_stats()
        driver.generate([[5 + row] * 4000 for row in range(3)], params)
        assert driver.stats().restarts == 0
        assert 0.5 * share * total < torch.cuda.max_memory_allocated() <= share * total
