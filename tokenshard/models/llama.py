"""Llama, and the parts of it that other families put together in ways of their own."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.attention import Attention, AttentionSpec, head_norm
from tokenshard.layers.context import Context
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Llama3Scaling, Rope, plain_rope
from tokenshard.layers.transformer import EMBEDDING, HEAD, Block, Mixer, PreNormBlock, Transformer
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
    rotary_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)] | None = None  # None for all


CONFIG_KEYS = configs.COMMON_KEYS | {
    "windows": "each layer's sliding_window",
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
    "rotary_dim": "head_dim times partial_rotary_factor",
    "head_norm": "the query and key norm of model_type",
}


class Parts:
    """Builds the layers of a model whose spec came from `parse_variant`."""

    def __init__(self, context: Context, spec: ModelSpec, norm_shift: int = 0) -> None:
        """Every norm multiplies by `norm_shift` plus its weight."""
        self.context, self.spec, self._shift = context, spec, norm_shift
        self.details = llama = msgspec.convert(spec.details, LlamaDetails)
        dim = llama.rotary_dim or llama.head_dim
        self.rope = llama.interpolated_rope or plain_rope(dim, llama.rope_theta, llama.rope_scaling)

    def norm(self, name: str) -> RMSNorm:
        size, eps = self.spec.hidden_size, self.details.norm_eps
        return RMSNorm(self.context, name, size, eps, shift=self._shift)

    def attention_spec(self, index: int, **changes: Any) -> AttentionSpec:
        """An MTP layer's index is past the end, and it attends as the last layer does."""
        llama = self.details
        usual = AttentionSpec(
            state=_state(llama.windows[min(index, len(llama.windows) - 1)]),
            query_heads=llama.query_heads,
            kv_heads=llama.kv_heads,
            head_dim=llama.head_dim,
            scale=llama.head_dim**-0.5,
            rope=self.rope,
            qkv_bias=llama.qkv_bias,
            output_bias=llama.output_bias,
        )
        return dataclasses.replace(usual, **changes)

    def attention(self, name: str, index: int, **changes: Any) -> Attention:
        """The attention of the block `name`, with `changes` to its `AttentionSpec`."""
        context, llama, name = self.context, self.details, f"{name}.self_attn"
        norm = None
        if llama.head_norm:
            norm = head_norm(context, name, llama.head_dim, llama.norm_eps, self._shift)
        kind = self.attention_spec(index, **changes)
        return Attention(context, name, self.spec.hidden_size, kind, norm)

    def mlp(self, name: str, activation: Activation = Activation.SILU) -> Layer:
        """The MLP of the block `name`."""
        hidden, width = self.spec.hidden_size, self.details.intermediate_size
        bias = self.details.mlp_bias
        return MLP(self.context, f"{name}.mlp", hidden, width, activation, bias)

    def block(self, name: str, mixer: Mixer, mlp: Layer, scale: float = 1.0) -> PreNormBlock:
        before_mixer = self.norm(f"{name}.input_layernorm")
        before_mlp = self.norm(f"{name}.post_attention_layernorm")
        return PreNormBlock(before_mixer, mixer, before_mlp, mlp, scale)

    def transformer(self, block: Callable[[str, int], Block], **options: Any) -> Transformer:
        """`block` builds a layer from its name and its index. `options` are `Transformer`'s."""
        layers = range(len(self.details.windows))
        blocks = [block(f"model.layers.{index}", index) for index in layers]
        return Transformer(self.context, self.spec, blocks, self.norm("model.norm"), **options)


def build(context: Context, spec: ModelSpec) -> Transformer:
    parts = Parts(context, spec)
    return parts.transformer(
        lambda name, index: parts.block(name, parts.attention(name, index), parts.mlp(name))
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
    eps_key: str = "rms_norm_eps",
    require_activation: Callable[[Any], None] = configs.require_silu,
) -> ModelSpec:
    """The spec of a model that differs from Llama by these arguments alone.

    `own_keys` are keys of the config that Llama lacks and the caller honours.
    """
    configs.refuse_foreign_keys(config, own_keys)
    require_activation(config)
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    configs.require_groups(heads, kv_heads)
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rotary_dim = int(dim * (config.rope_parameters.get("partial_rotary_factor") or 1))
    if rotary_dim > dim:
        raise ValueError("partial_rotary_factor is more than 1")
    details = LlamaDetails(
        intermediate_size=config.intermediate_size,
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        rotary_dim=rotary_dim if rotary_dim < dim else None,
        windows=tuple(windows),
        norm_eps=float(getattr(config, eps_key)),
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


def kv_width(spec: ModelSpec) -> int:
    return spec.details["kv_heads"] * spec.details["head_dim"]


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.same_window(config, None)
    return parse_variant(config, windows, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def _state(window: int | None) -> str:
    return "sliding_attention" if window else "full_attention"


FAMILY = Family(("LlamaForCausalLM",), _parse, build, config_keys=CONFIG_KEYS)
