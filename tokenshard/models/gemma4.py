"""Gemma 4, text only: Gemma 3 with wider heads in the full layers, a norm on the values, a scalar
on each layer's output, and in some models experts beside the MLP.

E2B and E4B also have an embedding for each layer, and their last layers share earlier ones' keys.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Batch, HeadNorm
from tokenshard.layers.attention import Attention, AttentionSpec, head_norm
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import Embedding
from tokenshard.layers.experts import MixtureOfExperts, Router
from tokenshard.layers.linear import Columns, GatheredLinear, projection
from tokenshard.layers.mix import ScaledSum
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm, Scale
from tokenshard.layers.rotary import Rope, plain_rope
from tokenshard.layers.transformer import EMBEDDING, HEAD, Block, ResidualStream, Transformer
from tokenshard.models import config as configs
from tokenshard.models import gemma3
from tokenshard.models.family import Family, with_wrapper
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged


class AttentionShape(msgspec.Struct, frozen=True, kw_only=True):
    kv_heads: Positive
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    window: Positive | None
    rope_theta: Annotated[float, msgspec.Meta(gt=0)]
    rotated_pairs: Annotated[int, msgspec.Meta(ge=0)]


class GemmaDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Captures identify a model by these values, so a new field needs a default."""

    layer_types: tuple[str, ...]
    attention: dict[str, AttentionShape]  # by layer type
    query_heads: Positive
    attention_bias: bool
    intermediate_size: Positive
    expert_width: Positive | None
    norm_eps: float
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None
    keys_are_values: bool = True  # A layer without a window has one projection for both.
    tied_embeddings: bool = True
    # These have the names that they have in config.json.
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0)] = 0
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False  # in the layers that share keys

    @property
    def first_sharing_layer(self) -> int:
        return len(self.layer_types) - self.num_kv_shared_layers


CONFIG_KEYS = configs.COMMON_KEYS | {
    "attention": "a layer type's head sizes, sliding_window or rope_parameters",
    "keys_are_values": "attention_k_eq_v",
}
UNLISTED_KEYS = "global_head_dim", "num_global_key_value_heads"
_CARRIED = "per_layer", "sliding_qkv", "full_qkv"  # the fields of the stream that a block hands on


class _Experts:
    """They run beside the dense MLP, and each of the two has norms of its own."""

    def __init__(
        self, context: Context, spec: ModelSpec, norm: Callable[..., RMSNorm], index: int
    ) -> None:
        assert spec.routing is not None
        name, hidden = f"model.layers.{index}", spec.hidden_size
        width, gelu = spec.details["expert_width"], Activation.GELU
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
        self._before = norm("pre_feedforward_layernorm_2")
        self._experts = MixtureOfExperts(context, f"{name}.experts", hidden, width, router, gelu)
        self._after = norm("post_feedforward_layernorm_2")
        self.after_mlp = norm("post_feedforward_layernorm_1")

    def __call__(self, residual: Tensor) -> Tensor:
        router_input = self._router_scale(self._before_router(residual))
        return self._after(self._experts(self._before(residual), router_input))


class _PerLayerBranch:
    """A third branch, in which the stream gates the layer's own embedding of the token."""

    def __init__(
        self, context: Context, spec: ModelSpec, norm: Callable[..., RMSNorm], index: int
    ) -> None:
        name, hidden = f"model.layers.{index}.per_layer", spec.hidden_size
        self._width = width = spec.details["hidden_size_per_layer_input"]
        self._kernels, self._own = context.kernels, slice(index * width, (index + 1) * width)
        self._gate = projection(context, hidden, [Columns(f"{name}_input_gate", width)])
        self._out = projection(context, width, [Columns(f"{name}_projection", hidden)])
        self._after = norm("post_per_layer_input_norm")

    def __call__(self, x: Tensor, per_layer: Tensor) -> Tensor:
        own = self._kernels.run_torch(self._pick, per_layer, self._width)
        return self._after(self._out(self._kernels.activate(self._gate(x), Activation.GELU, own)))

    def _pick(self, per_layer: Tensor) -> Tensor:
        return per_layer[:, self._own].clone(memory_format=torch.contiguous_format)


class _Block:
    """Each branch is normed before and after. `causal_scalar` scales rows outside a canvas."""

    def __init__(
        self,
        context: Context,
        spec: ModelSpec,
        index: int,
        causal_scalar: str,
        kv_sources: dict[str, Attention],
    ) -> None:
        """`kv_sources` has the latest layer of each type with keys of its own, and is kept so."""
        gemma = msgspec.convert(spec.details, GemmaDetails)
        name, hidden = f"model.layers.{index}", spec.hidden_size

        def norm(part: str, weight: str = "weight") -> RMSNorm:
            return RMSNorm(context, f"{name}.{part}", hidden, gemma.norm_eps, weight=weight)

        kind = gemma.layer_types[index]
        self._before_attention = norm("input_layernorm")
        self._kernels, first = context.kernels, gemma.first_sharing_layer
        source = kv_sources[kind] if index >= first else None
        self._attention = _attention(context, f"{name}.self_attn", hidden, gemma, kind, source)
        kv_sources[kind] = source or self._attention
        later = gemma.layer_types[index + 1 : first]
        self._lends_keys = not source and kind in gemma.layer_types[first:] and kind not in later
        self._qkv_field = f"{kind.removesuffix('_attention')}_qkv"  # of `ResidualStream`
        self._after_attention = norm("post_attention_layernorm")
        self._before_mlp = norm("pre_feedforward_layernorm")
        width = gemma.intermediate_size * (2 if source and gemma.use_double_wide_mlp else 1)
        self._mlp = MLP(context, f"{name}.mlp", hidden, width, Activation.GELU)
        self._experts = _Experts(context, spec, norm, index) if spec.routing else None
        self._after_mlp = norm("post_feedforward_layernorm")
        self._per_layer = None
        if gemma.hidden_size_per_layer_input:
            self._per_layer = _PerLayerBranch(context, spec, norm, index)
        self._sum = ScaledSum(context, f"{name}.{causal_scalar}", f"{name}.layer_scalar")

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        if stream.scale == 1:  # The block before has ended in a whole sum.
            x, residual = self._before_attention(stream.x), stream.x
        else:  # The embeddings are yet to be scaled.
            x, residual = self._before_attention.of_sum(stream.x, None, stream.scale)
        qkv = self._attention.project(x)
        queries = self._attention.store(qkv, batch, getattr(stream, self._qkv_field))
        given = stream._asdict() | ({self._qkv_field: qkv} if self._lends_keys else {})
        self._carried = [field for field in _CARRIED if given[field] is not None]
        return residual, queries, *(given[field] for field in self._carried)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        residual, queries, *rest = cached
        carried: dict[str, Any] = dict(zip(self._carried, rest, strict=True))
        attended = self._after_attention(self._attention.finish([queries], batch))
        x, residual = self._before_mlp.of_sum(attended, residual)
        if self._experts:
            dense = self._experts.after_mlp(self._mlp(x))
            x, _ = self._after_mlp.of_sum(self._experts(residual), dense)
        else:
            x = self._after_mlp(self._mlp(x))
        if self._per_layer:
            residual = self._kernels.add(residual, x)
            x = self._per_layer(residual, carried["per_layer"])
        return ResidualStream(self._sum(residual, x, batch), **carried)


class _WithPerLayerEmbeddings(Transformer):
    """A layer's embedding is the sum of a table's entry and a projection of the usual embedding."""

    def __init__(self, context: Context, spec: ModelSpec, norm: RMSNorm) -> None:
        super().__init__(context, spec, blocks(context, spec), norm)
        gemma, hidden = msgspec.convert(spec.details, GemmaDetails), spec.hidden_size
        layers, width = len(gemma.layer_types), gemma.hidden_size_per_layer_input
        table, name = "model.embed_tokens_per_layer.weight", "model.per_layer"
        self._table = Embedding(context, table, spec.vocab_size, layers * width)
        self._project = GatheredLinear(
            context, f"{name}_model_projection", hidden, layers * width, bias=False
        )
        for_each_layer = [slice(None)] * layers
        weight = context.own_vector(f"{name}_projection_norm.weight", (width,), *for_each_layer)
        self._norm_each = lambda x: self._kernels.rms_norm(x, weight, gemma.norm_eps, None, layers)
        self._scale_input = Scale(context, gemma3.embedding_scale(context, hidden))
        self._scale_entry = Scale(context, gemma3.embedding_scale(context, width))
        self._scale_projection, self._scale_sum = (Scale(context, n**-0.5) for n in (hidden, 2))

    def embed(self, tokens: Tensor, batch: Batch) -> ResidualStream:
        x = self._scale_input(self.embedding.joined(tokens))
        projected = self._norm_each(self._scale_projection(self._project(x)))
        total = self._kernels.add(projected, self._scale_entry(self._table.joined(tokens)))
        return ResidualStream(x, per_layer=self._scale_sum(total))


def _attention(
    context: Context,
    name: str,
    hidden: int,
    gemma: GemmaDetails,
    layer_type: str,
    kv_source: Attention | None,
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
        value_projection="k_proj" if gemma.keys_are_values and not shape.window else "v_proj",
    )
    if kv_source:
        weight = context.vector(f"{name}.q_norm.weight", shape.head_dim)
        norm = HeadNorm(weight, weight, gemma.norm_eps)
        return Attention(context, name, hidden, kind, norm, kv_source)
    norm = head_norm(context, name, shape.head_dim, gemma.norm_eps)
    norm = dataclasses.replace(norm, value_weight=torch.ones_like(norm.key_weight))
    return Attention(context, name, hidden, kind, norm)


def blocks(context: Context, spec: ModelSpec, causal_scalar: str = "layer_scalar") -> list[Block]:
    layers, kv_sources = range(len(spec.details["layer_types"])), dict[str, Attention]()
    return [_Block(context, spec, index, causal_scalar, kv_sources) for index in layers]


def _build(context: Context, spec: ModelSpec) -> Transformer:
    norm = RMSNorm(context, "model.norm", spec.hidden_size, spec.details["norm_eps"])
    if spec.details.get("hidden_size_per_layer_input"):
        return _WithPerLayerEmbeddings(context, spec, norm)
    scale = gemma3.embedding_scale(context, spec.hidden_size)
    return Transformer(context, spec, blocks(context, spec), norm, embedding_scale=scale)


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


def parse_variant(text: Any, has_experts: bool, keys_are_values: bool, **more: Any) -> ModelSpec:
    """`more` are further fields of `GemmaDetails`."""
    if text.use_bidirectional_attention == "all":
        raise ValueError("use_bidirectional_attention='all' is not supported: prompts are causal")
    configs.require_gelu(text)
    configs.refuse_foreign_keys(text, ("final_logit_softcapping", "per_layer_config"))
    windows = dict(zip(text.layer_types, configs.layer_windows(text), strict=True))
    details = GemmaDetails(
        layer_types=tuple(text.layer_types),
        attention={kind: _attention_shape(text, kind, window) for kind, window in windows.items()},
        query_heads=text.num_attention_heads,
        attention_bias=text.attention_bias,
        intermediate_size=text.intermediate_size,
        expert_width=text.moe_intermediate_size if has_experts else None,
        norm_eps=float(text.rms_norm_eps),
        final_logit_softcapping=text.final_logit_softcapping,
        keys_are_values=keys_are_values,
        tied_embeddings=text.tie_word_embeddings,
        **more,
    )
    return ModelSpec(
        family=text.model_type,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        max_positions=text.max_position_embeddings,
        dtype=configs.checkpoint_dtype(text),
        max_tensor_parallel_size=text.num_attention_heads,
        head_weight=EMBEDDING if details.tied_embeddings else HEAD,
        states={kind: Paged(window) for kind, window in windows.items()},
        details=configs.checked(details),
        logit_cap=details.final_logit_softcapping,
        routing=configs.routing(text, text.num_experts, "top_k_experts") if has_experts else None,
    )


def _parse(text: Any) -> ModelSpec:
    width, sharing = getattr(text, "hidden_size_per_layer_input", 0) or 0, text.num_kv_shared_layers
    if width:
        configs.require_values(text, {"vocab_size_per_layer_input": text.vocab_size})
    if sharing and set(text.layer_types[:-sharing]) != set(text.layer_types):
        raise ValueError(f"num_kv_shared_layers={sharing} leaves a type of layer without keys")
    return parse_variant(
        text,
        getattr(text, "enable_moe_block", False),
        text.attention_k_eq_v,
        hidden_size_per_layer_input=width,
        num_kv_shared_layers=sharing,
        use_double_wide_mlp=bool(sharing and text.use_double_wide_mlp),
    )


def _unused(spec: ModelSpec) -> tuple[str, ...]:
    """The published files give keys and values to the layers that share them, too."""
    gemma = msgspec.convert(spec.details, GemmaDetails)
    sharing = range(gemma.first_sharing_layer, len(gemma.layer_types))
    return tuple(f"model.layers.{index}.self_attn.{x}_" for index in sharing for x in "kv")


_DECODER = Family(
    (),
    _parse,
    _build,
    config_keys=CONFIG_KEYS,
    unlisted_keys=UNLISTED_KEYS,
    oldest_transformers=(5, 15),
    unused=_unused,
)
FAMILY = with_wrapper(_DECODER, "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
UNIFIED = with_wrapper(
    _DECODER, "Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"
)
