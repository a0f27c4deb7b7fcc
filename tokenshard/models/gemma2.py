"""Gemma 2: Gemma 3's block without head norms, with one rope, and with a cap on the scores."""

from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import gemma3, llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class Gemma2Details(msgspec.Struct, frozen=True, kw_only=True):
    """These have the names that they have in config.json."""

    query_pre_attn_scalar: gemma3.AboveZero  # Its root divides the scores.
    attn_logit_softcapping: gemma3.AboveZero | None
    final_logit_softcapping: gemma3.AboveZero | None


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec, norm_shift=1)
    gemma = msgspec.convert(spec.details, Gemma2Details)
    scale, cap = gemma.query_pre_attn_scalar**-0.5, gemma.attn_logit_softcapping

    def block(name: str, index: int) -> Block:
        return gemma3.block(parts, name, parts.attention(name, index, scale=scale, soft_cap=cap))

    return parts.transformer(
        block, embedding_scale=gemma3.embedding_scale(context, spec.hidden_size)
    )


def _parse(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise ValueError("use_bidirectional_attention is not supported: prompts are causal")
    keys = Gemma2Details.__struct_fields__
    spec = llama.parse_variant(
        config,
        configs.layer_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        own_keys=keys,
        require_activation=configs.require_gelu,
    )
    details = msgspec.convert({key: getattr(config, key) for key in keys}, Gemma2Details)
    return configs.extended(spec, details, logit_cap=details.final_logit_softcapping)


FAMILY = Family(
    ("Gemma2ForCausalLM",), _parse, _build, config_keys=llama.CONFIG_KEYS, overflows_float16=True
)
