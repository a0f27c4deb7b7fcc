"""What is particular to the families that have operations of their own."""

import shutil

import pytest
from msgspec.structs import replace

from tests.checkpoints import edit_config, edit_weights
from tests.compare import assert_same
from tests.families import TABLE
from tests.ranks import run
from tests.workers.oracle import EVERYTHING, assert_close_to_transformers
from tokenshard import ConfigError
from tokenshard.driver.startup.model_files import ModelFiles

SMALL = {"num_kv_blocks": 32, "max_num_seqs": 2}
REFUSED = [
    ("cohere2", {"use_qk_norm": True}, "use_qk_norm=True"),
    ("gemma2", {"attn_logit_softcapping": -1.0}, "attn_logit_softcapping"),
    ("gpt2", {"activation_function": "tanh"}, "activation_function 'tanh'"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
    ("gpt2", {"n_head": 8}, "8 heads of even size"),
    ("gpt_neox", {"hidden_act": "relu"}, "hidden_act 'relu'"),
    ("gpt_oss", {"swiglu_limit": 0.0}, "swiglu_limit"),
    ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu=False"),
    ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type='per_head'"),
    ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act='silu'"),
    ("nemotron_h", {"n_groups": 4}, "6 heads cannot be grouped over 4"),
    ("olmo3", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSED)
def test_maths_that_a_family_lacks_is_refused_by_its_key(
    tiny_models, tmp_path, name, changes, message
):
    shutil.copy(f"{tiny_models(name).folder}/config.json", tmp_path)
    with pytest.raises(ConfigError, match=message):
        ModelFiles(edit_config(tmp_path, **changes))


def test_gpt2_loads_as_published_and_drafts_up_to_its_last_position(tmp_path):
    """The files lack a level in the names, and hold each layer's causal mask."""

    def publish(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = tensors["wpe.weight"].new_ones(1, 1, 32, 32).tril()

    folder = edit_weights(TABLE["gpt2"].write(tmp_path, max_position_embeddings=32), publish)
    prompts, params = [[5, 6] * 14], replace(EVERYTHING, max_tokens=4)
    (plain,) = run(folder, prompts, params, **SMALL)
    assert_close_to_transformers(folder, plain)
    drafter = {"model": folder, "num_speculative_tokens": 6}
    assert_same(run(folder, prompts, params, speculative_config=drafter, **SMALL), [plain])
