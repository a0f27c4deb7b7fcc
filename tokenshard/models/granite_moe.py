"""Granite-MoE: Llama with a mixture of experts in every layer, and four constant multipliers."""

import math
from typing import Annotated, Any

import msgspec

from tokenshard.kernels.interface import Activation, Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router
from tokenshard.layers.transformer import Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec

AboveZero = Annotated[float, msgspec.Meta(gt=0)]


class GraniteDetails(msgspec.Struct, frozen=True, kw_only=True):
    """These have the names that they have in config.json."""

    embedding_multiplier: float
    residual_multiplier: float
    attention_multiplier: AboveZero  # takes the place of `head_dim ** -0.5`
    logits_scaling: AboveZero  # divides the logits


def _build(context: Context, spec: ModelSpec) -> Transformer:
    granite = msgspec.convert(spec.details, GraniteDetails)
    base = msgspec.convert(spec.details, llama.LlamaDetails)

    def experts(name: str, layer: int) -> Layer:
        assert spec.routing is not None
        moe, hidden, width = f"{name}.block_sparse_moe", spec.hidden_size, base.intermediate_size
        router = Router(
            context, f"{moe}.router", hidden, spec.routing, layer=layer, renormalise=True
        )
        return MixtureOfExperts(context, f"{moe}.experts", hidden, width, router, Activation.SILU)

    multipliers = llama.Multipliers(
        embedding=granite.embedding_multiplier,
        residual=granite.residual_multiplier,
        # Scaling queries and keys by this turns `head_dim ** -0.5` into `attention_multiplier`.
        # Attention's own `scale` would round differently, and stored captures rely on these bits.
        rotation=math.sqrt(granite.attention_multiplier * math.sqrt(base.head_dim)),
        logits=1 / granite.logits_scaling,
    )
    return llama.build(context, spec, experts, multipliers)


def _parse(config: Any) -> ModelSpec:
    keys, bias = GraniteDetails.__struct_fields__, config.attention_bias
    windows = configs.same_window(config, None)
    spec = llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias, own_keys=keys)
    details = msgspec.convert({key: getattr(config, key) for key in keys}, GraniteDetails)
    return configs.extended(spec, details, configs.routing(config, config.num_local_experts))


FAMILY = Family(
    ("GraniteMoeForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS,
    renames=[  # The files have older names than transformers gives the tensors in memory.
        (r"(?<=\.block_sparse_moe\.)input_linear\.weight", "experts.gate_up_proj"),
        (r"(?<=\.block_sparse_moe\.)output_linear\.weight", "experts.down_proj"),
        (r"(?<=\.block_sparse_moe\.)router\.layer\.", "router."),
    ],
)
