"""DeepSeek-V3.2: GLM-5 with an indexer in every layer, which rotates halves and not pairs."""

import dataclasses
from typing import Any

import msgspec

from tokenshard.layers.rotary import halves_as_pairs
from tokenshard.models import glm_moe_dsa
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, reordered


def _parse(config: Any) -> ModelSpec:
    if hasattr(config, "indexer_rope_interleave"):
        raise ValueError("indexer_rope_interleave is not supported for deepseek_v32 models")
    return glm_moe_dsa.parse_indexed(config, range(config.num_hidden_layers))


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    config = glm_moe_dsa.without_layer_types(raw)
    if not config.get("indexer_rope_interleave"):
        config.pop("indexer_rope_interleave", None)
    return config


def _views(spec: ModelSpec) -> list[View]:
    glm = msgspec.convert(spec.details, glm_moe_dsa.GlmDetails)
    assert glm.indexer is not None
    order = halves_as_pairs(glm.attention.rotary_dim, glm.indexer.dim)
    return [
        reordered("indexer.wq_b", order, glm.indexer.heads),
        reordered("indexer.wk", order),
        reordered("indexer.k_norm", order),
    ]


FAMILY = dataclasses.replace(
    glm_moe_dsa.FAMILY,
    architectures=("DeepseekV32ForCausalLM",),
    parse=_parse,
    standardise=_standardise,
    unlisted_keys=glm_moe_dsa.UNLISTED_KEYS,
    oldest_transformers=(5, 15),
    views=_views,
)
