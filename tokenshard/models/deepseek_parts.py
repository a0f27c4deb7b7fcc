"""DeepSeek-V3's experts and its MTP layer, which the GLM models have too."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert, SigmoidScoring
from tokenshard.layers.linear import SplitInputLinear
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.transformer import Block, MTPLayer, Transformer
from tokenshard.models import config as configs
from tokenshard.protocol.model import ModelSpec

# Published configs state these keys, and transformers ignores them. Only these values are
# implemented.
FIXED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "mlp_bias": False,
}
CONFIG_KEYS = configs.COMMON_KEYS | {
    "layers": "num_hidden_layers",
    "expert_layers": "the expert layers of mlp_layer_types or first_k_dense_replace",
    "mlp_width": "intermediate_size",
    "shared_expert_width": "n_shared_experts times moe_intermediate_size",
    "scoring": "n_group, topk_group or routed_scaling_factor",
}


class MLPDetails(msgspec.Struct, frozen=True, kw_only=True):
    layers: Positive
    expert_layers: tuple[int, ...]
    mlp_width: Positive
    expert_width: Positive
    shared_expert_width: Annotated[int, msgspec.Meta(ge=0)]
    scoring: SigmoidScoring
    renormalise: bool


def mlp(context: Context, spec: ModelSpec, block: str, index: int) -> Layer:
    """A block's MLP or experts. The MTP layer follows the last, and has experts if any has."""
    own, name = msgspec.convert(spec.details, MLPDetails), f"{block}.mlp"
    hidden, silu, is_mtp = spec.hidden_size, Activation.SILU, index == own.layers
    if spec.routing is None or not (is_mtp or index in own.expert_layers):
        return MLP(context, name, hidden, own.mlp_width, silu)
    router = Router(
        context,
        f"{name}.gate",
        hidden,
        spec.routing,
        layer=None if is_mtp else index,
        renormalise=own.renormalise,
        sigmoid=own.scoring,
    )
    shared = None
    if width := own.shared_expert_width:
        shared = SharedExpert(context, f"{name}.shared_experts", hidden, width, silu)
    experts = f"{name}.experts"
    return MixtureOfExperts(context, experts, hidden, own.expert_width, router, silu, shared)


def mtp_layer(context: Context, spec: ModelSpec, model: Transformer, block: Block) -> MTPLayer:
    name, hidden = spec.mtp_prefixes[0].removesuffix("."), spec.hidden_size

    def norm(part: str) -> RMSNorm:
        return RMSNorm(context, f"{name}.{part}", hidden, spec.details["norm_eps"])

    return MTPLayer(
        embedding=model.embedding,
        embedding_norm=norm("enorm"),
        hidden_norm=norm("hnorm"),
        join=SplitInputLinear(context, f"{name}.eh_proj", [hidden, hidden], hidden),
        block=block,
        norm=norm("shared_head.norm"),
    )


def mlp_details(config: Any, expert_layers: Sequence[int]) -> MLPDetails:
    return MLPDetails(
        layers=config.num_hidden_layers,
        expert_layers=tuple(expert_layers),
        mlp_width=config.intermediate_size,
        expert_width=config.moe_intermediate_size,
        shared_expert_width=config.moe_intermediate_size * config.n_shared_experts,
        scoring=scoring(config),
        renormalise=bool(config.norm_topk_prob),
    )


def mtp_prefixes(config: Any) -> tuple[str, ...]:
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
    return tuple(f"model.layers.{index}." for index in range(first, first + count))


def scoring(config: Any) -> SigmoidScoring:
    experts, groups, kept = config.n_routed_experts, config.n_group or 1, config.topk_group or 1
    size, rest = divmod(experts, groups)
    are_valid_groups = not rest and size >= 2  # A group ranks by its two best experts.
    keeps_enough = kept <= groups and kept * size >= (config.num_experts_per_tok or 0)
    if not (are_valid_groups and keeps_enough):
        raise ValueError(
            f"num_experts_per_tok={config.num_experts_per_tok} of {experts} experts cannot be "
            f"chosen with n_group={groups} and topk_group={kept}"
        )
    return SigmoidScoring(groups, kept, float(config.routed_scaling_factor))
