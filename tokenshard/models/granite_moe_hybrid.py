"""Granite 4.0: Granite with a shared MLP, perhaps experts beside it, and perhaps no rope."""

from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Activation, Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import SharedExpert
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.transformer import Mixer, Transformer
from tokenshard.models import config as configs
from tokenshard.models import granite, granite_moe, llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused


class HybridDetails(msgspec.Struct, frozen=True, kw_only=True):
    shared_intermediate_size: Positive
    has_rope: bool


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, hybrid = llama.Parts(context, spec), msgspec.convert(spec.details, HybridDetails)
    rope, scale = parts.rope if hybrid.has_rope else None, spec.details["attention_multiplier"]

    def branches(name: str, index: int) -> tuple[Mixer, Layer]:
        mixer = parts.attention(name, index, rope=rope, scale=scale)
        mlp = f"{name}.shared_mlp", spec.hidden_size, hybrid.shared_intermediate_size
        if spec.routing is None:
            return mixer, GatedMLP(context, *mlp, Activation.SILU)
        shared = SharedExpert(context, *mlp, Activation.SILU)
        return mixer, granite_moe.experts(parts, name, index, shared)

    return granite.transformer(parts, branches)


def _parse(config: Any) -> ModelSpec:
    if unknown := set(config.layer_types) - {"attention", "full_attention"}:
        raise ValueError(f"layer_types holds {min(unknown)!r}, which is not supported")
    count = config.num_local_experts
    spec = granite.parse_variant(config, configs.routing(config, count) if count else None)
    details = HybridDetails(
        shared_intermediate_size=config.shared_intermediate_size,
        has_rope=config.position_embedding_type == "rope",
    )
    return configs.extended(spec, details, spec.routing)


FAMILY = Family(
    ("GraniteMoeHybridForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"has_rope": "position_embedding_type"},
    renames=granite_moe.RENAMES,
    views=lambda spec: [
        *fused("shared_mlp.input_linear", ("gate_proj", 1), ("up_proj", 1)),
        View("shared_mlp.down_proj", "shared_mlp.output_linear"),
    ],
)
