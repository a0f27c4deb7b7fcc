"""DiffusionGemma, text only. Gemma 4's layers run both the causal rows and the canvases.

transformers calls these the encoder and the decoder. They share all weights but `layer_scalar`.
"""

import math
from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.diffusion import DiffusionTransformer, SelfConditioning
from tokenshard.layers.norm import RMSNorm
from tokenshard.models import config as configs
from tokenshard.models import gemma4
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec

_NO_LORA = "PEFT adapts a diffusion model's encoder and decoder apart, and they are one stack here"


def _build(context: Context, spec: ModelSpec) -> DiffusionTransformer:
    gemma = msgspec.convert(spec.details, gemma4.GemmaDetails)
    hidden, width, eps = spec.hidden_size, gemma.intermediate_size, gemma.norm_eps
    return DiffusionTransformer(
        context,
        spec,
        conditioning=SelfConditioning(context, "model.self_conditioning", hidden, width, eps),
        blocks=gemma4.blocks(context, spec, causal_scalar="encoder_layer_scalar"),
        norm=RMSNorm(context, "model.norm", hidden, eps),
        embedding_scale=math.sqrt(hidden),
    )


def _parse(config: Any) -> ModelSpec:
    text = config.text_config
    if not (config.tie_word_embeddings and text.tie_word_embeddings):
        raise ValueError("tie_word_embeddings=False, which unties the encoder, is not supported")
    if not config.canvas_length:
        raise ValueError(f"canvas_length is {config.canvas_length}, not at least 1")
    return msgspec.structs.replace(
        gemma4.parse_variant(text, has_experts=True, keys_are_values=True),
        family=config.model_type,
        dtype=configs.checkpoint_dtype(config),
        canvas_length=config.canvas_length,
        lora_refusal=_NO_LORA,
    )


FAMILY = Family(
    ("DiffusionGemmaForBlockDiffusion",),
    _parse,
    _build,
    config_keys=gemma4.CONFIG_KEYS,
    unlisted_keys=gemma4.UNLISTED_KEYS,
    oldest_transformers=(5, 15),
    renames=[  # The encoder and the decoder are one stack of layers, but for a scalar in each.
        (r"^model\.encoder\.language_model\.(.*)\.(?=layer_scalar$)", r"model.\1.encoder_"),
        (r"^model\.(decoder|encoder\.language_model)\.", "model."),
    ],
    unused=lambda spec: ("model.encoder.vision_tower.", "model.encoder.embed_vision."),
)
