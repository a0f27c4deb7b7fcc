"""The config.json that comes with an update from a folder."""

import json
from types import SimpleNamespace

import pytest

from tokenshard import ConfigError, EngineConfig
from tokenshard.driver.control.config_changes import check_same_model
from tokenshard.driver.startup.architectures import spec_of
from tokenshard.protocol.kv_cache import CacheScheme

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "rope_theta": 1e4}
MISTRAL = LLAMA | {"model_type": "mistral", "sliding_window": None}
MIXTURE = {"model_type": "qwen3_moe", "num_hidden_layers": 2}
TEXT = {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
LATENT = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
WRAPPER = {"model_type": "qwen3_5", "text_config": TEXT}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}


def check(folder, served, given, overrides=None):
    spec = spec_of(served, folder)
    (folder / "config.json").write_text(json.dumps(given))
    config = EngineConfig("", hf_overrides=overrides)
    setup = SimpleNamespace(
        spec=spec, max_model_len=64, config=config, kv_cache=CacheScheme(), quantization=None
    )
    check_same_model(folder, setup)


@pytest.mark.parametrize(
    ("served", "change", "named"),
    [
        (LLAMA, {"rope_theta": 5e5}, "rope_theta gives 500000.0, not 10000.0"),
        (LLAMA, {"rope_scaling": YARN}, "rope_scaling"),
        (LLAMA, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        (LLAMA, {"num_hidden_layers": 3}, "num_hidden_layers gives 3, not 2"),
        (LLAMA, {"num_attention_heads": 16, "num_key_value_heads": 16}, "num_attention_heads"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (MISTRAL, {"sliding_window": 32}, "sliding_window"),
        (MIXTURE, {"num_experts_per_tok": 2}, "num_experts_per_tok"),
        (MIXTURE, {"norm_topk_prob": True}, "norm_topk_prob"),
        (LATENT, {"n_shared_experts": 2}, "n_shared_experts"),
        (LATENT, {"routed_scaling_factor": 1.5}, "routed_scaling_factor"),
        (TEXT, {"linear_conv_kernel_dim": 3}, "the linear_. sizes"),
        (WRAPPER, TEXT | {"rms_norm_eps": 0.1, "text_config": None}, "rms_norm_eps"),
    ],
)
def test_other_maths_are_refused_by_name(tmp_path, served, change, named):
    given = {key: value for key, value in (served | change).items() if value is not None}
    with pytest.raises(ConfigError, match=named):
        check(tmp_path, served, given)


@pytest.mark.parametrize(
    ("served", "given"),
    [
        (LLAMA, LLAMA | {"dtype": "bfloat16", "use_cache": False, "attention_dropout": 0.1}),
        (LLAMA, LLAMA | {"architectures": ["Policy"], "pad_token_id": 3, "eos_token_id": 4}),
        (LLAMA, LLAMA | {"max_position_embeddings": 99, "tie_word_embeddings": True}),
        (LLAMA, LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}),
        (MISTRAL, MISTRAL | {"sliding_window": 64}),
        (WRAPPER, TEXT),
        (TEXT, WRAPPER),
    ],
)
def test_the_same_maths_pass(tmp_path, served, given):
    check(tmp_path, served, given)


def test_hf_overrides_apply_to_the_new_config_too(tmp_path):
    overrides = {"rope_scaling": YARN}
    for given in LLAMA, LLAMA | overrides:
        check(tmp_path, LLAMA | overrides, given, overrides)
    with pytest.raises(ConfigError, match="rope_theta"):
        check(tmp_path, LLAMA | overrides, LLAMA | {"rope_theta": 5e5}, overrides)
