"""Tiny GLM-5 and DeepSeek-V3 checkpoints in the published layout, with an MTP layer."""

import copy
import json
import re
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import (
    EOS,
    VOCAB,
    edit_config,
    edit_weights,
    oracle,
    tiny_checkpoint,
    tiny_tokenizer,
)
from tests.mixtures import PARAMS as LONGER

HIDDEN, TOP_K = 72, 24
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 19,
    "num_nextn_predict_layers": 1,
}
_OWN = {
    "glm_moe_dsa": {
        # With few heads many index scores tie at zero, and transformers has no rule for ties.
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": TOP_K,
        "indexer_types": ["full", "shared", "full"],
        "rope_interleave": True,
        "scoring_func": "sigmoid",
    },
    "deepseek_v3": {},
    "deepseek_v32": {"index_n_heads": 32, "index_head_dim": 16, "index_topk": TOP_K},
    "glm4_moe_lite": {},
}
TWO_LAYERS = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
_MTP_NORMS = "enorm", "hnorm", "shared_head.norm"
PROMPT = [(7 * i * i + 3 * i) % 277 + 2 for i in range(6 * TOP_K)]
PARAMS = replace(LONGER, max_tokens=4)
MTP = {"method": "mtp", "num_speculative_tokens": 3}


def tiny_latent(folder, family="glm_moe_dsa", *, seed=0, **changes):
    config = AutoConfig.for_model(family, **copy.deepcopy(_COMMON | _OWN[family] | changes))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    generator = torch.Generator().manual_seed(seed)

    for name, tensor in model.state_dict().items():
        tensor.copy_(_random(name, tensor.shape, generator))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return _with_mtp_layer(folder, config.num_hidden_layers, generator)


def tiny_glm4_moe(folder, family, *, seed=0, **changes):
    """GLM-4.5 has these models' experts and MTP layer, without their attention."""
    shared = {key: value for key, value in _COMMON.items() if not re.search("rank|_dim|heads", key)}
    tiny_checkpoint(folder, family, seed=seed, **shared | changes)
    return _with_mtp_layer(folder, shared["num_hidden_layers"], torch.Generator().manual_seed(seed))


def tiny_kimi(folder, family, *, seed=0):
    """Kimi K2.5 as published: with code of its own, and a decoder of a type that is DeepSeek's."""
    text = _COMMON | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0, "head_dim": 8}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 2}
    wrapper = {
        "vision_config": tower | {"num_hidden_layers": 1},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    }
    tiny_checkpoint(folder, family, seed=seed, wrapper=wrapper, **text)

    def publish(tensors):
        for name in [name for name in tensors if name.startswith("language_model.")]:
            tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)

    edit_weights(folder, publish)
    saved = json.loads(Path(folder, "config.json").read_text())["text_config"]
    return edit_config(
        folder,
        architectures=["KimiK25ForConditionalGeneration"],
        auto_map={"AutoModel": "modeling_kimi_k25.KimiK25ForConditionalGeneration"},
        text_config=saved | {"model_type": "kimi_k2"},
    )


def _random(name, shape, generator):
    return 0.2 * torch.randn(shape, generator=generator) + name.endswith("norm.weight")


def _with_mtp_layer(folder, layers, generator):
    def add(tensors):
        last, own = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
        like = {n: t for n, t in tensors.items() if last in n or ".0.self_attn.indexer." in n}
        shapes = {name.split(".", 3)[3]: tensor.shape for name, tensor in like.items()}
        (hidden,) = tensors["model.norm.weight"].shape
        shapes |= {f"{norm}.weight": (hidden,) for norm in _MTP_NORMS}
        shapes["eh_proj.weight"] = hidden, 2 * hidden
        tensors |= {own + name: _random(name, shape, generator) for name, shape in shapes.items()}
        # DeepSeek-V3 repeats these two in the layer.
        tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    return edit_weights(folder, add)


def as_published(folder):
    """`tiny_latent`'s GLM with a rule in place of its lists of layers, and a head_dim."""
    lists = dict.fromkeys(["layer_types", "mlp_layer_types", "indexer_types"])
    rule = {"index_topk_freq": 2, "index_skip_topk_offset": 1}
    return edit_config(folder, **lists, **rule, head_dim=_COMMON["qk_nope_head_dim"])


@torch.no_grad()
def mtp_logits(folder, tokens):
    """[tokens - 1, vocab]: row i has seen the tokens up to i + 1, and guesses the next.

    transformers does not load the MTP layer, so it becomes the only layer of a second model.
    """
    model, stored = oracle(folder), load_file(f"{folder}/model.safetensors")
    own, ids = f"model.layers.{model.config.num_hidden_layers}.", torch.tensor([tokens])

    def read(name):
        stem, _, kind = name.rpartition(".")
        if kind not in ("gate_up_proj", "down_proj"):
            return stored[own + name]
        parts, experts = kind.split("_")[:-1], range(model.config.n_routed_experts)
        rows = [[stored[f"{own}{stem}.{e}.{part}_proj.weight"] for part in parts] for e in experts]
        return torch.stack([torch.cat(matrices) for matrices in rows])

    def filled(module, prefix=""):
        module = copy.deepcopy(module)
        module.load_state_dict({key: read(prefix + key) for key in module.state_dict()})
        return module

    text = model.model
    enorm, hnorm, norm = (filled(text.norm, f"{name}.") for name in _MTP_NORMS)
    embedded, hidden = text.embed_tokens(ids[:, 1:]), text(ids).last_hidden_state[:, :-1]
    x = torch.cat([enorm(embedded), hnorm(hidden)], dim=-1) @ read("eh_proj.weight").T
    text.layers, text.norm = torch.nn.ModuleList([filled(text.layers[-1])]), norm
    return model(inputs_embeds=x, use_cache=False).logits[0]


def split(ranks, context):
    return {"tensor_parallel_size": ranks, "decode_context_parallel_size": context}
