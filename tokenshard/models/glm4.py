"""GLM-4: Llama with adjacent pairs rotated in half of each head, and one matrix for gate and up.

The models of April 2025 and later also norm each branch's output.
"""

import dataclasses
from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.rotary import pairs_as_halves
from tokenshard.layers.transformer import SandwichBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused, reordered


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)

    def block(name: str, index: int) -> SandwichBlock:
        return SandwichBlock(
            before_mixer=parts.norm(f"{name}.input_layernorm"),
            mixer=parts.attention(name, index),
            after_mixer=parts.norm(f"{name}.post_self_attn_layernorm"),
            before_mlp=parts.norm(f"{name}.post_attention_layernorm"),
            mlp=parts.mlp(name),
            after_mlp=parts.norm(f"{name}.post_mlp_layernorm"),
        )

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.same_window(config, None)
    return llama.parse_variant(config, windows, qkv_bias=bias, own_keys=["partial_rotary_factor"])


def _views(spec: ModelSpec) -> list[View]:
    glm = msgspec.convert(spec.details, llama.LlamaDetails)
    order = pairs_as_halves(glm.rotary_dim or glm.head_dim, glm.head_dim)
    return [
        reordered("self_attn.q_proj", order, glm.query_heads),
        reordered("self_attn.k_proj", order, glm.kv_heads),
        *fused("mlp.gate_up_proj", ("gate_proj", 1), ("up_proj", 1)),
    ]


TWO_NORMS = Family(
    ("GlmForCausalLM",), _parse, llama.build, config_keys=llama.CONFIG_KEYS, views=_views
)
FAMILY = dataclasses.replace(
    TWO_NORMS, architectures=("Glm4ForCausalLM",), build=_build, overflows_float16=True
)
