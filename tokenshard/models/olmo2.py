"""OLMo 2: a norm after each branch and none before, and one norm over all query or key heads."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tokenshard.kernels.interface import Batch
from tokenshard.layers.attention import Attention, spanning_norm
from tokenshard.layers.context import Context
from tokenshard.layers.transformer import ResidualStream, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class PostNormBlock:
    """`h += norm(attention(h))`, and then `h += norm(mlp(h))`."""

    def __init__(self, parts: llama.Parts, name: str, attention: Attention) -> None:
        self._context, self._attention, self._mlp = parts.context, attention, parts.mlp(name)
        self._after_attention = parts.norm(f"{name}.post_attention_layernorm")
        self._after_mlp = parts.norm(f"{name}.post_feedforward_layernorm")

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        """Each block ends in a whole sum, so `stream.x` is the residual stream."""
        h = self._context.joined(stream.x)
        return h, *self._attention.cache(h, batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        add = self._context.kernels.add
        h = add(cached[0], self._after_attention(self._attention.finish(cached[1:], batch)))
        return ResidualStream(add(h, self._after_mlp(self._mlp(h))))


def attention(parts: llama.Parts, block: str, index: int, **changes: Any) -> Attention:
    name, kind = f"{block}.self_attn", parts.attention_spec(index, **changes)
    norm = spanning_norm(parts.context, name, kind, parts.details.norm_eps)
    return Attention(parts.context, name, parts.spec.hidden_size, kind, norm)


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)
    return parts.transformer(lambda name, i: PostNormBlock(parts, name, attention(parts, name, i)))


def parse_variant(config: Any, windows: Sequence[int | None]) -> ModelSpec:
    bias = config.attention_bias
    return llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias)


def _parse(config: Any) -> ModelSpec:
    return parse_variant(config, configs.same_window(config, None))


FAMILY = Family(("Olmo2ForCausalLM",), _parse, _build, config_keys=llama.CONFIG_KEYS)
