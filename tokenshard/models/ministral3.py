"""Ministral 3: Mistral whose queries grow with the position. Its wrapper also holds Mistrals."""

import dataclasses
from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.rotary import QueryScaling
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama, mistral
from tokenshard.models.family import Family, with_wrapper
from tokenshard.protocol.model import ModelSpec

_BETA = "llama_4_scaling_beta"


class Ministral3Details(msgspec.Struct, frozen=True, kw_only=True):
    query_scaling: QueryScaling | None = None


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)
    scaling = msgspec.convert(spec.details, Ministral3Details).query_scaling

    def block(name: str, index: int) -> Block:
        attention = parts.attention(name, index, query_scaling=scaling)
        return parts.block(name, attention, parts.mlp(name))

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    if config.model_type in ("mistral", "ministral"):
        return mistral.FAMILY.parse(config)
    if config.model_type != "ministral3":
        raise ValueError(
            f"a text_config of model_type {config.model_type!r} is not supported; the nearest "
            "that are supported are 'ministral3', 'ministral' and 'mistral'"
        )
    rope, windows = config.rope_parameters, configs.same_window(config, config.sliding_window)
    beta, period = rope.get(_BETA), rope.get("original_max_position_embeddings")
    details = Ministral3Details(query_scaling=QueryScaling(beta, period) if beta else None)
    return configs.extended(llama.parse_variant(config, windows, own_keys=[_BETA]), details)


FAMILY = Family(
    ("Ministral3ForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"query_scaling": _BETA},
)
_WRAPPED = with_wrapper(FAMILY, "Mistral3ForConditionalGeneration")
# Mistral Small 3 has a head of its own and does not say so. transformers' default is a tie.
WRAPPER = dataclasses.replace(
    _WRAPPED, standardise=lambda raw: {"tie_word_embeddings": False} | _WRAPPED.standardise(raw)
)
