"""Every tensor and setting of an adapter is applied, or the adapter is refused by its name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import distance, load, peft_model, saved, tensors_of
from tests.compare import assert_same
from tests.lora.test_families import PARAMS, SHORT
from tests.lora.test_life import SETTINGS, prompt, scores
from tests.ranks import threaded_driver
from tokenshard import ConfigError, InvalidRequestError, WeightUpdateError

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.default.weight", f"{Q}.lora_B.default.weight"


@pytest.fixture(scope="module")
def serving(checkpoint, policies):
    """No refusal may change what this engine's adapter gives."""
    with threaded_driver(checkpoint, tensor_parallel_size=2, **SETTINGS, max_lora_rank=8) as driver:
        load(driver, "a", policies[0])
        before = scores(driver, "a")
        yield driver
        driver.reset_prefix_cache()
        assert list(driver.loras) == ["a"]
        assert driver.stats().restarts == 0
        assert_same(scores(driver, "a"), before)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [3]},
        {"alora_invocation_tokens": [3]},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa_niter_4"},
        {"peft_type": "IA3"},
        {"a_later_variant": {"on": True}},
        {"lora_alpha": "six"},
        {"lora_alpha": float("nan")},
        {"r": 0},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_would_change_the_result_is_named(serving, policies, setting):
    tensors, config = tensors_of(policies[1])
    with pytest.raises(WeightUpdateError, match=next(iter(setting))):
        serving.load_lora("a", tensors, config=config.to_dict() | setting)


@pytest.mark.parametrize("pattern", ["*.q_proj", "(?i)q_proj"])
def test_a_pattern_that_peft_could_not_match_is_refused(serving, policies, pattern):
    tensors, config = tensors_of(policies[1])
    with pytest.raises(WeightUpdateError, match="config is invalid"):
        serving.load_lora("a", tensors, config=config.to_dict() | {"alpha_pattern": {pattern: 4}})


def test_a_tensor_that_cannot_be_applied_is_named(serving, policies):
    tensors, config = tensors_of(policies[1])
    renamed = {name.replace("q_proj", "q_porj"): tensor for name, tensor in tensors.items()}
    for cause, given in {
        "q_porj is no layer.*did you mean.*q_proj": renamed,
        "q_proj has no lora_B": {n: t for n, t in tensors.items() if n != B},
        "lora_A.default.weight holds NaN": tensors | {A: tensors[A] * torch.nan},
        r"A \[3, 72\].*call for \[4, 72\]": tensors | {A: tensors[A][:3], B: tensors[B][:, :3]},
        r"B \[5, 4\]": tensors | {B: tensors[B][:5]},
        "second adapter": tensors | {A.replace("default", "other"): tensors[A]},
        "lm_head.weight is no lora_A": tensors | {"lm_head.weight": tensors[A]},
        "holds no lora_A": {},
        "is empty: gather ZeRO-3's": {name: torch.empty(0) for name in tensors},
        "belongs to an adapter": tensors | {"lora_x.base_layer.weight": tensors[A]},
    }.items():
        with pytest.raises(WeightUpdateError, match=cause):
            serving.load_lora("a", given, config=config)
    with pytest.raises(WeightUpdateError, match=r"model\.norm\.weight.*\[0\]"):
        serving.update_weights({"model.norm.weight": torch.empty(0)})


def test_bad_arguments_are_named(serving, driver, checkpoint, policies, tmp_path):
    tensors, config = tensors_of(policies[1])
    (tmp_path / "adapter_model.bin").touch()
    for cause, arguments in {
        "rank 9, but max_lora_rank allows 8": (
            "a",
            tensors_of(policies[2])[0],
            None,
            tensors_of(policies[2])[1],
        ),
        "need config": ("a", tensors),
        "expected a LoraConfig": ("a", tensors, None, 4),
        "its own config": ("a", tmp_path, None, config),
        "model's own name": (checkpoint, tensors, None, config),
        "name is a short line": ("", tensors, None, config),
        "there is no folder": ("a", tmp_path / "missing"),
        "pickles are never read": ("a", tmp_path),
        "has no adapter_config.json": ("a", checkpoint),
    }.items():
        with pytest.raises(WeightUpdateError, match=cause):
            serving.load_lora(*arguments)
    with pytest.raises(WeightUpdateError, match="start it with enable_lora"):
        load(driver, "a", policies[0])
    with pytest.raises(InvalidRequestError, match="enable_lora is off"):
        driver.generate(prompt("a"))


def test_a_saved_embedding_must_be_the_models_own(serving, checkpoint, tmp_path):
    saved(peft_model(checkpoint, target_modules=["embed_tokens"]), tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    (base,) = (name for name in tensors if "base_layer" in name)
    changed = tensors[base].clone()
    changed[-1, -1] += 1
    for weight in changed, torch.cat([tensors[base], changed[:1]]):
        save_file(tensors | {base: weight}, path)
        with pytest.raises(WeightUpdateError, match=r"embed_tokens\.base_layer\.weight differs"):
            serving.load_lora("a", tmp_path)


def test_slots_can_be_kept_for_some_layers_alone(checkpoint, policies):
    with pytest.raises(ConfigError, match="no layer 'qv_proj'"):
        threaded_driver(checkpoint, **SETTINGS, lora_target_modules=["qv_proj"])
    with threaded_driver(checkpoint, **SETTINGS, lora_target_modules=["qkv_proj"]) as driver:
        with pytest.raises(WeightUpdateError, match=r"o_proj\.weight, which lora_target_modules"):
            load(driver, "a", policies[0])
        load(driver, "a", policy := peft_model(checkpoint, target_modules=["q_proj", "v_proj"]))
        assert distance(*driver.generate(prompt("a", SHORT), PARAMS), policy) < 2e-4


def test_experts_may_be_saved_one_by_one_and_have_a_rank_limit_of_their_own(tiny_models):
    folder = tiny_models("qwen3_moe").folder
    policy = peft_model(folder, target_modules=[], target_parameters=["experts.down_proj"])
    (stacked, config), apart = tensors_of(policy), {}
    for name, tensor in stacked.items():
        count = policy.config.num_experts
        each = (
            tensor.chunk(count) if "lora_A" in name else tensor.unflatten(1, (-1, count)).unbind(2)
        )
        apart |= {name.replace("experts", f"experts.{e}.down_proj"): t for e, t in enumerate(each)}
    with threaded_driver(folder, **SETTINGS, max_expert_lora_rank=4) as driver:
        driver.load_lora("a", apart, config=config.to_dict() | {"target_parameters": None})
        assert distance(*driver.generate(prompt("a", SHORT), PARAMS), policy) < 2e-4
        with pytest.raises(WeightUpdateError, match="max_expert_lora_rank allows 8"):
            load(driver, "a", peft_model(folder, r=5))


def test_start_up_names_a_bad_adapter_or_setting(checkpoint, policies, tiny_models, tmp_path):
    good = saved(policies[2], tmp_path / "good")
    bad = saved(policies[0], tmp_path / "bad")
    config = tmp_path / "bad" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    for cause, settings in {
        "adapter 'b': use_dora": {"lora_modules": [f"b={bad}"]},
        "expected NAME=PATH": {"lora_modules": [good]},
        "names 'g' twice": {"lora_modules": [f"g={good}", json.dumps({"name": "g", "path": good})]},
        "max_lora_rank allows 8": {"lora": good, "max_lora_rank": 8},
        "lora_dtype=bfloat16": {"enable_lora": True, "lora_dtype": "bfloat16"},
    }.items():
        with pytest.raises(ConfigError, match=cause):
            threaded_driver(checkpoint, num_kv_blocks=64, **settings)
    with pytest.raises(ConfigError, match="diffusion model's encoder and decoder"):
        threaded_driver(tiny_models("diffusion_gemma").folder, enable_lora=True)
