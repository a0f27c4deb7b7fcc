"""Granite: Llama with four constant multipliers."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.transformer import Mixer, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec, Routing

AboveZero = Annotated[float, msgspec.Meta(gt=0)]


class GraniteDetails(msgspec.Struct, frozen=True, kw_only=True):
    """These have the names that they have in config.json."""

    embedding_multiplier: float
    residual_multiplier: float  # of each attention's and MLP's output
    attention_multiplier: AboveZero  # takes the place of `head_dim ** -0.5`
    logits_scaling: AboveZero  # divides the logits


def transformer(
    parts: llama.Parts, branches: Callable[[str, int], tuple[Mixer, Layer]]
) -> Transformer:
    """`branches` builds a block's attention and its MLP, from the block's name and index."""
    granite = msgspec.convert(parts.spec.details, GraniteDetails)
    return parts.transformer(
        lambda name, index: parts.block(name, *branches(name, index), granite.residual_multiplier),
        embedding_scale=granite.embedding_multiplier,
        logit_scale=1 / granite.logits_scaling,
    )


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, scale = llama.Parts(context, spec), spec.details["attention_multiplier"]
    return transformer(
        parts, lambda name, index: (parts.attention(name, index, scale=scale), parts.mlp(name))
    )


def parse_variant(config: Any, routing: Routing | None, mlp_bias: bool = False) -> ModelSpec:
    keys, bias = GraniteDetails.__struct_fields__, config.attention_bias
    windows = [None] * config.num_hidden_layers
    spec = llama.parse_variant(
        config, windows, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias, own_keys=keys
    )
    details = msgspec.convert({key: getattr(config, key) for key in keys}, GraniteDetails)
    return configs.extended(spec, details, routing)


def _parse(config: Any) -> ModelSpec:
    configs.same_window(config, None)
    return parse_variant(config, None, config.mlp_bias)


FAMILY = Family(("GraniteForCausalLM",), _parse, _build, config_keys=llama.CONFIG_KEYS)
