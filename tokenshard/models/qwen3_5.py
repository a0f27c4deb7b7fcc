"""Qwen3.5 and Qwen3.5-MoE, text only: Gated DeltaNet among gated attention, and an MTP layer.

Every norm multiplies by 1 + weight, except the one inside Gated DeltaNet. On text, the multimodal
rotary embedding is the ordinary one, over the first dimensions of each head.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Batch, HeadNorm, Layer
from tokenshard.layers.activation import SigmoidAndMul
from tokenshard.layers.attention import GatedQKVParallelLinear, PagedAttention
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import Embedding, LMHead
from tokenshard.layers.experts import MixtureOfExperts
from tokenshard.layers.gated_delta import DeltaShape, GatedDeltaNet
from tokenshard.layers.linear import RowParallelLinear, SplitInputLinear
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Rope, plain_rope, rotary_table
from tokenshard.models import config as configs
from tokenshard.models.interface import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged, PerSequence, StateSpec

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FULL, _LINEAR = "full_attention", "linear_attention"
_STATES: dict[str, StateSpec] = {_FULL: Paged(), _LINEAR: PerSequence()}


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
    mlp_width: Positive  # or that of each expert
    shared_expert_width: int
    norm_eps: float
    tied_embeddings: bool


class GatedAttention:
    def __init__(
        self, context: Context, name: str, hidden: int, qwen: Qwen35Details, rotary: Tensor
    ) -> None:
        heads, dim, bias = qwen.query_heads, qwen.head_dim, qwen.attention_bias
        names = [f"{name}.{part}_proj" for part in "qkv"]
        self._qkv = GatedQKVParallelLinear(context, names, hidden, heads, qwen.kv_heads, dim, bias)
        query, key = (context.vector(f"{name}.{part}_norm.weight", dim, shift=1) for part in "qk")
        norm = HeadNorm(query, key, qwen.norm_eps)
        self._attend = PagedAttention(context, _FULL, self._qkv.heads, rotary, norm)
        self._gate = SigmoidAndMul(context)
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", heads * dim, hidden, bias, unit=dim
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gate = self._qkv(x)
        return self._out(self._gate(gate, self._attend(qkv, batch)))


class DecoderLayer:
    def __init__(
        self,
        context: Context,
        spec: ModelSpec,
        qwen: Qwen35Details,
        rotary: Tensor,
        index: int | None,
    ) -> None:
        """The MTP layer has no `index`."""
        name = "mtp.layers.0" if index is None else f"model.layers.{index}"
        hidden, eps = spec.hidden_size, qwen.norm_eps
        self._mixer_norm = RMSNorm(context, f"{name}.input_layernorm", hidden, eps, shift=1)
        self._mixer: Callable[[Tensor, Batch], Tensor] = (
            GatedAttention(context, f"{name}.self_attn", hidden, qwen, rotary)
            if index is None or qwen.layer_types[index] == _FULL
            else GatedDeltaNet(context, f"{name}.linear_attn", _LINEAR, hidden, qwen.delta, eps)
        )
        self._mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm", hidden, eps, shift=1)
        self._mlp: Layer
        if spec.routing:
            shape, shared = (hidden, qwen.mlp_width, spec.routing), qwen.shared_expert_width
            self._mlp = MixtureOfExperts(
                context, f"{name}.mlp", *shape, layer=index, renormalise=True, shared_width=shared
            )
        else:
            self._mlp = GatedMLP(context, f"{name}.mlp", hidden, qwen.mlp_width, bias=False)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self._mixer_norm(x, residual)
        x, residual = self._mlp_norm(self._mixer(x, batch), residual)
        return self._mlp(x), residual


class Qwen35:
    def __init__(self, context: Context, spec: ModelSpec) -> None:
        self.details = qwen = msgspec.convert(spec.details, Qwen35Details)
        vocab, hidden = spec.vocab_size, spec.hidden_size
        rope = qwen.interpolated_rope or plain_rope(qwen.rotary_dim, qwen.rope_theta, None)
        self.rotary = rotary_table(context, rope)
        self.embed = Embedding(context, _EMBEDDING, vocab, hidden)
        self._layers = [
            DecoderLayer(context, spec, qwen, self.rotary, index)
            for index in range(len(qwen.layer_types))
        ]
        self._norm = RMSNorm(context, "model.norm", hidden, qwen.norm_eps, shift=1)
        self.head = LMHead(context, spec.head_weight, vocab, hidden)
        self.aliases: Mapping[str, str] = {_HEAD: _EMBEDDING} if qwen.tied_embeddings else {}

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        x, residual = self.embed(tokens), None
        for layer in self._layers:
            x, residual = layer(x, residual, batch)
        return self._norm(x, residual)[0]


class MTP:
    """From the model's hidden state at a position and the next token, the state one further on."""

    def __init__(self, context: Context, spec: ModelSpec, model: Qwen35) -> None:
        qwen, hidden = model.details, spec.hidden_size
        self._embed = model.embed
        self._embedding_norm, self._hidden_norm, self._norm = (
            RMSNorm(context, f"mtp.{name}", hidden, qwen.norm_eps, shift=1)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self._fc = SplitInputLinear(context, "mtp.fc", [hidden, hidden], hidden)
        self._layer = DecoderLayer(context, spec, qwen, model.rotary, index=None)

    def __call__(self, tokens: Tensor, batch: Batch, hidden: Tensor) -> Tensor:
        embedded = self._embedding_norm(self._embed(tokens), None)[0]
        # The layer's first norm adds the projection's two halves, as it would add a residual.
        x, residual = self._fc(embedded, self._hidden_norm(hidden, None)[0])
        return self._norm(*self._layer(x, residual, batch))[0]


def _parse(wrapper: Any) -> ModelSpec:
    config = wrapper.get_text_config()
    configs.refuse_foreign_keys(config, own_keys=["partial_rotary_factor"])
    configs.require_silu(config)
    if not getattr(config, "attn_output_gate", True):
        raise ValueError("attn_output_gate=False is not supported")
    if getattr(config, "mlp_only_layers", None):
        raise ValueError("mlp_only_layers is not supported for Qwen3.5")
    if unknown := set(config.layer_types) - _STATES.keys():
        raise ValueError(f"layer_types holds {min(unknown)!r}, which is not supported")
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
    routing = configs.routing(config, config.num_experts) if "moe" in config.model_type else None
    details = Qwen35Details(
        layer_types=tuple(config.layer_types),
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
        tied_embeddings=wrapper.tie_word_embeddings or config.tie_word_embeddings,
    )
    return ModelSpec(
        family=wrapper.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=configs.max_positions(config),
        dtype=configs.checkpoint_dtype(wrapper if wrapper.dtype else config),
        max_tensor_parallel_size=min(details.query_heads, delta.value_heads),
        head_weight=_EMBEDDING if details.tied_embeddings else _HEAD,
        states={kind: _STATES[kind] for kind in details.layer_types},
        details=configs.checked(details),
        routing=routing,
    )


DENSE = Family(("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"), _parse, Qwen35, MTP)
MOE = Family(("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"), _parse, Qwen35, MTP)
