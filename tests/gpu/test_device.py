"""What only a real device can show: its arithmetic, its compiler, its syncs and its memory."""

import pytest
import torch
import triton

from tests.gpu import workload
from tests.gpu.engines import alone, inline_driver
from tokenshard import Driver, EngineConfig, SamplingParams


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
