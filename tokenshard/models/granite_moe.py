"""Granite-MoE: Llama with a mixture of experts in every layer, and four constant multipliers."""

import math
from typing import Annotated, Any

import msgspec

from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.interface import Family
from tokenshard.protocol.model import ModelSpec

AboveZero = Annotated[float, msgspec.Meta(gt=0)]


class GraniteDetails(msgspec.Struct, frozen=True, kw_only=True):
    """These have the names that they have in config.json."""

    embedding_multiplier: float
    residual_multiplier: float
    attention_multiplier: AboveZero  # takes the place of `head_dim ** -0.5`
    logits_scaling: AboveZero  # divides the logits


def _build(context: Context, spec: ModelSpec) -> llama.Llama:
    granite = msgspec.convert(spec.details, GraniteDetails)
    base = msgspec.convert(spec.details, llama.LlamaDetails)

    def experts(name: str, layer: int) -> Layer:
        assert spec.routing is not None
        block, shape = f"{name}.block_sparse_moe", (spec.hidden_size, base.intermediate_size)
        return MixtureOfExperts(
            context, block, *shape, spec.routing, layer=layer, renormalise=True, router="router"
        )

    multipliers = llama.Multipliers(
        embedding=granite.embedding_multiplier,
        residual=granite.residual_multiplier,
        attention=granite.attention_multiplier * math.sqrt(base.head_dim),
        logits=1 / granite.logits_scaling,
    )
    return llama.Llama(context, spec, experts, multipliers)


def _parse(config: Any) -> ModelSpec:
    keys, bias = GraniteDetails.__struct_fields__, config.attention_bias
    windows = configs.same_window(config, None)
    spec = llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias, own_keys=keys)
    details = msgspec.convert({key: getattr(config, key) for key in keys}, GraniteDetails)
    return configs.extended(spec, details, configs.routing(config, config.num_local_experts))


FAMILY = Family(("GraniteMoeForCausalLM",), _parse, _build)
