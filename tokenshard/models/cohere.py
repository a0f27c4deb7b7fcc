"""Command R and A: attention beside the MLP under one layer norm, and adjacent pairs rotated.

The later models have a window in most layers, and no rope in the others.
"""

import dataclasses
from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.norm import LayerNorm
from tokenshard.layers.rotary import pairs_as_halves
from tokenshard.layers.transformer import Block, ParallelBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, reordered

# Published configs state these keys, and transformers ignores all but the first.
_FIXED = {
    "use_qk_norm": False,
    "use_parallel_block": True,
    "use_gated_activation": True,
    "position_embedding_type": "rope_gptj",
    "order_of_interleaved_layers": "local_attn_first",
}


class CohereDetails(msgspec.Struct, frozen=True, kw_only=True):
    logit_scale: float
    rotates_full_layers: bool


class _Parts(llama.Parts):
    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            self.context, name, self.spec.hidden_size, self.details.norm_eps, bias=False
        )


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, cohere = _Parts(context, spec), msgspec.convert(spec.details, CohereDetails)

    def block(name: str, index: int) -> Block:
        rotates = cohere.rotates_full_layers or parts.details.windows[index]
        attention = parts.attention(name, index, rope=parts.rope if rotates else None)
        norm = parts.norm(f"{name}.input_layernorm")
        return ParallelBlock(context, norm, attention, None, parts.mlp(name))

    return parts.transformer(block, logit_scale=cohere.logit_scale)


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, _FIXED)
    is_first = config.model_type == "cohere"
    spec = llama.parse_variant(
        config,
        configs.same_window(config, None) if is_first else configs.layer_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        own_keys=["logit_scale", "sliding_window_pattern"],
        eps_key="layer_norm_eps",
    )
    details = CohereDetails(logit_scale=config.logit_scale, rotates_full_layers=is_first)
    # The first Command R has the length of its long context in this key alone.
    length = max(spec.max_positions, getattr(config, "model_max_length", None) or 0)
    return configs.extended(spec, details, max_positions=length)


def _views(spec: ModelSpec) -> list[View]:
    cohere = msgspec.convert(spec.details, llama.LlamaDetails)
    order = pairs_as_halves(cohere.head_dim, cohere.head_dim)
    return [
        reordered("self_attn.q_proj", order, cohere.query_heads),
        reordered("self_attn.k_proj", order, cohere.kv_heads),
    ]


FAMILY = Family(
    ("CohereForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS
    | {"norm_eps": "layer_norm_eps", "rotates_full_layers": "model_type"},
    views=_views,
)
WITH_WINDOWS = dataclasses.replace(FAMILY, architectures=("Cohere2ForCausalLM",))
