"""Llama. Other families vary it by windows, biases, head norms, experts and multipliers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Batch, HeadNorm, Layer
from tokenshard.layers.activation import Scale
from tokenshard.layers.attention import PagedAttention, QKVParallelLinear
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import Embedding, LMHead
from tokenshard.layers.linear import RowParallelLinear
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Llama3Scaling, Rope, plain_rope, rotary_table
from tokenshard.models import config as configs
from tokenshard.models.interface import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class LlamaDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Captures identify a model by these values, so a new field needs a default."""

    intermediate_size: Positive
    query_heads: Positive
    kv_heads: Positive
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    windows: tuple[Positive | None, ...]  # one for each layer
    norm_eps: Annotated[float, msgspec.Meta(ge=0)]
    rope_theta: Annotated[float, msgspec.Meta(gt=0)]
    rope_scaling: Llama3Scaling | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool
    tied_embeddings: bool
    interpolated_rope: Rope | None = None


class Multipliers(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0  # of each attention's and MLP's output
    attention: float = 1.0  # of the scores, beside the usual `head_dim ** -0.5`
    logits: float = 1.0


Experts = Callable[[str, int], Layer | None]
"""Builds what takes the place of the MLP in the layer with this name and index, if anything."""

_ONES = Multipliers()


class Attention:
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        llama: LlamaDetails,
        rotary: Tensor,
        window: int | None,
    ) -> None:
        heads, dim = llama.query_heads, llama.head_dim
        names = [f"{name}.{part}_proj" for part in "qkv"]
        self._qkv = QKVParallelLinear(
            context, names, hidden, heads, llama.kv_heads, dim, llama.qkv_bias
        )
        norm = None
        if llama.head_norm:
            query, key = (context.vector(f"{name}.{part}_norm.weight", dim) for part in "qk")
            norm = HeadNorm(query, key, llama.norm_eps)
        self._paged = PagedAttention(context, _state(window), self._qkv.heads, rotary, norm)
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", heads * dim, hidden, llama.output_bias, unit=dim
        )

    def cache(self, x: Tensor, batch: Batch) -> Tensor:
        """Store the rows' keys and values, and return their queries."""
        return self._paged.cache(self._qkv(x), batch)

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        return self._out(self._paged.attend(queries, batch))


class DecoderLayer:
    def __init__(
        self,
        context: Context,
        index: int,
        hidden: int,
        llama: LlamaDetails,
        rotary: Tensor,
        experts: Experts | None,
        multipliers: Multipliers,
    ) -> None:
        name, eps, window = f"model.layers.{index}", llama.norm_eps, llama.windows[index]
        self._is_last = index == len(llama.windows) - 1
        self._kernels, scale = context.kernels, multipliers.residual
        incoming = scale if index else multipliers.embedding
        self._attention_norm = RMSNorm(context, f"{name}.input_layernorm", hidden, eps, incoming)
        self._attention = Attention(context, f"{name}.self_attn", hidden, llama, rotary, window)
        self._mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm", hidden, eps, scale)
        mixture = experts(name, index) if experts else None
        self._mlp = mixture or GatedMLP(
            context, f"{name}.mlp", hidden, llama.intermediate_size, llama.mlp_bias
        )

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self._attention_norm(x, residual)
        queries = self._attention.cache(x, batch)
        if self._is_last:  # Most rows of a prompt are here only to leave their keys and values.
            batch, (queries, residual) = self._kernels.keep_read_rows(batch, queries, residual)
        x, residual = self._mlp_norm(self._attention.attend(queries, batch), residual)
        return self._mlp(x), residual


class Llama:
    def __init__(
        self,
        context: Context,
        spec: ModelSpec,
        experts: Experts | None = None,
        multipliers: Multipliers = _ONES,
    ) -> None:
        llama = msgspec.convert(spec.details, LlamaDetails)
        vocab, hidden = spec.vocab_size, spec.hidden_size
        plain = plain_rope(llama.head_dim, llama.rope_theta, llama.rope_scaling)
        rope = llama.interpolated_rope or plain
        # As in YaRN, the rotation scales both queries and keys, and so the scores by its square.
        factor = rope.attention_factor * math.sqrt(multipliers.attention)
        rotary = rotary_table(context, Rope(rope.frequencies, factor))
        self._embed = Embedding(context, _EMBEDDING, vocab, hidden)
        self._layers = [
            DecoderLayer(context, index, hidden, llama, rotary, experts, multipliers)
            for index in range(len(llama.windows))
        ]
        self._norm = RMSNorm(context, "model.norm", hidden, llama.norm_eps, multipliers.residual)
        # Scaling before the head keeps the logits a plain product, which captures rely on.
        self._scale = Scale(context, multipliers.logits)
        self.head = LMHead(context, spec.head_weight, vocab, hidden)
        self.aliases: Mapping[str, str] = {_HEAD: _EMBEDDING} if llama.tied_embeddings else {}

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        x, residual = self._embed(tokens), None
        for layer in self._layers:
            x, residual = layer(x, residual, batch)
        return self._scale(self._norm(x, residual)[0])


def parse_variant(
    config: Any,
    windows: Sequence[int | None],
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norm: bool = False,
    own_keys: Collection[str] = (),
) -> ModelSpec:
    """The spec of a model that differs from Llama by these arguments alone.

    `own_keys` are keys of the config that Llama lacks and the caller honours.
    """
    configs.refuse_foreign_keys(config, own_keys)
    configs.require_silu(config)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    configs.require_groups(heads, kv_heads)
    details = LlamaDetails(
        intermediate_size=config.intermediate_size,
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        windows=tuple(windows),
        norm_eps=float(config.rms_norm_eps),
        rope_scaling=configs.llama3_scaling(config),
        rope_theta=float(config.rope_parameters["rope_theta"]),
        interpolated_rope=configs.interpolated_rope(config),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        head_norm=head_norm,
        tied_embeddings=config.tie_word_embeddings,
    )
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=configs.max_positions(config),
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=heads,
        head_weight=_EMBEDDING if details.tied_embeddings else _HEAD,
        states={_state(window): Paged(window) for window in windows},
        details=configs.checked(details),
    )


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.same_window(config, None)
    return parse_variant(config, windows, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def _state(window: int | None) -> str:
    return "sliding_attention" if window else "full_attention"


FAMILY = Family(("LlamaForCausalLM",), _parse, Llama)
