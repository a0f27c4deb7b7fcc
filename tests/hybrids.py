"""Tiny Qwen3.5 checkpoints in the published layouts, and transformers as their oracle."""

import copy

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.checkpoints import EAGER, EOS, VOCAB, edit_weights, oracle, tiny_tokenizer

HIDDEN = 72
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_OWN = {
    "qwen3_5": {"intermediate_size": 101, "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "shared_expert_intermediate_size": 23,
        "tie_word_embeddings": False,
    },
}
_OWN["qwen3_next"] = _OWN["qwen3_5_moe"]
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
TOWER |= {"out_hidden_size": HIDDEN, "num_position_embeddings": 16}
_MTP_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post": "norm"}


def tiny_hybrid(folder, family="qwen3_5", *, seed=0, **changes):
    """As published: with an MTP layer, and from Qwen3.5 on in a wrapper with a vision tower."""
    text = copy.deepcopy(_TEXT) | _OWN[family] | changes
    if family == "qwen3_next":
        text["rope_parameters"] = {"rope_type": "default", "partial_rotary_factor": 0.25}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **text), **EAGER)
    else:
        tied = text["tie_word_embeddings"]
        config = AutoConfig.for_model(
            family, text_config=text, vision_config=dict(TOWER), tie_word_embeddings=tied
        )
        model = AutoModelForImageTextToText.from_config(config, **EAGER)
    generator = torch.Generator().manual_seed(seed)

    def random(name, shape):
        noise = torch.randn(shape, generator=generator)
        if name.endswith("A_log"):  # With a fast decay, a state would forget a fault at once.
            return noise - 3
        return 0.2 * noise + ("linear_attn.norm" in name)  # The other norms add 1 themselves.

    def add_mtp_layer(tensors):
        last = f"model.layers.{text['num_hidden_layers'] - 1}."
        shapes = {
            f"mtp.layers.0.{n.split(last)[1]}": t.shape for n, t in tensors.items() if last in n
        }
        shapes |= {f"mtp.{norm}.weight": (HIDDEN,) for norm in _MTP_NORMS.values()}
        shapes["mtp.fc.weight"] = HIDDEN, 2 * HIDDEN
        tensors |= {name: random(name, shape) for name, shape in shapes.items()}

    for name, tensor in model.state_dict().items():
        tensor.copy_(random(name, tensor.shape))
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")  # stacked experts
    tiny_tokenizer().save_pretrained(folder)
    return edit_weights(folder, add_mtp_layer)


@torch.no_grad()
def mtp_logits(folder, tokens):
    """[tokens - 1, vocab]: row i has seen the tokens up to i + 1, and guesses the next.

    transformers does not load the MTP layer, so it is put together from the model's own modules.
    """
    model, stored = oracle(folder), load_file(f"{folder}/model.safetensors")

    def filled(module, name):
        module = copy.deepcopy(module)
        module.load_state_dict({key: stored[f"mtp.{name}.{key}"] for key in module.state_dict()})
        return module

    text, ids = model.model, torch.tensor([tokens])
    norms = {key: filled(text.norm, name) for key, name in _MTP_NORMS.items()}
    embedded, hidden = text.embed_tokens(ids[:, 1:]), text(ids).last_hidden_state[:, :-1]
    x = torch.cat([norms["enorm"](embedded), norms["hnorm"](hidden)], dim=-1)
    x, rows = x @ stored["mtp.fc.weight"].T, len(tokens) - 1
    x = filled(text.layers[-1], "layers.0")(
        x,
        position_embeddings=text.rotary_emb(x, torch.arange(rows).expand(3, 1, rows)),
        attention_mask=torch.full((1, 1, rows, rows), -torch.inf).triu(1),
    )
    return model.lm_head(norms["post"](x))[0]


def assert_close_to_oracle(model, result):
    choice = result.outputs[0]
    with torch.no_grad():
        tokens = torch.tensor([result.prompt_token_ids + choice.token_ids])
        expected = oracle(model)(tokens).logits[0, :-1].log_softmax(-1)
    logits = torch.from_numpy(np.concatenate([result.prompt_logits, choice.sample_logits]))
    np.testing.assert_allclose(logits.log_softmax(-1), expected, atol=2e-4, rtol=0)
