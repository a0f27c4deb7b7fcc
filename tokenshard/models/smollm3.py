"""SmolLM3: Llama in which some layers, as a rule each fourth, have no rope."""

from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class SmolDetails(msgspec.Struct, frozen=True):
    rope_layers: tuple[int, ...]


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)

    def block(name: str, index: int) -> Block:
        rope = parts.rope if index in spec.details["rope_layers"] else None
        return parts.block(name, parts.attention(name, index, rope=rope), parts.mlp(name))

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    spec = llama.parse_variant(
        config,
        configs.layer_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        own_keys=["no_rope_layers"],
    )
    # Despite its name, the list holds 1 for a layer that has rope.
    has_rope, layers = config.no_rope_layers, config.num_hidden_layers
    if len(has_rope) < layers:
        raise ValueError(f"no_rope_layers has {len(has_rope)} entries for {layers} layers")
    return configs.extended(spec, SmolDetails(tuple(i for i in range(layers) if has_rope[i])))


FAMILY = Family(
    ("SmolLM3ForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"rope_layers": "no_rope_layers"},
    unlisted_keys=("head_dim",),
)
