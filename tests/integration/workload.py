"""Requests that ask for every output, and what one rank without Ray makes of them."""

import contextlib
import functools
import os

import pytest
import torch
from msgspec.structs import replace

from tests.compare import assert_same
from tests.integration.clusters import live_actors, live_groups
from tests.integration.processes import assert_ended
from tokenshard import Driver, EngineConfig, SamplingParams

PROMPTS = [[5, 17, 3, 40, 9], list(range(10, 50)), [7], [30, 31, 30, 31, 30]]
OUTPUTS = {
    "max_tokens": 6,
    "ignore_eos": True,
    "logprobs": 3,
    "prompt_logprobs": 2,
    "return_sampling_mask": True,
    "return_prompt_logits": True,
    "return_sample_logits": True,
}
PARAMS = [
    SamplingParams(seed=1, top_k=5, **OUTPUTS),
    SamplingParams(seed=2, top_p=0.9, n=2, logprobs_mode="processed_logprobs", **OUTPUTS),
    SamplingParams(seed=3, temperature=0, **OUTPUTS),
    SamplingParams(
        seed=4, top_k=20, repetition_penalty=1.3, structured_outputs={"regex": "[a-z ]+"}, **OUTPUTS
    ),
]


def config(checkpoint, device, **settings):
    small = {"max_model_len": 64, "max_num_batched_tokens": 32, "num_kv_blocks": 64}
    return EngineConfig(model=checkpoint, device=device, **small, **settings)


def run(driver):
    """One request alone, so that some ranks own nothing, and then all of them."""
    return driver.generate(PROMPTS[:1], PARAMS[:1]) + driver.generate(PROMPTS, PARAMS)


@functools.cache
def expected(checkpoint, device):
    with Driver(config(checkpoint, device, executor="inline")) as driver:
        return run(driver)


def assert_as_expected(results, checkpoint, device):
    for result, reference in zip(results, expected(checkpoint, device), strict=True):
        assert all(len(choice.sampling_mask) == 6 for choice in result.outputs)
        # Some engines have a processor that kills a rank and edits no score.
        settings = replace(result.sampling_settings, extensions=())
        assert_same(replace(result, sampling_settings=settings), reference)


@contextlib.contextmanager
def on_ray(checkpoint, device, size, **settings):
    """A driver that must leave nothing behind."""
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    settings |= {"executor": "ray", "tensor_parallel_size": size}
    with Driver(config(checkpoint, device, **settings)) as driver:
        assert len(pids(driver) - {os.getpid()}) == size
        assert all(worker.device.startswith(device) for worker in driver.workers)
        yield driver
    assert not live_actors()
    assert not live_groups()
    assert_ended(pids(driver))


def pids(driver):
    return {worker.pid for worker in driver.workers}


def assert_serves(driver, folder):
    assert_as_expected(run(driver), folder, driver.config.device.value)
