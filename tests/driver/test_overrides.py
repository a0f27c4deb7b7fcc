"""The settings that choose a model's files, or take their place."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoints import EOS, VOCAB, edit_config, tiny_checkpoint
from tests.ranks import run
from tests.server.harness import MESSAGES
from tokenshard import ConfigError, Driver
from tokenshard.driver.admission import Admission
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.startup.hf_overrides import check_keys, overridden
from tokenshard.driver.startup.settings import prepare
from tokenshard.weights.dummy import dummy_slice

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def admission(checkpoint, **settings):
    return Admission(prepare({"model": checkpoint} | settings), 512)


def test_overrides_give_the_model_that_an_edited_config_would(tmp_path):
    theta = {"rope_theta": 5e5}
    plain = tiny_checkpoint(tmp_path / "a", rope_parameters={"rope_type": "default"} | theta)
    expected = prepare({"model": tiny_checkpoint(tmp_path / "b", rope_parameters=YARN | theta)})
    for overrides in {"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}:
        assert (
            prepare({"model": plain, "hf_overrides": overrides}).setup.spec == expected.setup.spec
        )
    wrapped = overridden({"text_config": {"a": 1, "b": 2}}, {"a": 3})
    assert wrapped == {"text_config": {"a": 3, "b": 2}}


WRAPPED = {"model_type": "qwen3_5", "text_config": {"house_rule": 1}}
GEMMA_ROPE = {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}
GEMMA = {"model_type": "diffusion_gemma", "text_config": {"rope_parameters": GEMMA_ROPE}}


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({"model_type": "llama"}, {"rms_norm_esp": 0.1}, "did you mean 'rms_norm_eps'"),
        ({"model_type": "llama"}, {"sliding_window": 8}, "no key sliding_window"),
        ({"model_type": "llama"}, {"rope_scaling": YARN | {"beta_fats": 4}}, "mean 'beta_fast'"),
        ({"model_type": "llama"}, {"rope_parameters": {"factor": 2}}, "with its rope_type"),
        ({"model_type": "llama"}, {"rope_parameters": {}, "rope_scaling": YARN}, "as one JSON"),
        (WRAPPED, {"text_config": {"rope_thetta": 5}}, "did you mean 'rope_theta'"),
        (WRAPPED, {"text_confg": {"rope_theta": 5}}, "did you mean 'text_config'"),
        (WRAPPED, {"vision_config": {"depht": 5}}, r"no key vision_config\.depht"),
        (WRAPPED, {"text_config": {"quantization_config": {}}}, "describes files"),
        (GEMMA, {"rope_theta": 5}, "each layer type has its own"),
        (GEMMA, {"rope_parameters": {"full_attention": {"theta": 5}}}, "no key theta"),
    ],
)
def test_an_override_that_would_change_nothing_is_refused(config, overrides, message):
    with pytest.raises(ConfigError, match=message):
        check_keys(config, overrides, Path("config.json"))


def test_an_override_may_set_any_key_of_the_file_or_the_family_and_wins_in_every_place():
    config = WRAPPED | {"tie_word_embeddings": True}
    inner = {"tie_word_embeddings": False, "rope_parameters": YARN | {"mrope_section": [1, 1, 2]}}
    overrides = {"house_rule": 2, "partial_rotary_factor": 0.5, "text_config": inner}
    check_keys(config, overrides, Path("config.json"))
    merged = overridden(config, overrides)
    assert merged["tie_word_embeddings"] is False and merged["text_config"]["house_rule"] == 2
    assert merged["text_config"]["rope_parameters"]["partial_rotary_factor"] == 0.5


def test_start_up_checks_the_overrides_which_may_vouch_for_custom_code(checkpoint, tmp_path):
    custom = {"architectures": ["Mine"], "auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    model = edit_config(shutil.copytree(checkpoint, tmp_path / "m"), **custom)
    plain = {"architectures": ["LlamaForCausalLM"], "auto_map": None}
    spec = prepare({"model": model, "hf_overrides": plain}).setup.spec
    assert spec == prepare({"model": checkpoint}).setup.spec
    with pytest.raises(ConfigError, match="no key rope_teta"):
        prepare({"model": model, "hf_overrides": plain | {"rope_teta": 5}})


def test_quantization_must_name_the_checkpoints_method(checkpoint, tmp_path):
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    model = edit_config(shutil.copytree(checkpoint, tmp_path / "m"), quantization_config=declared)
    for name in "modelopt", "modelopt_fp4":
        prepare({"model": model, "quantization": name})
    for name in "fp8", "awq", "compressed-tensors", "modelotp":
        with pytest.raises(ConfigError, match=f"quantization='{name}'.* is 'modelopt'"):
            prepare({"model": model, "quantization": name})


def test_a_folder_has_no_other_revision(checkpoint):
    prepare({"model": checkpoint, "revision": "main"})
    with pytest.raises(ConfigError, match=r"revision='step-100'.*is a folder"):
        prepare({"model": checkpoint, "revision": "step-100"})


def test_a_chat_template_is_text_or_a_file_and_requests_win_over_its_defaults(checkpoint, tmp_path):
    (tmp_path / "t.jinja").write_text(text := "{{ x }}{{ messages[0].content }}", "utf-8-sig")
    for template in text, str(tmp_path / "t.jinja"):
        admit = admission(
            checkpoint, chat_template=template, default_chat_template_kwargs={"x": 1}
        ).admit
        assert admit(MESSAGES, None).text == "1the rest is in"
        assert admit({"messages": MESSAGES, "chat_template_kwargs": {"x": 2}}, None).text[0] == "2"


def test_generation_config_chooses_the_defaults_and_the_operators_length_is_a_cap(
    checkpoint, tmp_path
):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "top_p": 0.5}')
    settings = {"generation_config": str(tmp_path), "override_generation_config": {"top_k": 4}}
    assert prepare({"model": checkpoint} | settings).generation_config == {"top_k": 4, "top_p": 0.5}
    bare = prepare({"model": checkpoint, "generation_config": "vllm"})
    assert bare.generation_config == {} and bare.eos_token_ids
    capped = admission(checkpoint, override_generation_config={"max_new_tokens": 5})
    assert capped.admit([5], {"max_tokens": 9}).params.max_tokens == 5


@pytest.mark.parametrize("setting", ["folder", "override", "hf_overrides", "text_config"])
def test_an_eos_id_from_the_settings_ends_a_choice_as_the_checkpoints_does(
    checkpoint, tmp_path, setting
):
    def settings(ids):
        keys = {"eos_token_id": ids}
        (tmp_path / "generation_config.json").write_text(json.dumps(keys))
        return {
            "folder": {"generation_config": str(tmp_path)},
            "override": {"override_generation_config": keys},
            "hf_overrides": {"hf_overrides": keys},
            "text_config": {"hf_overrides": {"text_config": keys}},
        }[setting]

    each = [{"allowed_token_ids": [token], "max_tokens": 3} for token in (40, EOS, 41)]
    results = run(checkpoint, [[5]] * 3, each, **settings(40))
    assert [result.outputs[0].token_ids for result in results] == [[40], [EOS], [41] * 3]
    with pytest.raises(ConfigError, match=f"eos_token_id holds {VOCAB}"):
        prepare({"model": checkpoint} | settings([40, VOCAB]))


@pytest.mark.parametrize(
    "front", [f for f in Defaults if f is not Defaults.FILE], ids=lambda front: front.name
)
def test_the_operators_sampling_defaults_hold_on_every_front(checkpoint, tmp_path, front):
    stored = {"top_k": 3, "do_sample": False, "num_beams": 1, "transformers_version": "4"}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    settings = {"generation_config": str(tmp_path), "override_generation_config": {"min_p": 0.5}}
    admit = admission(checkpoint, **settings).admit
    params = admit([5], None, defaults=front).params
    assert (params.top_k, params.temperature, params.min_p) == (3, 0, 0.5)
    assert admit([5], {"temperature": 1}, defaults=front).params.temperature == 1


@pytest.mark.parametrize("keys", [{"num_beams": 4}, {"temprature": 1}, {"top_p": 3}])
def test_a_folders_key_that_cannot_be_honoured_is_refused(checkpoint, tmp_path, keys):
    (tmp_path / "generation_config.json").write_text(json.dumps(keys))
    with pytest.raises(ConfigError, match=rf"generation_config\.json: '?{min(keys)}"):
        prepare({"model": checkpoint, "generation_config": str(tmp_path)})


def test_the_engines_seed_decides_the_seeds_of_requests_without_one(checkpoint):
    runs = [admission(checkpoint, seed=seed) for seed in (1, 1, 2)]
    first, same, other = ([run.admit([5], None).params.seed for _ in range(2)] for run in runs)
    assert first == same and len({*first, *other}) == 4


def test_revision_and_download_dir_choose_the_snapshot(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--me--tiny", "a" * 40
    snapshot = shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    settings = {"model": "me/tiny", "download_dir": str(tmp_path)}
    assert Path(prepare(settings | {"revision": "v2"}).setup.checkpoint) == snapshot
    with pytest.raises(ConfigError, match="could not be fetched"):
        prepare(settings)


def test_dummy_weights_need_no_files_come_back_after_sleep_and_can_be_replaced(
    checkpoint, driver, tmp_path
):
    shutil.copytree(checkpoint, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))

    def choice_of(engine):
        return engine.generate([5, 17], {"seed": 1, "max_tokens": 3, "logprobs": 2})[0].outputs[0]

    settings = {"model": tmp_path / "m", "load_format": "dummy", "num_kv_blocks": 32}
    with Driver(settings | {"executor": "inline"}) as dummy:
        before = choice_of(dummy)
        assert len(set(before.logprobs.top_logprobs.flat)) > 2
        dummy.sleep(level=2)
        dummy.wake_up()
        assert choice_of(dummy) == before
        dummy.update_weights(checkpoint)
        assert choice_of(dummy).logprobs == choice_of(driver).logprobs
    whole, part = (slice(None),) * 2, (slice(3, 7), slice(2, 9))
    assert torch.equal(dummy_slice("w", (9, 11), whole)[part], dummy_slice("w", (9, 11), part))


def test_bad_overrides_are_reported_together(checkpoint):
    bad = {"chat_template": "{% if %}", "override_generation_config": {"top_p": 2, "x": 1}}
    with pytest.raises(ConfigError, match=r"(?s)chat_template, line 1.*'x' is not one.*top_p=2"):
        prepare({"model": checkpoint} | bad)
    with pytest.raises(ConfigError, match="cannot read the chat_template file"):
        prepare({"model": checkpoint, "chat_template": "examples/missing.jinja"})
