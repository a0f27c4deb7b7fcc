"""Qwen3.5 and Qwen3.5-MoE, text only: Gated DeltaNet among gated attention, and an MTP layer.

Every norm multiplies by 1 + weight, except the one inside Gated DeltaNet. On text, the multimodal
rotary embedding is the ordinary one, over the first dimensions of each head.
"""

import dataclasses
import functools
from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.attention import Attention, AttentionSpec, head_norm
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert
from tokenshard.layers.gated_delta import DeltaShape, GatedDeltaNet
from tokenshard.layers.linear import SplitInputLinear
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Rope, plain_rope
from tokenshard.layers.transformer import (
    EMBEDDING,
    HEAD,
    Mixer,
    MTPLayer,
    PreNormBlock,
    Transformer,
)
from tokenshard.models import config as configs
from tokenshard.models.family import Family, with_wrapper
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import StateSpec

_FULL, _LINEAR = "full_attention", "linear_attention"


class Qwen35Details(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Captures identify a model by these values, so a new field needs a default."""

    layer_types: tuple[str, ...]
    query_heads: Positive
    kv_heads: Positive
    head_dim: Positive
    rotary_dim: Positive
    rope_theta: float
    interpolated_rope: Rope | None
    attention_bias: bool
    delta: DeltaShape
    mlp_width: Positive  # of the dense MLP, or of each routed expert
    shared_expert_width: int
    norm_eps: float
    tied_embeddings: bool


def _norm(context: Context, spec: ModelSpec, name: str) -> RMSNorm:
    return RMSNorm(context, name, spec.hidden_size, spec.details["norm_eps"], shift=1)


def _attention(context: Context, name: str, hidden: int, qwen: Qwen35Details) -> Attention:
    kind = AttentionSpec(
        state=_FULL,
        query_heads=qwen.query_heads,
        kv_heads=qwen.kv_heads,
        head_dim=qwen.head_dim,
        scale=qwen.head_dim**-0.5,
        rope=qwen.interpolated_rope or plain_rope(qwen.rotary_dim, qwen.rope_theta, None),
        qkv_bias=qwen.attention_bias,
        output_bias=qwen.attention_bias,
        has_output_gate=True,
    )
    norm = head_norm(context, name, qwen.head_dim, qwen.norm_eps, shift=1)
    return Attention(context, name, hidden, kind, norm)


def _mlp(
    context: Context, spec: ModelSpec, qwen: Qwen35Details, name: str, layer: int | None
) -> Layer:
    hidden, silu = spec.hidden_size, Activation.SILU
    if spec.routing is None:
        return MLP(context, name, hidden, qwen.mlp_width, silu)
    router = Router(context, f"{name}.gate", hidden, spec.routing, layer=layer, renormalise=True)
    shared = None
    if width := qwen.shared_expert_width:
        gate = f"{name}.shared_expert_gate"
        shared = SharedExpert(context, f"{name}.shared_expert", hidden, width, silu, gate)
    experts = f"{name}.experts"
    return MixtureOfExperts(context, experts, hidden, qwen.mlp_width, router, silu, shared)


def _block(context: Context, spec: ModelSpec, name: str, layer: int | None) -> PreNormBlock:
    """The MTP layer's block has no `layer` index, and always has full attention."""
    qwen, hidden = msgspec.convert(spec.details, Qwen35Details), spec.hidden_size
    mixer: Mixer
    if layer is None or qwen.layer_types[layer] == _FULL:
        mixer = _attention(context, f"{name}.self_attn", hidden, qwen)
    else:
        delta = f"{name}.linear_attn"
        mixer = GatedDeltaNet(context, delta, _LINEAR, hidden, qwen.delta, qwen.norm_eps)
    return PreNormBlock(
        mixer_norm=_norm(context, spec, f"{name}.input_layernorm"),
        mixer=mixer,
        mlp_norm=_norm(context, spec, f"{name}.post_attention_layernorm"),
        mlp=_mlp(context, spec, qwen, f"{name}.mlp", layer),
    )


def _build(context: Context, spec: ModelSpec) -> Transformer:
    layers = range(len(spec.details["layer_types"]))
    blocks = [_block(context, spec, f"model.layers.{layer}", layer) for layer in layers]
    return Transformer(context, spec, blocks, _norm(context, spec, "model.norm"))


def _build_mtp(context: Context, spec: ModelSpec, model: Transformer) -> MTPLayer:
    hidden = spec.hidden_size
    return MTPLayer(
        embedding=model.embedding,
        embedding_norm=_norm(context, spec, "mtp.pre_fc_norm_embedding"),
        hidden_norm=_norm(context, spec, "mtp.pre_fc_norm_hidden"),
        join=SplitInputLinear(context, "mtp.fc", [hidden, hidden], hidden),
        block=_block(context, spec, "mtp.layers.0", layer=None),
        norm=_norm(context, spec, "mtp.norm"),
    )


def _states(qwen: Qwen35Details) -> dict[str, StateSpec]:
    matrices = qwen.delta.value_heads * qwen.delta.key_dim * qwen.delta.value_dim * 4
    return configs.hybrid_states(qwen.layer_types, _LINEAR, matrices, qwen.kv_heads * qwen.head_dim)


def parse(config: Any, has_experts: bool = False) -> ModelSpec:
    configs.refuse_foreign_keys(config, own_keys=["partial_rotary_factor"])
    configs.require_silu(config)
    if not getattr(config, "attn_output_gate", True):
        raise ValueError("attn_output_gate=False is not supported")
    # transformers ignores this key. In vLLM it names the activation of Gated DeltaNet's gate.
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise ValueError(f"output_gate_type={gate!r} is not supported; 'silu' is")
    if getattr(config, "mlp_only_layers", None):
        raise ValueError(f"mlp_only_layers is not supported for {config.model_type} models")
    delta = DeltaShape(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    configs.require_groups(config.num_attention_heads, config.num_key_value_heads)
    configs.require_groups(delta.value_heads, delta.key_heads)
    rope = config.rope_parameters
    rotary_dim = int(config.head_dim * rope.get("partial_rotary_factor", 1.0))
    if configs.rope_type(config) == "llama3" or rotary_dim % 2 or rotary_dim > config.head_dim:
        raise ValueError(f"rope_parameters={rope} are not supported for heads of {config.head_dim}")
    routing = configs.routing(config, config.num_experts) if has_experts else None
    details = Qwen35Details(
        layer_types=configs.hybrid_layer_types(config.layer_types, _LINEAR),
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rotary_dim=rotary_dim,
        rope_theta=float(rope["rope_theta"]),
        interpolated_rope=configs.interpolated_rope(config),
        attention_bias=config.attention_bias,
        delta=delta,
        mlp_width=config.moe_intermediate_size if routing else config.intermediate_size,
        shared_expert_width=config.shared_expert_intermediate_size if routing else 0,
        norm_eps=float(config.rms_norm_eps),
        tied_embeddings=config.tie_word_embeddings,
    )
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=configs.max_positions(config),
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=min(details.query_heads, delta.value_heads),
        head_weight=EMBEDDING if details.tied_embeddings else HEAD,
        states=_states(details),
        details=configs.checked(details),
        routing=routing,
    )


DECODER = Family(
    (),
    parse,
    _build,
    _build_mtp,
    config_keys=configs.COMMON_KEYS
    | {
        "rotary_dim": "head_dim times partial_rotary_factor",
        "mlp_width": "intermediate_size (or moe_intermediate_size)",
        "shared_expert_width": "shared_expert_intermediate_size",
        "delta": "the linear_* sizes",
    },
    unlisted_keys=("full_attention_interval", "attn_output_gate", "mlp_only_layers"),
)
DENSE = with_wrapper(DECODER, "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
MOE = with_wrapper(
    dataclasses.replace(DECODER, parse=functools.partial(parse, has_experts=True)),
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
