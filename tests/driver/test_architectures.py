"""Which family runs a config.json, in any spelling, and which configs no family may run."""

import json
from pathlib import Path

import pytest
import transformers

from tokenshard import ConfigError
from tokenshard.driver.startup.architectures import spec_of
from tokenshard.driver.startup.settings import prepare

QWEN = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 2}
DEEPSEEK = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
GLM = {"model_type": "glm_moe_dsa", "num_hidden_layers": 12}
FULL = ["full_attention"] * 36
COMMAND_R_LENGTHS = {"max_position_embeddings": 8192, "model_max_length": 2**17}
PUBLISHED_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModelForCausalLM": "deepseek-ai/DeepSeek-V3--modeling_deepseek.DeepseekV3ForCausalLM",
}


def spec(config):
    return spec_of(config, Path("config.json"))


@pytest.mark.parametrize(
    ("plain", "changes"),
    [
        (QWEN, {"architectures": ["FSDPQwen2ForCausalLM"]}),
        (QWEN, {"model_type": "house_model"}),
        (QWEN, {"auto_map": {"AutoModelForSequenceClassification": "reward.Scorer"}}),
        (DEEPSEEK, {"model_type": "kimi_k2", "auto_map": PUBLISHED_CODE}),
        ({"model_type": "qwen3_5_text"}, {"output_gate_type": "swish"}),
        ({"model_type": "minimax_m2"}, {"attn_type_list": [1] * 62}),
        ({"model_type": "cohere", "max_position_embeddings": 2**17}, COMMAND_R_LENGTHS),
        (GLM, {"layer_types": ["deepseek_sparse_attention"] * 12}),
        (GLM | {"rope_scaling": {"type": "yarn", "factor": 2.0}}, {"head_dim": 192}),
    ],
)
def test_these_spell_the_same_model(plain, changes):
    assert spec(plain | changes) == spec(plain)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN | {"architectures": ["LoopedQwen2ForCausalLM"]}, "a class of its own"),
        (QWEN | {"auto_map": {"AutoModelForCausalLM": "mine.Qwen2ForCausalLM"}}, r"\(mine\.Qwen2"),
        (QWEN | {"auto_map": {"AutoModel": "mine.Bidirectional"}}, "code of its own"),
        (QWEN | {"auto_map": PUBLISHED_CODE}, "code of its own"),
        (DEEPSEEK | {"auto_map": {"AutoModel": "modeling_deepseek.Mine"}}, "code of its own"),
        (QWEN | {"model_type": "gemma"}, "name different models"),
        (QWEN | {"model_type": "llama"}, "name different models"),
        (GLM | {"layer_types": ["full_attention"] * 12}, "layer_types holds 'full_attention'"),
    ],
)
def test_these_may_compute_something_else(config, message):
    with pytest.raises(ConfigError, match=message):
        spec(config)


@pytest.mark.parametrize(
    ("model_type", "nearest"),
    [
        ("deepseek_v2", "DeepseekV3ForCausalLM"),
        ("llama4", "LlamaForCausalLM"),
        ("phi", "Phi3ForCausalLM"),
        ("dots1", "Glm4MoeForCausalLM"),
    ],
)
def test_an_unknown_architecture_is_refused_with_the_nearest(model_type, nearest):
    config = transformers.AutoConfig.for_model(model_type).to_diff_dict()
    with pytest.raises(ConfigError, match=f"nearest that is supported is {nearest}"):
        spec(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}, "per_layer_input=9"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 30}, "without keys"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "prompts are causal"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "glm4_moe", "topk_method": "greedy"}, "topk_method='greedy'"),
        ({"model_type": "glm4", "partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"model_type": "deepseek_v32", "indexer_rope_interleave": True}, "indexer_rope_inter"),
        ({"model_type": "qwen3_next", "norm_topk_prob": False}, "norm_topk_prob=False"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type="),
        ({"model_type": "minimax_m2", "attn_type_list": [0, 1]}, "attn_type_list"),
        ({"model_type": "cohere2", "use_parallel_block": False}, "use_parallel_block=False"),
        ({"model_type": "granitemoehybrid", "position_embedding_type": "alibi"}, "'alibi'"),
        ({"model_type": "granitemoehybrid", "normalization_function": "layernorm"}, "layernorm"),
        ({"model_type": "lfm2", "use_pos_enc": False}, "use_pos_enc=False"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "nearest"),
        ({"model_type": "smollm3", "no_rope_layers": [1], "layer_types": FULL}, "has 1 entries"),
    ],
)
def test_a_family_refuses_the_variants_that_it_lacks(config, message):
    with pytest.raises(ConfigError, match=message):
        spec(config)


def test_gemma_3_as_first_published_has_two_ropes_and_the_length_that_it_states():
    older = {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "rope_local_base_freq": 1e4}
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    newer = {"rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}}
    specs = [
        spec({"model_type": "gemma3", "text_config": text | {"sliding_window_pattern": 6}})
        for text in (older, newer)
    ]
    assert specs[0] == specs[1]
    assert (specs[0].max_positions, specs[0].head_weight) == (131072, "model.embed_tokens.weight")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None},
        {"index_topk_freq": 3, "first_k_dense_replace": 1},
        {"index_topk_pattern": "FSSFFSFSSSFS", "index_topk_freq": 2},
    ],
)
def test_glms_layers_have_the_kinds_that_transformers_gives_them(keys):
    config = transformers.AutoConfig.for_model(**GLM | keys)
    listed = {"indexer_types": config.indexer_types, "mlp_layer_types": config.mlp_layer_types}
    assert spec(GLM | keys) == spec(GLM | listed)


@pytest.mark.parametrize(
    ("outer", "inner", "tied"), [(False, True, False), (True, False, True), (None, True, True)]
)
def test_the_wrapper_decides_whether_the_head_is_tied(outer, inner, tied):
    config = {"model_type": "qwen3_5_moe", "text_config": {"tie_word_embeddings": inner}}
    stated = {} if outer is None else {"tie_word_embeddings": outer}
    assert (spec(config | stated).head_weight != "lm_head.weight") == tied


def test_a_family_that_is_newer_than_transformers_names_the_release_that_it_takes(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    with pytest.raises(ConfigError, match=r"takes transformers 5\.15 or later, and 5\.9\.0 is"):
        spec({"model_type": "diffusion_gemma"})


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "bfloat16"),
        (QWEN | {"quantization_config": {"quant_method": "awq"}, "dtype": "float16"}, "float16"),
        (QWEN, "float32"),
        ({"model_type": "gemma3", "torch_dtype": "float16"}, "bfloat16"),
        ({"model_type": "gemma3", "torch_dtype": "float32"}, "float32"),
    ],
)
def test_dtype_auto_is_bfloat16_if_a_quantised_model_states_none_or_float16_overflows(
    config, dtype
):
    assert spec(config).dtype == dtype


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3", "gemma3_text", "glm4"])
def test_float16_is_refused_where_it_overflows(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigError, match=f"dtype=float16: {model_type} models overflow"):
        prepare({"model": str(tmp_path), "dtype": "float16"})
