"""Llama. Other families vary it by windows, biases, head norms, experts and multipliers."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Activation, Layer
from tokenshard.layers.attention import Attention, AttentionSpec, head_norm
from tokenshard.layers.context import Context
from tokenshard.layers.mlp import GatedMLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Llama3Scaling, Rope, plain_rope
from tokenshard.layers.transformer import EMBEDDING, HEAD, PreNormBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged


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


CONFIG_KEYS = configs.COMMON_KEYS | {
    "windows": "each layer's sliding_window",
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
    "head_norm": "the query and key norm of model_type",
}


class Multipliers(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0  # of each attention's and MLP's output
    rotation: float = 1.0  # of the rotary table, and so of both queries and keys
    logits: float = 1.0


Experts = Callable[[str, int], Layer | None]
"""Builds what takes the place of the MLP in the block with this name and index, if anything."""

_ONES = Multipliers()


def build(
    context: Context,
    spec: ModelSpec,
    experts: Experts = lambda name, index: None,
    multipliers: Multipliers = _ONES,
) -> Transformer:
    llama, hidden = msgspec.convert(spec.details, LlamaDetails), spec.hidden_size
    dim, eps = llama.head_dim, llama.norm_eps
    rope = llama.interpolated_rope or plain_rope(dim, llama.rope_theta, llama.rope_scaling)

    def attention(name: str, window: int | None) -> Attention:
        kind = AttentionSpec(
            state=_state(window),
            query_heads=llama.query_heads,
            kv_heads=llama.kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
            rope=Rope(rope.frequencies, rope.attention_factor * multipliers.rotation),
            qkv_bias=llama.qkv_bias,
            output_bias=llama.output_bias,
        )
        norm = head_norm(context, name, dim, eps) if llama.head_norm else None
        return Attention(context, name, hidden, kind, norm)

    def mlp(name: str) -> Layer:
        width = llama.intermediate_size
        return GatedMLP(context, name, hidden, width, Activation.SILU, llama.mlp_bias)

    def block(name: str, index: int) -> PreNormBlock:
        return PreNormBlock(
            mixer_norm=RMSNorm(context, f"{name}.input_layernorm", hidden, eps),
            mixer=attention(f"{name}.self_attn", llama.windows[index]),
            mlp_norm=RMSNorm(context, f"{name}.post_attention_layernorm", hidden, eps),
            mlp=experts(name, index) or mlp(f"{name}.mlp"),
            scale=multipliers.residual,
        )

    return Transformer(
        context,
        spec,
        blocks=[block(f"model.layers.{index}", index) for index in range(len(llama.windows))],
        norm=RMSNorm(context, "model.norm", hidden, eps),
        embedding_scale=multipliers.embedding,
        logit_scale=multipliers.logits,
    )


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
        head_weight=EMBEDDING if details.tied_embeddings else HEAD,
        states={_state(window): Paged(window) for window in windows},
        details=configs.checked(details),
    )


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.same_window(config, None)
    return parse_variant(config, windows, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def _state(window: int | None) -> str:
    return "sliding_attention" if window else "full_attention"


FAMILY = Family(("LlamaForCausalLM",), _parse, build, config_keys=CONFIG_KEYS)
