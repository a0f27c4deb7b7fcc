"""Qwen3-Next: Qwen3.5-MoE, with Gated DeltaNet's projections fused key head by key head."""

import dataclasses
from typing import Any

import msgspec

from tokenshard.models import config as configs
from tokenshard.models import qwen3_5
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, {"norm_topk_prob": True, "decoder_sparse_step": 1})
    return qwen3_5.parse(config, has_experts=True)


def _views(spec: ModelSpec) -> list[View]:
    delta = msgspec.convert(spec.details, qwen3_5.Qwen35Details).delta
    heads = delta.value_heads // delta.key_heads  # in each group
    query = key = "in_proj_qkv", delta.key_dim
    value, z = ("in_proj_qkv", heads * delta.value_dim), ("in_proj_z", heads * delta.value_dim)
    b, a = ("in_proj_b", heads), ("in_proj_a", heads)
    return [
        *fused("linear_attn.in_proj_qkvz", query, key, value, z, groups=delta.key_heads),
        *fused("linear_attn.in_proj_ba", b, a, groups=delta.key_heads),
    ]


FAMILY = dataclasses.replace(
    qwen3_5.DECODER, architectures=("Qwen3NextForCausalLM",), parse=_parse, views=_views
)
