"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in all layers or some."""

from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Activation, Layer
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router
from tokenshard.layers.transformer import Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


class Qwen3MoeDetails(msgspec.Struct, frozen=True, kw_only=True):
    expert_layers: tuple[int, ...]
    expert_width: Positive
    renormalise: bool


def _build(context: Context, spec: ModelSpec) -> Transformer:
    qwen, routing = msgspec.convert(spec.details, Qwen3MoeDetails), spec.routing

    def experts(name: str, layer: int) -> Layer | None:
        if routing is None or layer not in qwen.expert_layers:
            return None
        moe, hidden, width = f"{name}.mlp", spec.hidden_size, qwen.expert_width
        router = Router(
            context, f"{moe}.gate", hidden, routing, layer=layer, renormalise=qwen.renormalise
        )
        return MixtureOfExperts(context, f"{moe}.experts", hidden, width, router, Activation.SILU)

    return llama.build(context, spec, experts)


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, configs.same_window(config, config.sliding_window)
    spec = llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias, head_norm=True)
    if config.decoder_sparse_step < 1:
        raise ValueError(f"decoder_sparse_step is {config.decoder_sparse_step}, not at least 1")
    sparse = range(config.decoder_sparse_step - 1, len(windows), config.decoder_sparse_step)
    layers = [i for i in sparse if config.num_experts and i not in config.mlp_only_layers]
    details = Qwen3MoeDetails(
        expert_layers=tuple(layers),
        expert_width=config.moe_intermediate_size,
        renormalise=config.norm_topk_prob,
    )
    routing = configs.routing(config, config.num_experts) if layers else None
    return configs.extended(spec, details, routing)


_CONFIG_KEYS = llama.CONFIG_KEYS | {
    "expert_layers": "the expert layers of mlp_only_layers and decoder_sparse_step"
}
FAMILY = Family(
    ("Qwen3MoeForCausalLM",),
    _parse,
    _build,
    config_keys=_CONFIG_KEYS,
    unlisted_keys=("head_dim", "num_experts"),
)
