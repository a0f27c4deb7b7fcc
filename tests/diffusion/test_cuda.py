"""DiffusionGemma on the CUDA path: compiled, on a fake GPU, and in Triton's interpreter."""

import pytest
import torch
from msgspec.structs import replace

from tests.cuda.fake_gpu import MEMORY, fake_worker
from tests.diffusion.gemma import CONVERGING, tiny_gemma
from tests.gpu import workload
from tests.kernels.binaries import compile_for
from tests.ranks import run, threaded_driver
from tokenshard import SamplingParams, decode, encode
from tokenshard.api.config import DType
from tokenshard.kernels import cuda
from tokenshard.protocol.plan import StepPlan
from tokenshard.workers import worker

PARAMS = SamplingParams(seed=2, max_tokens=3, logprobs=2, return_sample_logits=True)


@pytest.mark.slow
def test_steps_never_wait_compile_or_outgrow_the_measured_memory(gemma):
    plans, config = [], CONVERGING | {"max_denoising_steps": 1}
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "max_logprobs": 20}
    constrained = replace(PARAMS, allowed_token_ids=[5, 6], logit_bias={5: 1}, min_tokens=1, n=2)
    scored = replace(PARAMS, prompt_logprobs=20, logprobs_mode="processed_logprobs")
    with threaded_driver(
        gemma,
        lambda plan: plans.append(encode(plan)),
        diffusion_config=config,
        tensor_parallel_size=2,
        **settings,
    ) as driver:
        driver.generate([[5, 6], [7] * 9], [constrained, scored])
        setup = driver.engine.model.setup
    setup = replace(setup, spec=replace(setup.spec, vocab_size=262_144, dtype=DType.BFLOAT16))
    with fake_worker(setup, rank=1, only_largest_graph=True) as (gpu, rank):
        rank.allocate_cache(rank.max_kv_blocks())
        warmed, gpu.replayed = set(gpu.binaries), []
        gpu.forget_peak()
        for index, plan in enumerate(plans):
            with gpu.never_waiting():
                rank.launch(decode(plan, StepPlan))
            if index:
                rank.collect()
    assert gpu.binaries == warmed
    assert gpu.replayed
    assert gpu.peak <= MEMORY * setup.config.gpu_memory_utilization


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off when there is a GPU")
def test_the_triton_kernels_generate_what_the_cpu_does(tmp_path, monkeypatch):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_global_key_value_heads": 1}
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_experts": 2, "top_k_experts": 2}
    model = tiny_gemma(tmp_path, sliding_window=3, **heads, **sizes)
    config = CONVERGING | {"canvas_length": 2, "max_denoising_steps": 2}
    settings = {"diffusion_config": config, "enforce_eager": True, "async_scheduling": False}
    [[expected]] = (result.outputs for result in run(model, [[5, 9, 7]], PARAMS, **settings))
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    [[got]] = (result.outputs for result in run(model, [[5, 9, 7]], PARAMS, **settings))
    assert got.token_ids == expected.token_ids
    workload.assert_close(got.sample_logits, expected.sample_logits, "float32")


@pytest.mark.slow
def test_the_kernels_fit_a_gpu_and_compile_in_the_first_step():
    binaries = compile_for((90, "DiffusionGemma-26B", "bfloat16", 2))
    assert [b for b in binaries if b["late"]] == []
    assert [b for b in binaries if b["spilled"] and b["kernel"] != "_attend"] == []
