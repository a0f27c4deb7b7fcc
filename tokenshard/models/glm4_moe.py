"""GLM-4.5 to 4.7: Llama's attention, half of each head rotated, with DeepSeek-V3's experts."""

from typing import Any

from tokenshard.layers.context import Context
from tokenshard.layers.transformer import Block, MTPLayer, Transformer
from tokenshard.models import config as configs
from tokenshard.models import deepseek_parts, llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _block(parts: llama.Parts, name: str, index: int) -> Block:
    mlp = deepseek_parts.mlp(parts.context, parts.spec, name, index)
    return parts.block(name, parts.attention(name, index), mlp)


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec)
    return parts.transformer(lambda name, index: _block(parts, name, index))


def _build_mtp(context: Context, spec: ModelSpec, model: Transformer) -> MTPLayer:
    index = len(model.blocks)
    block = _block(llama.Parts(context, spec), f"model.layers.{index}", index)
    return deepseek_parts.mtp_layer(context, spec, model, block)


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, deepseek_parts.FIXED)
    spec = llama.parse_variant(
        config,
        configs.same_window(config, None),
        qkv_bias=config.attention_bias,
        head_norm=config.use_qk_norm,
        own_keys=["partial_rotary_factor", "routed_scaling_factor", "scoring_func"],
    )
    expert_layers = range(config.first_k_dense_replace, config.num_hidden_layers)
    return configs.extended(
        spec,
        deepseek_parts.mlp_details(config, expert_layers),
        configs.routing(config, config.n_routed_experts) if expert_layers else None,
        mtp_prefixes=deepseek_parts.mtp_prefixes(config),
    )


FAMILY = Family(
    ("Glm4MoeForCausalLM",),
    _parse,
    _build,
    _build_mtp,
    llama.CONFIG_KEYS | deepseek_parts.CONFIG_KEYS | {"head_norm": "use_qk_norm"},
    unlisted_keys=("head_dim", "num_nextn_predict_layers"),
)
