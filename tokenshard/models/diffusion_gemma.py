"""DiffusionGemma, text only. One stack of layers runs both the causal rows and the canvases.

transformers calls these the encoder and the decoder. They share all weights but `layer_scalar`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Activation, Batch
from tokenshard.layers.attention import Attention, AttentionSpec, head_norm
from tokenshard.layers.context import Context
from tokenshard.layers.diffusion import DiffusionTransformer, ScaledSum, SelfConditioning
from tokenshard.layers.experts import MixtureOfExperts, Router
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.norm import RMSNorm, Scale
from tokenshard.layers.rotary import Rope, plain_rope
from tokenshard.layers.transformer import EMBEDDING, ResidualStream
from tokenshard.models import config as configs
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged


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


class _Block:
    """Each branch is normed before and after. A dense MLP and the experts run side by side."""

    def __init__(self, context: Context, spec: ModelSpec, gemma: GemmaDetails, index: int) -> None:
        assert spec.routing is not None
        name, hidden, gelu = f"model.layers.{index}", spec.hidden_size, Activation.GELU

        def norm(part: str, weight: str = "weight") -> RMSNorm:
            return RMSNorm(context, f"{name}.{part}", hidden, gemma.norm_eps, weight=weight)

        kind = gemma.layer_types[index]
        self._before_attention = norm("input_layernorm")
        self._attention = _attention(context, f"{name}.self_attn", hidden, gemma, kind)
        self._after_attention = norm("post_attention_layernorm")

        self._before_mlp = norm("pre_feedforward_layernorm")
        self._mlp = GatedMLP(context, f"{name}.mlp", hidden, gemma.intermediate_size, gelu)
        self._after_mlp = norm("post_feedforward_layernorm_1")

        self._before_router = norm("router", weight="scale")
        self._router_scale = Scale(context, hidden**-0.5)
        router = Router(
            context,
            f"{name}.router.proj",
            hidden,
            spec.routing,
            layer=index,
            renormalise=True,
            scales=f"{name}.router.per_expert_scale",
        )
        self._before_experts = norm("pre_feedforward_layernorm_2")
        self._experts = MixtureOfExperts(
            context, f"{name}.experts", hidden, gemma.expert_width, router, gelu
        )
        self._after_experts = norm("post_feedforward_layernorm_2")

        self._after_both = norm("post_feedforward_layernorm")
        self._sum = ScaledSum(context, f"{name}.encoder_layer_scalar", f"{name}.layer_scalar")

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        """Each block ends in a whole sum, so `stream.x` is the residual stream."""
        return stream.x, *self._attention.cache(self._before_attention(stream.x), batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        residual, *queries = cached
        attended = self._after_attention(self._attention.finish(queries, batch))
        x, residual = self._before_mlp.of_sum(attended, residual)
        dense = self._after_mlp(self._mlp(x))
        router_input = self._router_scale(self._before_router(residual))
        routed = self._after_experts(self._experts(self._before_experts(residual), router_input))
        both, _ = self._after_both.of_sum(routed, dense)
        return ResidualStream(self._sum(residual, both, batch))


def _attention(
    context: Context, name: str, hidden: int, gemma: GemmaDetails, layer_type: str
) -> Attention:
    shape = gemma.attention[layer_type]
    kind = AttentionSpec(
        state=layer_type,
        query_heads=gemma.query_heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        scale=shape.head_dim**-0.5,
        rope=_rope(shape),
        qkv_bias=gemma.attention_bias,
        output_bias=gemma.attention_bias,
        # A layer without a window takes its values from the projection of its keys.
        value_projection="v_proj" if shape.window else "k_proj",
    )
    norm = head_norm(context, name, shape.head_dim, gemma.norm_eps)
    norm = dataclasses.replace(norm, value_weight=torch.ones_like(norm.key_weight))
    return Attention(context, name, hidden, kind, norm)


def _build(context: Context, spec: ModelSpec) -> DiffusionTransformer:
    gemma = msgspec.convert(spec.details, GemmaDetails)
    hidden, width, eps = spec.hidden_size, gemma.intermediate_size, gemma.norm_eps
    return DiffusionTransformer(
        context,
        spec,
        conditioning=SelfConditioning(context, "model.self_conditioning", hidden, width, eps),
        blocks=[_Block(context, spec, gemma, index) for index in range(len(gemma.layer_types))],
        norm=RMSNorm(context, "model.norm", hidden, eps),
        embedding_scale=math.sqrt(hidden),
        soft_cap=gemma.final_logit_softcapping,
    )


def _rope(shape: AttentionShape) -> Rope:
    """The model's scores are unscaled, so the table's factor cancels attention's `scale`.

    A plain table with a `scale` of 1 would round differently, and stored captures rely on the bits.
    """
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
        head_weight=EMBEDDING,
        states={kind: Paged(window) for kind, window in windows.items()},
        details=configs.checked(details),
        routing=configs.routing(text, text.num_experts, top_k_key="top_k_experts"),
        canvas_length=config.canvas_length,
    )


FAMILY = Family(
    ("DiffusionGemmaForBlockDiffusion",),
    _parse,
    _build,
    config_keys=configs.COMMON_KEYS
    | {"attention": "a layer type's head sizes, sliding_window or rope_parameters"},
    unlisted_keys=("global_head_dim", "num_global_key_value_heads"),
    oldest_transformers=(5, 15),
    renames=[  # The encoder and the decoder are one stack of layers, but for a scalar in each.
        (r"^model\.encoder\.language_model\.(.*)\.(?=layer_scalar$)", r"model.\1.encoder_"),
        (r"^model\.(decoder|encoder\.language_model)\.", "model."),
    ],
    unused=("model.encoder.vision_tower.", "model.encoder.embed_vision."),
)
