"""The names that trainers give their weights mean the same in loading and in every update."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file, save_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.ranks import threaded_driver
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.training import WeightSender
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.names import model_name

Q = "model.layers.0.self_attn.q_proj"
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
SETTINGS = {"tensor_parallel_size": 2, "num_kv_blocks": 32}


def logits(driver):
    (result,) = driver.generate([[5, 6, 7, 8]], {"return_prompt_logits": True, "max_tokens": 1})
    return result.prompt_logits.tobytes()


def logits_of(folder):
    with threaded_driver(str(folder), **SETTINGS) as driver:
        return logits(driver)


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("older"), seed=1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"module._orig_mod.{Q}.bias", f"{Q}.bias"),
        (f"_fsdp_wrapped_module.{Q}._fsdp_wrapped_module.weight", f"{Q}.weight"),
        (f"pretrained_model.base_model.model.{Q}.base_layer.weight", f"{Q}.weight"),
        ("base_model.model.lm_head.modules_to_save.default.weight", HEAD),
        ("base_model.model.lm_head.modules_to_save.weight", HEAD),
        ("_forward_module.model.model.norm.weight", NORM),
        ("model.lm_head.weight", HEAD),
        ("embed_tokens.weight", EMBEDDING),
        ("base_model.model.model.embed_tokens.token_adapter.base_layer.weight", EMBEDDING),
        ("model.layers.0.self_attn.modules_to_save.default.q_proj.weight", f"{Q}.weight"),
        ("model.language_model.language_model.norm.weight", NORM),
        ("module.language_model.model.language_model.embed_tokens.weight", EMBEDDING),
        ("model.language_model.language_model.lm_head.weight", HEAD),
        ("model.language_model.language_model.visual.merger.norm.weight", None),
        ("model.language_model.mtp.fc.weight", None),
        ("base_model.model.lm_head.original_module.weight", None),
        ("module.v_head.summary.bias", None),
        ("model.rotary_emb.inv_freq", None),
        (f"{Q}.weight_scale", f"{Q}.weight_scale"),
        (f"{Q}.pre_quant_scale", f"{Q}.pre_quant_scale"),
        ("score.weight", "score.weight"),
    ],
)
def test_a_name_loses_its_wrappers_and_nothing_else(given, expected):
    assert model_name(given) == expected


def test_a_wrapped_model_with_a_value_head_loads_and_updates(checkpoint, older, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    trainer = torch.nn.ModuleDict({"pretrained_model": model, "v_head": torch.nn.Linear(72, 1)})
    wrapped = {name: t.detach() for name, t in torch.nn.DataParallel(trainer).named_parameters()}
    assert {"_checkpoint_wrapped_module", "_orig_mod"} <= set(".".join(wrapped).split("."))
    save_file(wrapped, folder / "model.safetensors")

    expected, sender = logits_of(checkpoint), WeightSender(2)
    assert logits_of(folder) == expected
    with threaded_driver(checkpoint, **SETTINGS) as driver:
        for source in lambda: folder, lambda: wrapped, lambda: sender.send(wrapped):
            driver.update_weights(older)
            assert logits(driver) != expected
            driver.update_weights(source())
            sender.wait()
            assert logits(driver) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"base_model.model.{Q}.lora_B.default.weight", "lora_B.*merge_and_unload"),
        ("_fsdp_wrapped_module._flat_param", "_flat_param.*Gather whole tensors"),
        (f"module.{NORM}", "two different values"),
    ],
)
def test_tensors_that_would_change_the_result_are_refused(name, message, older, folder, tensors):
    tensors[name] = torch.ones(72)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=message):
        threaded_driver(str(folder))
    sender = WeightSender(2)
    with threaded_driver(older, **SETTINGS) as driver:
        before = logits(driver)
        for source in lambda: folder, lambda: tensors, lambda: sender.send(tensors):
            with pytest.raises(WeightUpdateError, match=message):
                driver.update_weights(source())
            sender.wait()
        assert logits(driver) == before


def test_a_value_head_alone_is_no_update(checkpoint):
    refusal = pytest.raises(WeightUpdateError, match="holds no tensors")
    with threaded_driver(checkpoint, **SETTINGS) as driver, refusal:
        driver.update_weights({"v_head.summary.weight": torch.ones(1, 72)})


def test_an_unknown_prefix_is_pointed_out(folder, tensors):
    save_file({f"actor.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    refusal = pytest.raises(ConfigError, match=f"it has actor.{NORM}, whose prefix")
    with open_checkpoint(str(folder), None) as checkpoint, refusal:
        checkpoint.read(NORM, (72,), (slice(None),))


def test_a_tied_pair_may_be_saved_under_the_heads_name(tmp_path):
    tied = tiny_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    head_only = tiny_checkpoint(tmp_path / "head", seed=1, tie_word_embeddings=True)
    expected = logits_of(tied)
    with threaded_driver(head_only, **SETTINGS) as driver:
        model = transformers.AutoModelForCausalLM.from_pretrained(tied)
        save_model(model, f"{head_only}/model.safetensors")
        driver.update_weights(head_only)
        assert logits(driver) == logits_of(head_only) == expected


def test_an_untied_head_never_stands_in_for_the_embedding(folder):
    edit_weights(folder, lambda tensors: tensors.pop(EMBEDDING))
    with pytest.raises(ConfigError, match=f"has no tensor {EMBEDDING}"):
        threaded_driver(str(folder))


def test_a_tied_pair_that_differs_in_one_ranks_slice_is_refused(tmp_path):
    def edit(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1, -1] += 1

    edit_weights(tiny_checkpoint(tmp_path, tie_word_embeddings=True), edit)
    with pytest.raises(ConfigError, match="but they differ"):
        threaded_driver(str(tmp_path), **SETTINGS)


@pytest.mark.parametrize("tied", [False, True])
def test_a_merged_policy_with_trainable_tokens_is_an_update(tied, tmp_path):
    model = tiny_checkpoint(tmp_path / "base", tie_word_embeddings=tied)
    lora = peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[6, 7])
    policy = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), lora)
    for name, tensor in policy.state_dict().items():
        if "trainable_tokens_delta" in name:
            tensor.add_(0.5)
    policy.merge_adapter()
    state = policy.state_dict()
    sent = {n: t for n, t in state.items() if "lora_" not in n and "trainable_tokens_" not in n}
    with threaded_driver(model, **SETTINGS) as driver:
        before = logits(driver)
        driver.update_weights(sent)
        policy.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert logits(driver) == logits_of(tmp_path / "merged") != before
