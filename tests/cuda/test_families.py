"""What holds on the CUDA path for every row of the table of families."""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from benchmarks import gpu_counts
from benchmarks.gpu_models import write_config
from tests.compare import assert_same
from tests.cuda.fake_gpu import fake_worker
from tests.cuda.plans import setup_of
from tests.cuda.replays import record_on_tapes
from tests.families import CAUSAL, TABLE, names
from tests.gpu.engines import inline_driver
from tokenshard import SamplingParams
from tokenshard.driver.startup.settings import prepare
from tokenshard.kernels import cuda
from tokenshard.protocol.states import PerSequence
from tokenshard.workers import worker

QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
}


KINDS = "llama", "glm_moe_dsa", "qwen3_5_moe"  # One row has each kind of state.
ROWS = [
    pytest.param(name, marks=() if name in KINDS else pytest.mark.slow)
    for name, row in CAUSAL.items()
    if not row.slow
]


@pytest.mark.parametrize("name", ROWS)
def test_a_step_with_a_new_prompt_is_two_graphs_and_a_few_launches(tiny_models, name):
    config = json.loads(Path(tiny_models(name).folder, "config.json").read_text())
    step = gpu_counts.trace(config, 2, 4, gpu_counts.SAMPLED, prompt=48)
    assert len(step.graphs) == 2 and len(step.outside) <= 30, step.outside


@pytest.mark.parametrize("name", names(TABLE))
def test_no_layer_reads_a_gather_whose_buffer_has_been_reused(tiny_models, name, monkeypatch):
    monkeypatch.setattr(cuda, "reads_blocks", lambda width: True)
    sizes = {"tensor_parallel_size": 2, "max_num_batched_tokens": 256}
    setup = setup_of(tiny_models(name).folder, dtype="bfloat16", **sizes)
    with fake_worker(setup) as (gpu, rank), torch.inference_mode():
        rank.maintenance.wake_cache(1)
        rank._forward._work(rank._forward._buckets[0], adapted=False)()
    assert sum(launch.name == "all_gather" for launch in gpu.launches) > 2


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them compiled")
@pytest.mark.parametrize("name", [*KINDS, "granitemoehybrid-mamba", "gpt_oss"])
def test_a_graph_of_a_prompt_beside_a_decode_has_the_bits_of_eager_steps(
    tiny_models, name, monkeypatch
):
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None)
    monkeypatch.setattr(worker, "warmup_plans", lambda setup: [])
    params = SamplingParams(seed=0, max_tokens=2, return_sample_logits=True)

    def results(**settings):
        """The second step has a decode, the rest of a prompt and a row of padding."""
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "num_kv_blocks": 4}
        with inline_driver(tiny_models(name).folder, "cpu", **sizes, **settings) as driver:
            return driver.generate([[5, 6], [7, 8, 9, 10]], [params, replace(params, max_tokens=1)])

    assert_same(results(), results(enforce_eager=True))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them compiled")
def test_rows_that_pad_a_prompt_leave_recurrent_states_and_drafts_alone(tiny_models, monkeypatch):
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None)
    monkeypatch.setattr(worker, "warmup_plans", lambda setup: [])
    params = SamplingParams(seed=0, max_tokens=3, return_sample_logits=True)
    drafts = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}

    def results(**settings):
        """The first step has three rows of padding, and all the sequences that its graph allows."""
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 10, "num_kv_blocks": 4}
        with inline_driver(tiny_models("qwen3_5").folder, "cpu", **sizes, **settings) as driver:
            return driver.generate([[5, 6], [7, 8, 9, 10, 11]], params)

    assert_same(results(**drafts), results(enforce_eager=True))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them compiled")
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-e2b", "glm4", "smollm3"])
def test_the_triton_kernels_give_the_logits_of_transformers(tiny_models, name, monkeypatch):
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    monkeypatch.setattr(worker, "warmup_plans", lambda setup: [])
    model, prompt = tiny_models(name), [5, 9, 200, 7]
    with inline_driver(model.folder, "cpu", enforce_eager=True, num_kv_blocks=4) as driver:
        (result,) = driver.generate([prompt], {"max_tokens": 1, "return_prompt_logits": True})
    expected = model.oracle()(torch.tensor([prompt])).logits[0, :-1]
    torch.testing.assert_close(torch.tensor(result.prompt_logits), expected, atol=2e-4, rtol=0)


def test_recurrent_states_say_how_large_they_are(tiny_model):
    if not any(isinstance(state, PerSequence) for state in tiny_model.spec.states.values()):
        pytest.skip("it has none")
    setup = replace(setup_of(tiny_model.folder, dtype="bfloat16"), checkpoint=None)
    with fake_worker(setup) as (_, rank):
        pools = rank._states.pools.values()
    [recurrent] = [pool for pool in pools if isinstance(pool.spec, PerSequence)]
    token_bytes = sum(pool.block_bytes / pool.block_size for pool in pools if pool is not recurrent)
    # The inputs of a convolution, which are left out, weigh far more in a tiny model.
    assert 0.25 < recurrent.spec.kv_tokens * token_bytes / recurrent.block_bytes <= 1


def test_recurrent_states_leave_half_of_a_small_cache_to_keys_and_values(tmp_path):
    write_config(QWEN3_5_27B, tmp_path)
    setup = prepare({"model": str(tmp_path)}).setup
    with fake_worker(replace(setup, checkpoint=None)) as (_, rank):
        blocks = rank._states.blocks_within(16 << 30)
        sizes = rank._states._sizes(blocks)
    assert blocks * setup.config.block_size >= 120_000 and sizes["linear_attention"] >= 48
