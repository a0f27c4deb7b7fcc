"""Adapters of every family give PEFT's logprobs, and the same bits however they are run."""

import peft
import pytest
from msgspec.structs import replace

from tests.adapters import distance, load, peft_model, saved
from tests.compare import assert_same
from tests.families import CAUSAL
from tests.ranks import PLAINEST, run, threaded_driver
from tests.test_families import speculation
from tests.test_score_heads import assert_close, expected, rewards_with, with_score_head
from tests.workers.oracle import EVERYTHING, PROMPT

PARAMS = replace(EVERYTHING, max_tokens=4)
SHORT = PROMPT[:37]
SMALL = {"num_kv_blocks": 64, "max_num_seqs": 4}
QUICK = "deepseek_v3", "qwen3_5"
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def run_alone(folder, policy, tmp_path):
    settings = SMALL | PLAINEST | {"enforce_eager": True, "lora": saved(policy, tmp_path)}
    return run(folder, [SHORT], PARAMS, **settings)[0]


def test_all_linear_gives_pefts_logprobs(tiny_model, tmp_path):
    policy = peft_model(tiny_model.folder)
    alone = run_alone(tiny_model.folder, policy, tmp_path)
    assert distance(alone, policy) < 2e-4
    with policy.disable_adapter():
        assert distance(alone, policy) > 1e-2


@pytest.mark.parametrize(
    "row", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CAUSAL]
)
def test_the_bits_are_the_same_among_other_adapters_with_drafts_on_three_ranks(
    tiny_models, row, tmp_path
):
    folder = tiny_models(row).folder
    policy, other = peft_model(folder), peft_model(folder, seed=1, r=17)
    settings = SMALL | speculation(tiny_models(row)) | {"max_num_batched_tokens": 33}
    settings |= {"enable_lora": True, "max_loras": 3, "max_lora_rank": 20}
    with threaded_driver(folder, tensor_parallel_size=3, **settings) as driver:
        load(driver, "other", other)
        load(driver, "own", policy, "default")
        prompts = [{"token_ids": SHORT, "lora": name} for name in ("other", None, "own")]
        _, base, mixed = driver.generate(prompts, PARAMS)
        assert_same([base], driver.generate([SHORT], PARAMS))
    assert_same(mixed, run_alone(folder, policy, tmp_path))


ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
PATTERNS = {
    "rank_pattern": {r"1\.mlp\.up_proj": 9, "up_proj": 2},
    "alpha_pattern": {"^model.layers.0.*": 1},
}


def parameters(*names, **config):
    return {"target_modules": [], "target_parameters": list(names)} | config


TARGETS = {
    "tied embedding and head": ("llama-biased", ENDS),
    "tied adapters, scaled and capped": ("gemma2", ENDS | {"ensure_weight_tying": True}),
    "rslora": ("qwen3", {"target_modules": ["lm_head", "k_proj", "up_proj"], "use_rslora": True}),
    "patterns": ("llama", PATTERNS),
    "experts and router": ("qwen3_5_moe", parameters(*STACKS, "mlp.gate.weight")),
    "down alone": ("qwen3_5_moe", parameters(STACKS[1], rank_pattern={"experts.down_proj": 7})),
    "interleaved and transposed experts": ("gpt_oss", parameters(*STACKS)),
    "ungated experts": ("nemotron_h-latent", parameters("experts.up_proj", "experts.down_proj")),
}


@pytest.mark.parametrize(("row", "config"), TARGETS.values(), ids=TARGETS)
def test_other_targets_and_scales_are_pefts_too(tiny_models, row, config, tmp_path):
    folder = tiny_models(row).folder
    policy = peft_model(folder, **config)
    settings = SMALL | {"lora_modules": [f"own={saved(policy, tmp_path)}"]}
    prompts = [{"token_ids": SHORT, "lora": name} for name in (None, "own")]
    base, alone = run(folder, prompts, PARAMS, **settings | PLAINEST)
    assert distance(alone, policy) < 2e-4 < 1e-2 < distance(base, policy)
    assert_same(run(folder, prompts, PARAMS, tensor_parallel_size=2, **settings), [base, alone])


@pytest.mark.parametrize("row", QUICK)
def test_fast_numerics_are_as_close_to_peft(tiny_models, row, tmp_path):
    policy = peft_model(folder := tiny_models(row).folder)
    settings = SMALL | {"numerics": "fast", "tensor_parallel_size": 2}
    (result,) = run(folder, [SHORT], PARAMS, lora=saved(policy, tmp_path), **settings)
    assert distance(result, policy) < 2e-4


def test_a_reward_models_adapter_may_add_to_its_score_head(checkpoint, tmp_path):
    base = with_score_head(checkpoint, tmp_path / "model")
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "score"], init_lora_weights=False)
    policy = peft.get_peft_model(base, config)
    found = rewards_with(tmp_path / "model", lora=saved(policy, tmp_path), tensor_parallel_size=2)
    assert_close(found, expected(policy))
