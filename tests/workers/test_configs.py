"""Every key of config.json that changes the maths is honoured as transformers does, or refused."""

import codecs
import json
import math
import shutil
from pathlib import Path

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import run, threaded_driver
from tests.workers.oracle import EVERYTHING, PROMPT, assert_close_to_transformers
from tokenshard import ConfigError
from tokenshard.driver.startup.model_files import ModelFiles

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of the tiny Llama with its rope in the older spelling, and with these changes."""

    def edit(**changes):
        shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
        config = json.loads((tmp_path / "config.json").read_text())
        del config["rope_parameters"]
        (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 500} | changes))
        return str(tmp_path)

    return edit


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {"hidden_act": "swish", "architectures": ["FSDPLlamaForCausalLM"], "pretraining_tp": 2},
        {"partial_rotary_factor": 1.0, "rope_interleaved": False, "trained_by": "a script"},
        {
            "model_type": "mistral",
            "architectures": ["MistralForCausalLM"],
            "sliding_window": 16,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ],
    ids=lambda changes: json.dumps(changes)[-60:],
)
def test_these_are_honoured(edited, changes):
    model = edited(**changes)
    assert_close_to_transformers(model, run(model, [PROMPT], EVERYTHING)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config="),
        ({"is_causal": False}, "is_causal=False"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping=30"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9, "attention_factor": 1.2}}, "attn_factor=0.9"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0, "attn_factor": 0.9}},
            "attn_factor=0.9",
        ),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn_scaling=False"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"head_dim": 7}, "head_dim"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "windows"),
    ],
)
def test_these_are_refused_by_name(edited, changes, message):
    with pytest.raises(ConfigError, match=message):
        ModelFiles(edited(**changes))


def test_attn_factor_multiplies_yarns_own_factor(edited):
    (result,) = run(edited(rope_scaling=YARN | {"attn_factor": 0.6}), [PROMPT], EVERYTHING)
    product = 0.6 * (1 + 0.1 * math.log(YARN["factor"]))
    assert_close_to_transformers(edited(rope_scaling=YARN | {"attention_factor": product}), result)


def test_yarn_stretches_the_longest_sequence(edited):
    model = edited(rope_scaling=YARN | {"original_max_position_embeddings": 400})
    assert ModelFiles(model).spec.max_positions == 1600


def test_max_model_len_chooses_longropes_factors_for_every_position(tiny_models):
    model, prompt = tiny_models("phi3-longrope").folder, PROMPT * 4
    assert ModelFiles(model).spec.max_positions == 256 < len(prompt)
    with threaded_driver(model, max_model_len=300, max_num_batched_tokens=64) as driver:
        long, short = driver.generate([prompt, PROMPT], EVERYTHING)
        driver.update_weights(model)  # Its config.json describes the model that is being served.
    assert_close_to_transformers(model, long)
    assert_same(short.prompt_logits, long.prompt_logits[: len(PROMPT) - 1])
    with pytest.raises(ConfigError, match="the model allows 512"):
        threaded_driver(model, max_model_len=513)


def test_a_config_with_a_byte_order_mark_is_the_same_model(tmp_path):
    expected = ModelFiles(tiny_checkpoint(tmp_path)).spec
    path = Path(tmp_path, "config.json")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert ModelFiles(str(tmp_path)).spec == expected
