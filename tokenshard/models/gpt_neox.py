"""GPT-NeoX and Pythia: layer norms, attention beside a plain MLP, and part of each head rotated."""

from typing import Any

import msgspec

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.layers.context import Context
from tokenshard.layers.norm import LayerNorm
from tokenshard.layers.transformer import Block, ParallelBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View, fused


class NeoXDetails(msgspec.Struct, frozen=True, kw_only=True):
    hidden_act: Curve
    use_parallel_residual: bool


class _Parts(llama.Parts):
    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            self.context, name, self.spec.hidden_size, self.details.norm_eps, bias=True
        )


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts, neox = _Parts(context, spec), msgspec.convert(spec.details, NeoXDetails)

    def block(name: str, index: int) -> Block:
        mlp = parts.mlp(name, Activation(neox.hidden_act, gated=False))
        serial = parts.block(name, parts.attention(name, index), mlp)
        if not neox.use_parallel_residual:
            return serial
        return ParallelBlock(context, serial.mixer_norm, serial.mixer, serial.mlp_norm, mlp)

    return parts.transformer(block)


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    """Older releases of transformers put the default of `rotary_pct` over the rope's own share."""
    share = (raw.get("rope_parameters") or {}).get("partial_rotary_factor")
    return raw if share is None else raw | {"rotary_pct": share}


def _parse(config: Any) -> ModelSpec:
    spec = llama.parse_variant(
        config,
        configs.same_window(config, None),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=True,
        own_keys=["partial_rotary_factor", "rotary_pct"],
        eps_key="layer_norm_eps",
        require_activation=lambda config: None,  # Any that `plain_curve` knows will do.
    )
    curve, is_parallel = configs.plain_curve(config, "hidden_act"), config.use_parallel_residual
    return configs.extended(spec, NeoXDetails(hidden_act=curve, use_parallel_residual=is_parallel))


def _views(spec: ModelSpec) -> list[View]:
    """Each head's query, key and value lie together."""
    parts = ("q_proj", 1), ("k_proj", 1), ("v_proj", 1)
    return fused("self_attn.query_key_value", *parts, groups=spec.details["query_heads"])


FAMILY = Family(
    ("GPTNeoXForCausalLM",),
    _parse,
    _build,
    config_keys=llama.CONFIG_KEYS | {"norm_eps": "layer_norm_eps", "rotary_dim": "rotary_pct"},
    standardise=_standardise,
    unlisted_keys=("rotary_emb_base",),
    renames=[
        (r".*\.attention\.(masked_)?bias$", "causal_mask"),
        (r"^gpt_neox\.", "model."),
        (r"^(model\.)?embed_in\.", "model.embed_tokens."),
        (r"^(model\.)?final_layer_norm\.", "model.norm."),
        (r"^embed_out\.", "lm_head."),
        (r"\.attention\.dense\.", ".self_attn.o_proj."),
        (r"\.attention\.", ".self_attn."),
        (r"\.dense_h_to_4h\.", ".up_proj."),
        (r"\.dense_4h_to_h\.", ".down_proj."),
    ],
    views=_views,
    unused=lambda spec: ("causal_mask",),
)
