"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in all layers or some."""

from typing import Annotated, Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert
from tokenshard.layers.transformer import Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama, qwen3
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class Qwen3MoeDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Captures identify a model by these values, so a new field needs a default."""

    expert_layers: tuple[int, ...]
    expert_width: Positive
    renormalise: bool
    shared_expert_width: Annotated[int, msgspec.Meta(ge=0)] = 0


def build(context: Context, spec: ModelSpec) -> Transformer:
    parts, qwen = llama.Parts(context, spec), msgspec.convert(spec.details, Qwen3MoeDetails)
    hidden, routing, silu = spec.hidden_size, spec.routing, Activation.SILU

    def mlp(name: str, layer: int) -> Layer:
        if routing is None or layer not in qwen.expert_layers:
            return parts.mlp(name)
        moe, shared = f"{name}.mlp", None
        router = Router(
            context, f"{moe}.gate", hidden, routing, layer=layer, renormalise=qwen.renormalise
        )
        if width := qwen.shared_expert_width:
            gate = f"{moe}.shared_expert_gate"
            shared = SharedExpert(context, f"{moe}.shared_expert", hidden, width, silu, gate)
        experts = f"{moe}.experts"
        return MixtureOfExperts(context, experts, hidden, qwen.expert_width, router, silu, shared)

    return parts.transformer(
        lambda name, index: parts.block(name, parts.attention(name, index), mlp(name, index))
    )


def with_experts(
    spec: ModelSpec, config: Any, renormalise: bool, shared_expert_width: int = 0
) -> ModelSpec:
    """A variant of Llama's spec, with the experts that a config of Qwen's describes."""
    if (step := config.decoder_sparse_step) < 1:
        raise ValueError(f"decoder_sparse_step is {step}, not at least 1")
    sparse = range(step - 1, config.num_hidden_layers, step)
    layers = [i for i in sparse if config.num_experts and i not in config.mlp_only_layers]
    details = Qwen3MoeDetails(
        expert_layers=tuple(layers),
        expert_width=config.moe_intermediate_size,
        renormalise=renormalise,
        shared_expert_width=shared_expert_width,
    )
    routing = configs.routing(config, config.num_experts) if layers else None
    return configs.extended(spec, details, routing)


def _parse(config: Any) -> ModelSpec:
    spec = qwen3.parse_variant(config, configs.same_window(config, config.sliding_window))
    return with_experts(spec, config, config.norm_topk_prob)


CONFIG_KEYS = llama.CONFIG_KEYS | {
    "expert_layers": "the expert layers of mlp_only_layers and decoder_sparse_step",
    "shared_expert_width": "shared_expert_intermediate_size",
}
FAMILY = Family(
    ("Qwen3MoeForCausalLM",),
    _parse,
    build,
    config_keys=CONFIG_KEYS,
    unlisted_keys=("head_dim", "num_experts"),
)
