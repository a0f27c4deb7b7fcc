"""OLMoE: Llama with OLMo 2's norms on queries and keys, and experts in place of each MLP."""

from typing import Any

import msgspec

from tokenshard.kernels.activation import Activation
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SigmoidScoring
from tokenshard.layers.transformer import Block, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama, olmo2
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class OlmoeDetails(msgspec.Struct, frozen=True, kw_only=True):
    renormalise: bool
    scoring: SigmoidScoring | None = None  # None for a softmax


def build(context: Context, spec: ModelSpec) -> Transformer:
    parts, moe = llama.Parts(context, spec), msgspec.convert(spec.details, OlmoeDetails)
    hidden, width, routing = spec.hidden_size, parts.details.intermediate_size, spec.routing
    assert routing is not None

    def block(name: str, index: int) -> Block:
        gate, mlp = f"{name}.mlp.gate", f"{name}.mlp.experts"
        router = Router(
            context,
            gate,
            hidden,
            routing,
            layer=index,
            renormalise=moe.renormalise,
            sigmoid=moe.scoring,
        )
        experts = MixtureOfExperts(context, mlp, hidden, width, router, Activation.SILU)
        return parts.block(name, olmo2.attention(parts, name, index), experts)

    return parts.transformer(block)


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, {"sliding_window": None})
    spec = olmo2.parse_variant(config, configs.same_window(config, None))
    details = OlmoeDetails(renormalise=config.norm_topk_prob)
    return configs.extended(spec, details, configs.routing(config, config.num_experts))


FAMILY = Family(("OlmoeForCausalLM",), _parse, build, config_keys=llama.CONFIG_KEYS)
