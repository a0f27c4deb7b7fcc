"""OLMo 3: OLMo 2 with a window in most layers, and rope scaling only in the others."""

from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.rotary import Rope
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama, olmo2
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class Olmo3Details(msgspec.Struct, frozen=True, kw_only=True):
    local_rope: Rope  # of the layers that have a window


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, olmo = llama.Parts(context, spec), msgspec.convert(spec.details, Olmo3Details)

    def block(name: str, index: int) -> Block:
        rope = olmo.local_rope if parts.details.windows[index] else parts.rope
        return olmo2.PostNormBlock(parts, name, olmo2.attention(parts, name, index, rope=rope))

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    full, local = (
        configs.with_rope(config, config.rope_parameters[f"{kind}_attention"])
        for kind in ("full", "sliding")
    )
    configs.refuse_foreign_keys(local)
    spec = olmo2.parse_variant(full, configs.layer_windows(config))
    return configs.extended(
        spec, Olmo3Details(local_rope=configs.rope(local, spec.details["head_dim"]))
    )


FAMILY = Family(
    ("Olmo3ForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"local_rope": "rope_parameters"},
    oldest_transformers=(5, 15),
)
