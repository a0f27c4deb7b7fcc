"""LFM2 and LFM2.5: Qwen3's block, with a gated short convolution in place of most attention."""

import copy
from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.layers.context import Context
from tokenshard.layers.short_conv import ShortConv
from tokenshard.layers.transformer import Mixer, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.utils import cdiv


class Lfm2Details(msgspec.Struct, frozen=True, kw_only=True):
    layer_types: tuple[str, ...]
    taps: Positive
    conv_bias: bool


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, lfm = llama.Parts(context, spec), msgspec.convert(spec.details, Lfm2Details)

    def mixer(name: str, index: int) -> Mixer:
        if lfm.layer_types[index] != "conv":
            return parts.attention(name, index)
        return ShortConv(context, f"{name}.conv", "conv", spec.hidden_size, lfm.taps, lfm.conv_bias)

    return parts.transformer(lambda name, i: parts.block(name, mixer(name, i), parts.mlp(name)))


def _mlp_width(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width, unit = 2 * config.intermediate_size // 3, config.block_multiple_of
    factor = config.block_ffn_dim_multiplier
    return width if factor is None else unit * cdiv(int(factor * width), unit)


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, {"block_use_swiglu": True, "use_pos_enc": True})
    kinds, adjusted = configs.hybrid_layer_types(config.layer_types, "conv"), copy.copy(config)
    adjusted.intermediate_size = _mlp_width(config)
    spec = llama.parse_variant(
        adjusted,
        [None] * len(kinds),
        head_norm=True,
        eps_key="norm_eps",
        require_activation=lambda config: None,  # The config has no `hidden_act`.
    )
    details = Lfm2Details(layer_types=kinds, taps=config.conv_L_cache, conv_bias=config.conv_bias)
    inputs, kv_width = (details.taps - 1) * spec.hidden_size * 2, llama.kv_width(spec)
    return configs.extended(
        spec, details, states=configs.hybrid_states(kinds, "conv", inputs, kv_width)
    )


FAMILY = Family(
    ("Lfm2ForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"norm_eps": "norm_eps", "taps": "conv_L_cache"},
    renames=[
        (r"\.operator_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"^(model\.)?embedding_norm\.", "model.norm."),
        (r"\.([qk])_layernorm\.", r".\1_norm."),
        (r"\.self_attn\.out_proj\.", ".self_attn.o_proj."),
        (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
        (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
        (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    ],
)
