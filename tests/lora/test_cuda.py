"""Adapters on the CUDA back end: in Triton's interpreter, on a fake GPU, and compiled."""

import pytest
import torch
from msgspec.structs import replace

from tests.adapters import load_random
from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.cuda.fake_gpu import fake_worker
from tests.cuda.plans import setup_of
from tests.cuda.replays import Tape, record_on_tapes
from tests.gpu import workload
from tests.kernels.binaries import compile_for, of_kernel
from tests.kernels.lora_launches import ADAPTED
from tests.mixtures import GRANITE_MOE
from tests.ranks import threaded_driver
from tokenshard import SamplingParams
from tokenshard.kernels import cuda
from tokenshard.kernels.lora import Factors
from tokenshard.workers import worker
from tokenshard.workers.warmup import warmup_plans

PARAMS = SamplingParams(seed=3, max_tokens=3, logprobs=2)
PROMPTS = [{"token_ids": [5, 17, 3], "lora": name} for name in ("some", None, "all")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    small = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= GRANITE_MOE | {"num_hidden_layers": 1, "num_local_experts": 4}
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe", **small)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off")
@pytest.mark.slow
def test_interpreted_kernels_give_the_cpus_scores_and_the_same_bits_in_graphs(model, monkeypatch):
    def run(*batches, **settings):
        settings |= {"enable_lora": True, "max_loras": 2, "max_num_seqs": 4, "num_kv_blocks": 8}
        with threaded_driver(model, max_num_batched_tokens=9, **settings) as driver:
            load_random(driver)
            return [result for batch in batches for result in driver.generate(batch, PARAMS)]

    on_cpu = run(PROMPTS)
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    alone = run(*([prompt] for prompt in PROMPTS), enforce_eager=True)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: Tape)
    # The last two meet one bucket with an adapter and without, and each has a sampling graph.
    assert_same(run(PROMPTS, PROMPTS[:1], PROMPTS[1:2]), alone + alone[:2])
    for result, reference in zip(alone, on_cpu, strict=True):
        got, expected = (each.outputs[0].logprobs.top_logprobs for each in (result, reference))
        workload.assert_close(got, expected, "float32")


@pytest.mark.parametrize("is_eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_step_with_an_adapter_in_its_slot_neither_waits_nor_compiles(model, is_eager):
    setup = setup_of(model, enable_lora=True, dtype="bfloat16", enforce_eager=is_eager)
    plan = warmup_plans(setup)[0]
    adapted = replace(plan, joins=[replace(join, lora=(0, "digest")) for join in plan.joins])
    with fake_worker(setup) as (gpu, rank):
        rank.allocate_cache(4)
        compiled, factors = (
            set(gpu.binaries),
            Factors(torch.ones(1, 2, 32), torch.ones(1, 32, 2), 1),
        )
        rank._adapters.loaded["digest"] = {"model.layers.0.self_attn.q_proj.weight": factors}
        rank.launch(adapted)
        with gpu.never_waiting():
            rank.launch(adapted)
    assert gpu.binaries == compiled


@pytest.mark.slow
def test_the_kernels_fit_a_gpu_and_compile_in_the_first_step():
    binaries = compile_for((90, *ADAPTED, "bfloat16", 2))
    assert [binary for binary in binaries if binary["spilled"] or binary["late"]] == []
    for binary in of_kernel(binaries, "_shrink") + of_kernel(binaries, "_expand"):
        assert binary["fused_multiply_adds"] == 0
        assert binary["tensor_ops"] or binary["constants"]["LOOKS_UP"]
