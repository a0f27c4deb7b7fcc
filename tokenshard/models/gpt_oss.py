"""gpt-oss: attention with a sink for each head, and experts with biases and a clamped SwiGLU."""

from typing import Annotated, Any

import msgspec

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused


class GptOssDetails(msgspec.Struct, frozen=True, kw_only=True):
    swiglu_alpha: float
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)]


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, oss = llama.Parts(context, spec), msgspec.convert(spec.details, GptOssDetails)
    hidden, width, routing = spec.hidden_size, parts.details.intermediate_size, spec.routing
    swiglu = Activation(Curve.SILU, slope=oss.swiglu_alpha, limit=oss.swiglu_limit, shift=1.0)
    assert routing is not None

    def block(name: str, index: int) -> Block:
        gate, mlp = f"{name}.mlp.router", f"{name}.mlp.experts"
        router = Router(context, gate, hidden, routing, layer=index, renormalise=True, bias=True)
        experts = MixtureOfExperts(context, mlp, hidden, width, router, swiglu, bias=True)
        return parts.block(name, parts.attention(name, index, has_sinks=True), experts)

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.layer_windows(config)
    spec = llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias)
    details = GptOssDetails(
        swiglu_alpha=float(getattr(config, "swiglu_alpha", 1.702)),
        swiglu_limit=float(getattr(config, "swiglu_limit", 7.0)),
    )
    return configs.extended(spec, details, configs.routing(config, config.num_local_experts))


def _views(spec: ModelSpec) -> list[View]:
    """Gate and up alternate. Floats lie as [experts, inputs, outputs], and MXFP4 the usual way."""
    pair, width = (("gate_proj", 1), ("up_proj", 1)), spec.details["intermediate_size"]
    return [
        *fused("experts.gate_up_proj", *pair, groups=width, transposed=True),
        View("experts.down_proj", "experts.down_proj", transposed=True),
    ]


FAMILY = Family(
    ("GptOssForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS,
    unlisted_keys=GptOssDetails.__struct_fields__,
    views=_views,
)
