"""The table of families: a tiny checkpoint of each, in the layout that is published.

A row gets every check in tests/test_families.py, the composition fuzz, and any other test that
takes the `tiny_model` fixture. Slow rows have only layers that other rows have too.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch

from tests.checkpoints import VOCAB, edit_weights, oracle, tiny_checkpoint
from tests.diffusion.gemma import GEMMA4_TOWER, tiny_gemma
from tests.hybrids import TOWER, tiny_hybrid
from tests.latents import tiny_glm4_moe, tiny_kimi, tiny_latent
from tests.mambas import GRANITE_MAMBA, NEMOTRON_EXPERTS, tiny_mamba, tiny_nemotron
from tests.mixtures import EXPERTS, GRANITE_MOE, QWEN3_MOE, TOP_K, tiny_mixture
from tokenshard.driver.startup.model_files import ModelFiles


class Row(NamedTuple):
    family: str  # the `model_type`
    write: Callable[..., str]  # takes a folder, and perhaps a `seed`
    slow: bool = False
    has_mtp: bool = False  # whether the checkpoint holds a draft layer


def row(family, write=tiny_checkpoint, *, slow=False, has_mtp=False, **config):
    return Row(family, partial(write, family=family, **config), slow, has_mtp)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8,
    "original_max_position_embeddings": 128,
}
TIED = {"tie_word_embeddings": True}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {key: GRANITE_MOE[key] for key in GRANITE_MOE if key.endswith(("plier", "scaling"))}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 53,
    "mamba_n_heads": 6,
}
GEMMA3 = ALTERNATING | {
    "query_pre_attn_scalar": 12,
    "num_attention_heads": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 32}
GEMMA4 = ALTERNATING | {
    "num_attention_heads": 6,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": 0,
}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 7.0, 30.0],
}
QWEN2_VL = {"rope_parameters": {"type": "mrope", "mrope_section": [2, 1, 1]}}
QWEN3_VL = {
    "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
    "wrapper": {"vision_config": TOWER | {"deepstack_visual_indexes": [0]}},
}
MIXTURE = {"intermediate_size": 19, "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
OLMO3_ROPES = {
    "full_attention": YARN,
    "sliding_attention": {"rope_theta": 50.0, "rope_type": "default"},
}
GROWING_QUERIES = YARN | {
    "factor": 32,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.3,
}
PIXTRAL = {
    "vision_config": SIGLIP | {"num_hidden_layers": 1, "head_dim": 8},
    "tie_word_embeddings": False,
}


def tiny_e2b(folder, family, *, seed=0):
    """Two layers share earlier keys. As published, they still have projections for them."""
    own = {
        "num_hidden_layers": 5,
        "layer_types": [
            f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
        ],
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": VOCAB,
    }
    tiny_checkpoint(
        folder, family, seed=seed, wrapper={"vision_config": GEMMA4_TOWER}, **GEMMA4 | own
    )

    def publish(tensors):
        for name in [name for name in tensors if re.search(r"\.1\.self_attn\.[kv]_", name)]:
            tensors[name.replace(".1.", ".3.")] = tensors[name].clone()

    return edit_weights(folder, publish)


CAUSAL = {
    "cohere": row("cohere", slow=True, attention_bias=True, logit_scale=0.5),
    "cohere2": row("cohere2", logit_scale=0.5, **ALTERNATING),
    "deepseek_v3": row(
        "deepseek_v3",
        tiny_latent,
        has_mtp=True,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        attention_bias=True,
    ),
    "deepseek_v3-moonlight": row(
        "deepseek_v3", tiny_latent, slow=True, has_mtp=True, q_lora_rank=None, norm_topk_prob=False
    ),
    "deepseek_v32": row("deepseek_v32", tiny_latent, has_mtp=True),
    "gemma2": row(
        "gemma2",
        num_attention_heads=6,
        query_pre_attn_scalar=12,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        **ALTERNATING,
    ),
    "gemma3": row("gemma3", wrapper={"vision_config": SIGLIP | {"num_hidden_layers": 1}}, **GEMMA3),
    "gemma3_text": row("gemma3_text", slow=True, final_logit_softcapping=3.0, **GEMMA3),
    "gemma4": row(
        "gemma4",
        wrapper={"vision_config": GEMMA4_TOWER},
        enable_moe_block=True,
        num_experts=EXPERTS,
        top_k_experts=TOP_K,
        moe_intermediate_size=19,
        **GEMMA4 | K_IS_V,
    ),
    "gemma4-e2b": row("gemma4", tiny_e2b),
    "gemma4_text": row("gemma4_text", tie_word_embeddings=False, **GEMMA4),
    "gemma4_unified": row(
        "gemma4_unified",
        slow=True,
        wrapper={
            "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
            "audio_config": {},
        },
        **GEMMA4 | K_IS_V,
    ),
    "glm": row("glm", slow=True),
    "glm4": row("glm4"),
    "glm4_moe": row(
        "glm4_moe",
        tiny_glm4_moe,
        has_mtp=True,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "glm4_moe_lite": row("glm4_moe_lite", tiny_latent, slow=True, has_mtp=True),
    "glm_moe_dsa": row("glm_moe_dsa", tiny_latent, has_mtp=True),
    "gpt2": row("gpt2", n_inner=101, scale_attn_by_inverse_layer_idx=True),
    "gpt_neox": row("gpt_neox", num_key_value_heads=9, rotary_pct=0.5),
    "gpt_neox-serial": row(
        "gpt_neox",
        slow=True,
        num_key_value_heads=9,
        use_parallel_residual=False,
        hidden_act="gelu_fast",
    ),
    "gpt_oss": row(
        "gpt_oss",
        swiglu_limit=1.5,
        rope_parameters=YARN | {"truncate": False},
        **MIXTURE | ALTERNATING,
    ),
    "granite": row("granite", mlp_bias=True, **MULTIPLIERS),
    "granitemoe": row("granitemoe", tiny_mixture),
    "granitemoehybrid-dense": row(
        "granitemoehybrid",
        num_local_experts=0,
        num_experts_per_tok=0,
        position_embedding_type="rope",
        **GRANITE4 | MULTIPLIERS | TIED,
    ),
    "granitemoehybrid-experts": row("granitemoehybrid", slow=True, **GRANITE4 | GRANITE_MOE),
    "granitemoehybrid-mamba": row(
        "granitemoehybrid", tiny_mamba, **GRANITE4 | GRANITE_MOE | GRANITE_MAMBA
    ),
    "kimi_k25": row("kimi_k25", tiny_kimi, slow=True),
    "lfm2": row(
        "lfm2", num_hidden_layers=3, full_attn_idxs=[1], block_multiple_of=7, conv_bias=True
    ),
    "llama": row("llama", rope_parameters=LLAMA3_ROPE),
    "llama-biased": row("llama", attention_bias=True, mlp_bias=True, **TIED),
    "llama-bfloat16-indexed": row("llama", slow=True, dtype=torch.bfloat16, shard="40KB"),
    "llama-float16-one-kv-head": row("llama", dtype=torch.float16, num_key_value_heads=1),
    "minimax_m2": row("minimax_m2", rotary_dim=4, **MIXTURE),
    "ministral": row("ministral", slow=True, **ALTERNATING),
    "ministral3": row("ministral3", slow=True, rope_parameters=GROWING_QUERIES, sliding_window=21),
    "mistral": row("mistral", sliding_window=21),
    "mistral3": row(
        "mistral3", wrapper=PIXTRAL, model_type="ministral3", rope_parameters=GROWING_QUERIES
    ),
    "mistral3-small": row("mistral3", slow=True, wrapper=PIXTRAL, model_type="mistral"),
    "mixtral": row("mixtral", intermediate_size=19, num_local_experts=EXPERTS, sliding_window=21),
    "nemotron_h": row(
        "nemotron_h", tiny_nemotron, hybrid_override_pattern="M-*EM", **NEMOTRON_EXPERTS
    ),
    "nemotron_h-latent": row(
        "nemotron_h",
        tiny_nemotron,
        slow=True,
        hybrid_override_pattern="M*E",
        moe_latent_size=20,
        use_bias=True,
        **NEMOTRON_EXPERTS,
    ),
    "olmo2": row("olmo2", slow=True, attention_bias=True),
    "olmo3": row(
        "olmo3",
        num_attention_heads=8,
        num_key_value_heads=2,
        rope_parameters=OLMO3_ROPES,
        **ALTERNATING,
    ),
    "olmoe": row(
        "olmoe", slow=True, intermediate_size=19, num_experts=EXPERTS, num_experts_per_tok=TOP_K
    ),
    "phi3": row("phi3", slow=True, sliding_window=21),
    "phi3-longrope": row("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=256),
    "qwen2": row("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1, **TIED),
    "qwen2_5_vl": row("qwen2_5_vl", wrapper={"vision_config": TOWER, **TIED}, **QWEN2_VL),
    "qwen2_moe": row(
        "qwen2_moe", **QWEN3_MOE | {"norm_topk_prob": False, "shared_expert_intermediate_size": 23}
    ),
    "qwen2_vl": row(
        "qwen2_vl", slow=True, wrapper={"vision_config": TOWER | {"embed_dim": 16}}, **QWEN2_VL
    ),
    "qwen3": row("qwen3", head_dim=24),
    "qwen3_5": row("qwen3_5", tiny_hybrid, has_mtp=True),
    "qwen3_5_moe": row("qwen3_5_moe", tiny_hybrid, has_mtp=True),
    "qwen3_moe": row("qwen3_moe", tiny_mixture),
    "qwen3_moe-unnormalised": row(
        "qwen3_moe",
        tiny_mixture,
        slow=True,
        norm_topk_prob=False,
        decoder_sparse_step=2,
        mlp_only_layers=[],
        use_sliding_window=True,
        sliding_window=21,
        dtype=torch.bfloat16,
    ),
    "qwen3_next": row("qwen3_next", tiny_hybrid, has_mtp=True),
    "qwen3_vl": row("qwen3_vl", slow=True, **QWEN3_VL),
    "qwen3_vl_moe": row("qwen3_vl_moe", **QWEN3_VL | QWEN3_MOE),
    "smollm3": row("smollm3", no_rope_layer_interval=2),
}
# transformers has no causal pass to compare a diffusion model with, so tests/diffusion checks it.
TABLE = CAUSAL | {"diffusion_gemma": Row("diffusion_gemma", tiny_gemma)}


def names(table=CAUSAL):
    """The rows' names, for `parametrize`."""
    return [pytest.param(n, marks=pytest.mark.slow if table[n].slow else ()) for n in table]


@dataclass(frozen=True)
class TinyModel:
    """A row's checkpoint, which tests share and must not change."""

    name: str
    folder: str
    row: Row

    @functools.cached_property
    def spec(self):
        return ModelFiles(self.folder).spec

    def oracle(self):
        """A new transformers model with these weights, in float32."""
        return oracle(self.folder)
