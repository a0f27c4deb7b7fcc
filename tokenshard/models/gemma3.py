"""Gemma 3, text only: four norms a layer, each of 1 + weight, and a rope for each kind of layer."""

from typing import Annotated, Any

import msgspec
import torch

from tokenshard.kernels.activation import Activation
from tokenshard.layers.context import Context
from tokenshard.layers.rotary import Rope
from tokenshard.layers.transformer import Mixer, SandwichBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models import llama
from tokenshard.models.family import Family, with_wrapper
from tokenshard.protocol.model import ModelSpec

AboveZero = Annotated[float, msgspec.Meta(gt=0)]
_OWN_KEYS = (
    *("query_pre_attn_scalar", "final_logit_softcapping"),
    *("rope_local_base_freq", "sliding_window_pattern"),
)


class Gemma3Details(msgspec.Struct, frozen=True, kw_only=True):
    query_pre_attn_scalar: AboveZero  # Its root divides the scores.
    final_logit_softcapping: AboveZero | None
    local_rope: Rope  # of the layers that have a window


def embedding_scale(context: Context, width: int) -> float:
    """The root of the width, in the weights' dtype as in training: 53.07 is 53 in bfloat16."""
    return torch.tensor(width**0.5).to(context.model_dtype).item()


def block(parts: llama.Parts, name: str, attention: Mixer) -> SandwichBlock:
    return SandwichBlock(
        before_mixer=parts.norm(f"{name}.input_layernorm"),
        mixer=attention,
        after_mixer=parts.norm(f"{name}.post_attention_layernorm"),
        before_mlp=parts.norm(f"{name}.pre_feedforward_layernorm"),
        mlp=parts.mlp(name, Activation.GELU),
        after_mlp=parts.norm(f"{name}.post_feedforward_layernorm"),
    )


def _build(context: Context, spec: ModelSpec) -> Transformer:
    parts = llama.Parts(context, spec, norm_shift=1)
    gemma = msgspec.convert(spec.details, Gemma3Details)

    def layer(name: str, index: int) -> SandwichBlock:
        rope = gemma.local_rope if parts.details.windows[index] else parts.rope
        scale = gemma.query_pre_attn_scalar**-0.5
        return block(parts, name, parts.attention(name, index, rope=rope, scale=scale))

    return parts.transformer(layer, embedding_scale=embedding_scale(context, spec.hidden_size))


def _parse(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise ValueError("use_bidirectional_attention is not supported: prompts are causal")
    full, local = (
        configs.with_rope(config, config.rope_parameters[f"{kind}_attention"])
        for kind in ("full", "sliding")
    )
    configs.refuse_foreign_keys(local, _OWN_KEYS)
    spec = llama.parse_variant(
        full,
        configs.layer_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
        own_keys=_OWN_KEYS,
        require_activation=configs.require_gelu,
    )
    cap = config.final_logit_softcapping
    details = Gemma3Details(
        query_pre_attn_scalar=config.query_pre_attn_scalar,
        final_logit_softcapping=cap,
        local_rope=configs.rope(local, config.head_dim),
    )
    # The stated length has been stretched by the rope's factor already.
    length = config.max_position_embeddings
    return configs.extended(spec, details, logit_cap=cap, max_positions=length)


FAMILY = with_wrapper(
    Family(
        (),
        _parse,
        _build,
        config_keys=llama.CONFIG_KEYS | {"local_rope": "rope_parameters"},
        overflows_float16=True,
    ),
    "Gemma3ForCausalLM",
    "Gemma3ForConditionalGeneration",
)
