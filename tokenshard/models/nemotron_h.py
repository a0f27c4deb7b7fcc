"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts, and no more.

Attention has no rotation. MLPs and experts have a squared ReLU, and no gate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, Layer
from tokenshard.layers.attention import Attention, AttentionSpec
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert, SigmoidScoring
from tokenshard.layers.linear import GatheredLinear
from tokenshard.layers.mamba import Mamba2, MambaSpec
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.transformer import EMBEDDING, HEAD, Mixer, ResidualStream, Transformer
from tokenshard.models import config as configs
from tokenshard.models import deepseek_parts
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View

_FULL, _MAMBA = "full_attention", "linear_attention"
_FIXED = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "attention_bias": False,
    "sliding_window": None,
}
_RELU2 = Activation(Curve.SQUARED_RELU, gated=False)


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    width: Positive
    shared_width: Positive
    latent_size: Positive | None  # The routed experts may work on a narrower projection.
    renormalise: bool
    scoring: SigmoidScoring


class NemotronDetails(msgspec.Struct, frozen=True, kw_only=True):
    layer_types: tuple[str, ...]
    query_heads: Positive
    kv_heads: Positive
    head_dim: Positive
    mamba: MambaSpec
    intermediate_size: Positive
    mlp_bias: bool
    experts: Experts | None
    norm_eps: float
    tied_embeddings: bool


@dataclass(frozen=True)
class _Stateless:
    """An MLP in the place of a mixer."""

    layer: Layer

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        return [x]

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.layer(*cached)


@dataclass(frozen=True)
class _Block:
    """`h += mixer(norm(h))`."""

    norm: RMSNorm
    mixer: Mixer

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        x, residual = self.norm.of_sum(stream.x, stream.residual)
        return residual, *self.mixer.cache(x, batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        return ResidualStream(self.mixer.finish(cached[1:], batch), cached[0])


def _experts(context: Context, spec: ModelSpec, moe: Experts, name: str, layer: int) -> Layer:
    assert spec.routing is not None
    hidden, latent = spec.hidden_size, moe.latent_size
    rule: dict[str, Any] = {"renormalise": moe.renormalise, "sigmoid": moe.scoring}
    router = Router(context, f"{name}.gate", hidden, spec.routing, layer=layer, **rule)
    routed, shared = f"{name}.experts", (f"{name}.shared_experts", hidden, moe.shared_width, _RELU2)
    if latent is None:
        beside = SharedExpert(context, *shared)
        return MixtureOfExperts(context, routed, hidden, moe.width, router, _RELU2, beside)
    narrow = GatheredLinear(context, f"{name}.fc1_latent_proj", hidden, latent, bias=False)
    experts = MixtureOfExperts(context, routed, latent, moe.width, router, _RELU2)
    widen = GatheredLinear(context, f"{name}.fc2_latent_proj", latent, hidden, bias=False)
    dense = MLP(context, *shared)
    return lambda x: context.kernels.add(widen(experts(narrow(x), x)), context.joined(dense(x)))


def _build(context: Context, spec: ModelSpec) -> Transformer:
    model, hidden = msgspec.convert(spec.details, NemotronDetails), spec.hidden_size
    attention = AttentionSpec(
        state=_FULL,
        query_heads=model.query_heads,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        scale=model.head_dim**-0.5,
        rope=None,
    )

    def mixer(name: str, kind: str, layer: int) -> Mixer:
        if kind == _MAMBA:
            return Mamba2(context, name, _MAMBA, hidden, model.mamba, model.norm_eps)
        if kind == _FULL:
            return Attention(context, name, hidden, attention)
        if kind == "moe" and model.experts:
            return _Stateless(_experts(context, spec, model.experts, name, layer))
        width = model.intermediate_size
        return _Stateless(MLP(context, name, hidden, width, _RELU2, model.mlp_bias))

    def norm(name: str) -> RMSNorm:
        return RMSNorm(context, f"{name}.norm", hidden, model.norm_eps)

    blocks = [
        _Block(norm(f"model.layers.{layer}"), mixer(f"model.layers.{layer}.mixer", kind, layer))
        for layer, kind in enumerate(model.layer_types)
    ]
    return Transformer(context, spec, blocks, norm("model"))


def _parse_experts(config: Any) -> Experts:
    configs.require_values(config, {"mlp_bias": False, "n_shared_experts": 1})
    return Experts(
        width=config.moe_intermediate_size,
        shared_width=config.moe_shared_expert_intermediate_size,
        latent_size=config.moe_latent_size,
        renormalise=config.norm_topk_prob,
        scoring=deepseek_parts.scoring(config),
    )


def _parse(config: Any) -> ModelSpec:
    configs.refuse_foreign_keys(config, own_keys=["routed_scaling_factor"])
    configs.require_values(config, _FIXED)
    configs.require_groups(config.num_attention_heads, config.num_key_value_heads)
    configs.require_groups(config.mamba_num_heads, config.n_groups)
    kinds = configs.hybrid_layer_types(config.layers_block_type, _MAMBA, "mlp", "moe")
    details = NemotronDetails(
        layer_types=kinds,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        mamba=MambaSpec(
            heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            groups=config.n_groups,
            state_dim=config.ssm_state_size,
            taps=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            projection_bias=config.use_bias,
            step_limits=configs.step_limits(config),
        ),
        intermediate_size=config.intermediate_size,
        mlp_bias=config.mlp_bias,
        experts=_parse_experts(config) if "moe" in kinds else None,
        norm_eps=float(config.layer_norm_epsilon),
        tied_embeddings=config.tie_word_embeddings,
    )
    kv_width = details.kv_heads * details.head_dim
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=min(details.query_heads, details.mamba.heads),
        head_weight=EMBEDDING if details.tied_embeddings else HEAD,
        states=configs.hybrid_states(kinds, _MAMBA, details.mamba.state_bytes, kv_width),
        details=configs.checked(details),
        routing=configs.routing(config, config.n_routed_experts) if details.experts else None,
    )


FAMILY = Family(
    ("NemotronHForCausalLM",),
    _parse,
    _build,
    config_keys=configs.COMMON_KEYS
    | {
        "layer_types": "hybrid_override_pattern (or layers_block_type)",
        "norm_eps": "layer_norm_epsilon",
        "mamba": "the sizes of Mamba-2",
        "experts": "the settings of the experts",
    },
    unlisted_keys=("hybrid_override_pattern",),
    published_code=(
        "configuration_nemotron_h.NemotronHConfig",
        "modeling_nemotron_h.NemotronHForCausalLM",
    ),
    oldest_transformers=(5, 15),
    renames=[
        (r"^backbone\.", "model."),
        (r"^model\.embeddings?\.", "model.embed_tokens."),
        (r"^model\.norm_f\.", "model.norm."),
    ],
    views=lambda spec: [View("experts.up_proj", "experts.up_proj")],
)
