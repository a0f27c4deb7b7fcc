"""Granite 4.0: Granite with a shared MLP, perhaps experts beside it, and Mamba-2 in most layers
of the hybrid models, which have no rope.
"""

from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import SharedExpert
from tokenshard.layers.mamba import Mamba2, MambaSpec
from tokenshard.layers.mlp import MLP
from tokenshard.layers.transformer import Mixer, Transformer
from tokenshard.models import config as configs
from tokenshard.models import granite, granite_moe, llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused

_MAMBA = "linear_attention"


class HybridDetails(msgspec.Struct, frozen=True, kw_only=True):
    shared_intermediate_size: Positive
    has_rope: bool
    layer_types: tuple[str, ...]
    mamba: MambaSpec | None


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, hybrid = llama.Parts(context, spec), msgspec.convert(spec.details, HybridDetails)
    rope, scale = parts.rope if hybrid.has_rope else None, spec.details["attention_multiplier"]

    def mixer(name: str, index: int) -> Mixer:
        if not hybrid.mamba or hybrid.layer_types[index] != _MAMBA:
            return parts.attention(name, index, rope=rope, scale=scale)
        eps = parts.details.norm_eps
        return Mamba2(context, f"{name}.mamba", _MAMBA, spec.hidden_size, hybrid.mamba, eps)

    def branches(name: str, index: int) -> tuple[Mixer, Layer]:
        mlp = f"{name}.shared_mlp", spec.hidden_size, hybrid.shared_intermediate_size
        if spec.routing is None:
            return mixer(name, index), MLP(context, *mlp, Activation.SILU)
        shared = SharedExpert(context, *mlp, Activation.SILU)
        return mixer(name, index), granite_moe.experts(parts, name, index, shared)

    return granite.transformer(parts, branches)


def _mamba(config: Any) -> MambaSpec:
    configs.require_groups(config.mamba_n_heads, config.mamba_n_groups)
    return MambaSpec(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
        step_limits=configs.step_limits(config),
    )


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    """Every release of transformers knows the kinds of layer by their published names."""
    published = {_MAMBA: "mamba", "full_attention": "attention"}
    kinds = raw.get("layer_types")
    return raw | {"layer_types": [published.get(kind, kind) for kind in kinds]} if kinds else raw


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, {"normalization_function": "rmsnorm"})
    if (positions := config.position_embedding_type) not in ("rope", "nope", None):
        raise ValueError(f"position_embedding_type={positions!r} is neither 'rope' nor 'nope'")
    kinds = configs.hybrid_layer_types(config.layer_types, _MAMBA)
    count = config.num_local_experts
    spec = granite.parse_variant(config, configs.routing(config, count) if count else None)
    details = HybridDetails(
        shared_intermediate_size=config.shared_intermediate_size,
        has_rope=positions == "rope",
        layer_types=kinds,
        mamba=_mamba(config) if _MAMBA in kinds else None,
    )
    if details.mamba is None:
        return configs.extended(spec, details, spec.routing)
    ranks = min(config.num_attention_heads, details.mamba.heads)
    states = configs.hybrid_states(kinds, _MAMBA, details.mamba.state_bytes, llama.kv_width(spec))
    return configs.extended(
        spec, details, spec.routing, states=states, max_tensor_parallel_size=ranks
    )


FAMILY = Family(
    ("GraniteMoeHybridForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS
    | {"has_rope": "position_embedding_type", "mamba": "the mamba_* sizes"},
    standardise=_standardise,
    renames=granite_moe.RENAMES,
    views=lambda spec: [
        *fused("shared_mlp.input_linear", ("gate_proj", 1), ("up_proj", 1)),
        View("shared_mlp.down_proj", "shared_mlp.output_linear"),
    ],
)
