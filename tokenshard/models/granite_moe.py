"""Granite-MoE: Granite with a mixture of experts in every layer."""

import math
from typing import Any

from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert
from tokenshard.layers.rotary import Rope
from tokenshard.layers.transformer import Transformer
from tokenshard.models import config as configs
from tokenshard.models import granite, llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec

RENAMES = [  # The files have older names than transformers gives the tensors in memory.
    (r"(?<=\.block_sparse_moe\.)input_linear\.weight", "experts.gate_up_proj"),
    (r"(?<=\.block_sparse_moe\.)output_linear\.weight", "experts.down_proj"),
    (r"(?<=\.block_sparse_moe\.)router\.layer\.", "router."),
]


def experts(parts: llama.Parts, name: str, layer: int, shared: SharedExpert | None = None) -> Layer:
    context, routing, hidden = parts.context, parts.spec.routing, parts.spec.hidden_size
    assert routing is not None
    moe, width, silu = f"{name}.block_sparse_moe", parts.details.intermediate_size, Activation.SILU
    router = Router(context, f"{moe}.router", hidden, routing, layer=layer, renormalise=True)
    return MixtureOfExperts(context, f"{moe}.experts", hidden, width, router, silu, shared)


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)
    # Scaling queries and keys by this turns `head_dim ** -0.5` into `attention_multiplier`.
    # Attention's own `scale` would round differently, and stored captures rely on these bits.
    factor = math.sqrt(spec.details["attention_multiplier"] * math.sqrt(parts.details.head_dim))
    rope = Rope(parts.rope.frequencies, parts.rope.attention_factor * factor)
    return granite.transformer(
        parts, lambda name, i: (parts.attention(name, i, rope=rope), experts(parts, name, i))
    )


def _parse(config: Any) -> ModelSpec:
    configs.same_window(config, None)
    return granite.parse_variant(config, configs.routing(config, config.num_local_experts))


FAMILY = Family(
    ("GraniteMoeForCausalLM",), _parse, _build, config_keys=llama.CONFIG_KEYS, renames=RENAMES
)
