"""DiffusionGemma, text only. One stack of layers runs both the causal rows and the canvases.

transformers calls these the encoder and the decoder. They share all weights but `layer_scalar`.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Batch, HeadNorm, Layer
from tokenshard.layers.activation import Scale
from tokenshard.layers.attention import PagedAttention, QKVParallelLinear
from tokenshard.layers.context import Context
from tokenshard.layers.diffusion import ScaledSum, SelfConditioning, soft_embedding
from tokenshard.layers.embedding import Embedding, LMHead
from tokenshard.layers.experts import MixtureOfExperts
from tokenshard.layers.linear import RowParallelLinear
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.norm import PlainRMSNorm, RMSNorm
from tokenshard.layers.rotary import Rope, plain_rope, rotary_table
from tokenshard.models import config as configs
from tokenshard.models.interface import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class AttentionShape(msgspec.Struct, frozen=True, kw_only=True):
    kv_heads: Positive
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    window: Positive | None
    rope_theta: Annotated[float, msgspec.Meta(gt=0)]
    rotated_pairs: Annotated[int, msgspec.Meta(ge=0)]


class GemmaDetails(msgspec.Struct, frozen=True, kw_only=True):
    layer_types: tuple[str, ...]
    attention: dict[str, AttentionShape]  # by layer type
    query_heads: Positive
    attention_bias: bool
    intermediate_size: Positive
    expert_width: Positive
    norm_eps: float
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)]


class Attention:
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        gemma: GemmaDetails,
        kind: str,
        rotary: Tensor,
    ) -> None:
        shape, heads, bias = gemma.attention[kind], gemma.query_heads, gemma.attention_bias
        # A layer without a window takes its values from the projection of its keys.
        names = [f"{name}.{part}_proj" for part in ("qkv" if shape.window else "qkk")]
        dim = shape.head_dim
        self._qkv = QKVParallelLinear(context, names, hidden, heads, shape.kv_heads, dim, bias)
        query, key = (context.vector(f"{name}.{part}_norm.weight", dim) for part in "qk")
        norm = HeadNorm(query, key, gemma.norm_eps, value_weight=torch.ones_like(key))
        self._attend = PagedAttention(context, kind, self._qkv.heads, rotary, norm)
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", heads * dim, hidden, bias, unit=dim
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._out(self._attend(self._qkv(x), batch))


class DecoderLayer:
    """Each branch is normed before and after. A dense MLP and the experts run side by side."""

    def __init__(
        self, context: Context, spec: ModelSpec, gemma: GemmaDetails, index: int, rotary: Tensor
    ) -> None:
        assert spec.routing is not None
        name, hidden, eps = f"model.layers.{index}", spec.hidden_size, gemma.norm_eps

        def norm(part: str) -> PlainRMSNorm:
            return PlainRMSNorm(context, f"{name}.{part}.weight", hidden, eps)

        kind = gemma.layer_types[index]
        self._before_attention = norm("input_layernorm")
        self._attention = Attention(context, f"{name}.self_attn", hidden, gemma, kind, rotary)
        self._after_attention = norm("post_attention_layernorm")

        self._before_mlp = RMSNorm(context, f"{name}.pre_feedforward_layernorm", hidden, eps)
        self._mlp = GatedMLP(
            context, f"{name}.mlp", hidden, gemma.intermediate_size, bias=False, gelu=True
        )
        self._after_mlp = norm("post_feedforward_layernorm_1")

        self._before_router = PlainRMSNorm(context, f"{name}.router.scale", hidden, eps)
        self._router_scale = Scale(context, hidden**-0.5)
        self._before_experts = norm("pre_feedforward_layernorm_2")
        self._experts = MixtureOfExperts(
            context,
            name,
            hidden,
            gemma.expert_width,
            spec.routing,
            layer=index,
            renormalise=True,
            router="router.proj",
            gelu=True,
            scales="router.per_expert_scale",
        )
        self._after_experts = norm("post_feedforward_layernorm_2")

        self._after_both = RMSNorm(context, f"{name}.post_feedforward_layernorm", hidden, eps)
        self._sum = ScaledSum(context, f"{name}.encoder_layer_scalar", f"{name}.layer_scalar")

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        attended = self._attention(self._before_attention(residual), batch)
        x, residual = self._before_mlp(self._after_attention(attended), residual)
        dense = self._after_mlp(self._mlp(x))
        router_input = self._router_scale(self._before_router(residual))
        routed = self._after_experts(self._experts(self._before_experts(residual), router_input))
        return self._sum(residual, self._after_both(routed, dense)[0], batch)


class DiffusionGemma:
    def __init__(self, context: Context, spec: ModelSpec) -> None:
        gemma = msgspec.convert(spec.details, GemmaDetails)
        vocab, hidden, eps = spec.vocab_size, spec.hidden_size, gemma.norm_eps
        rotary = {kind: rotary_table(context, _rope(s)) for kind, s in gemma.attention.items()}
        self._embed = Embedding(context, _EMBEDDING, vocab, hidden)
        self.soft_embedding: Layer = soft_embedding(context, _EMBEDDING, vocab, hidden)
        self._scale = Scale(context, math.sqrt(hidden))
        self._condition = SelfConditioning(
            context, "model.self_conditioning", hidden, gemma.intermediate_size, eps
        )
        self._layers = [
            DecoderLayer(context, spec, gemma, index, rotary[kind])
            for index, kind in enumerate(gemma.layer_types)
        ]
        self._norm = PlainRMSNorm(context, "model.norm.weight", hidden, eps)
        self.head = LMHead(context, _EMBEDDING, vocab, hidden, gemma.final_logit_softcapping)
        self.aliases: Mapping[str, str] = {_HEAD: _EMBEDDING}

    def __call__(self, tokens: Tensor, batch: Batch, *beliefs: Tensor) -> Tensor:
        x = self._condition(self._scale(self._embed.joined(tokens)), self._scale(*beliefs), batch)
        for layer in self._layers:
            x = layer(x, batch)
        return self._norm(x)


def _rope(shape: AttentionShape) -> Rope:
    """The rotation scales queries and keys, and so cancels attention's own `head_dim ** -0.5`."""
    frequencies = plain_rope(shape.head_dim, shape.rope_theta, None).frequencies
    at_rest = (0.0,) * (len(frequencies) - shape.rotated_pairs)
    return Rope(frequencies[: shape.rotated_pairs] + at_rest, shape.head_dim**0.25)


def _attention_shape(text: Any, kind: str, window: int | None) -> AttentionShape:
    layer, rope = text.per_layer_config[kind], text.rope_parameters[kind]
    configs.require_groups(text.num_attention_heads, layer.num_key_value_heads)
    share = rope.get("partial_rotary_factor", 1)
    is_supported = {"default": share == 1, "proportional": share <= 1}.get(rope["rope_type"])
    if not is_supported or rope.get("factor", 1) != 1:
        raise ValueError(f"the rope_parameters of {kind}, {rope}, are not supported")
    return AttentionShape(
        kv_heads=layer.num_key_value_heads,
        head_dim=layer.head_dim,
        window=window,
        rope_theta=float(rope["rope_theta"]),
        rotated_pairs=int(share * layer.head_dim // 2),
    )


def _parse(config: Any) -> ModelSpec:
    text = config.text_config
    if text.use_bidirectional_attention == "all":
        raise ValueError("use_bidirectional_attention='all' is not supported: prompts are causal")
    if not (config.tie_word_embeddings and text.tie_word_embeddings):
        raise ValueError("tie_word_embeddings=False, which unties the encoder, is not supported")
    if text.hidden_activation != "gelu_pytorch_tanh":
        raise ValueError(
            f"hidden_activation {text.hidden_activation!r} is not supported; 'gelu_pytorch_tanh' is"
        )
    if not config.canvas_length:
        raise ValueError(f"canvas_length is {config.canvas_length}, not at least 1")
    configs.refuse_foreign_keys(text, ("final_logit_softcapping", "per_layer_config"))
    windows = dict(zip(text.layer_types, configs.layer_windows(text), strict=True))
    details = GemmaDetails(
        layer_types=tuple(text.layer_types),
        attention={kind: _attention_shape(text, kind, window) for kind, window in windows.items()},
        query_heads=text.num_attention_heads,
        attention_bias=text.attention_bias,
        intermediate_size=text.intermediate_size,
        expert_width=text.moe_intermediate_size,
        norm_eps=float(text.rms_norm_eps),
        final_logit_softcapping=text.final_logit_softcapping,
    )
    return ModelSpec(
        family=config.model_type,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        max_positions=text.max_position_embeddings,
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=text.num_attention_heads,
        head_weight=_EMBEDDING,
        states={kind: Paged(window) for kind, window in windows.items()},
        details=configs.checked(details),
        routing=configs.routing(text, text.num_experts, top_k_key="top_k_experts"),
        canvas_length=config.canvas_length,
    )


FAMILY = Family(("DiffusionGemmaForBlockDiffusion",), _parse, DiffusionGemma)
