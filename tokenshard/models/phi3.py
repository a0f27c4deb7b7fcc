"""Phi-3 and Phi-4: Llama with fused projections, and perhaps LongRoPE on a part of each head.

LongRoPE has frequencies for short sequences, and others for long ones. transformers switches as a
sequence grows, which would tie a token's bits to the chunking. So, as in vLLM, `max_model_len`
chooses once, and by default it is the longest of the short sequences.
"""

import functools
from typing import Any

import msgspec

from tokenshard.layers.rotary import Rope
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused


class _LongRope(msgspec.Struct, frozen=True):
    interpolated_rope: Rope


def _parse(config: Any, is_long: bool = False) -> ModelSpec:
    rope = config.rope_parameters
    has_long_rope = rope["rope_type"] == "longrope"
    spec = llama.parse_variant(
        configs.with_rope(config, rope | {"rope_type": "default"}) if has_long_rope else config,
        configs.same_window(config, config.sliding_window),
        own_keys=["partial_rotary_factor"],
    )
    if not has_long_rope:
        return spec
    length = config.max_position_embeddings
    if not is_long:
        length = min(length, config.original_max_position_embeddings)
    details = _LongRope(configs.long_rope(config, length))
    return configs.extended(spec, details, max_positions=length)


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    """Older releases of transformers put their default over the share that the rope states."""
    share = (raw.get("rope_parameters") or {}).get("partial_rotary_factor")
    return raw if share is None else {"partial_rotary_factor": share} | raw


def _views(spec: ModelSpec) -> list[View]:
    queries, kv = spec.details["query_heads"], spec.details["kv_heads"]
    return [
        *fused("self_attn.qkv_proj", ("q_proj", queries), ("k_proj", kv), ("v_proj", kv)),
        *fused("mlp.gate_up_proj", ("gate_proj", 1), ("up_proj", 1)),
    ]


FAMILY = Family(
    ("Phi3ForCausalLM",),
    _parse,
    llama.build,
    config_keys=llama.CONFIG_KEYS,
    standardise=_standardise,
    unlisted_keys=("head_dim",),
    published_code=("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM"),
    views=_views,
    parse_long=functools.partial(_parse, is_long=True),
)
