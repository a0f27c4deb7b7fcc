"""Internal. One file for each model family. docs/architecture.md says how to add one."""

import re

from tokenshard.models import (
    cohere,
    deepseek_v3,
    deepseek_v32,
    diffusion_gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite_moe,
    granite_moe_hybrid,
    kimi_k25,
    lfm2,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen_vl,
    smollm3,
)
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.names import Rename, model_name

FAMILIES: dict[str, Family] = {  # by the `model_type` that transformers resolves
    "cohere": cohere.FAMILY,
    "cohere2": cohere.WITH_WINDOWS,
    "deepseek_v3": deepseek_v3.FAMILY,
    "deepseek_v32": deepseek_v32.FAMILY,
    "diffusion_gemma": diffusion_gemma.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified": gemma4.UNIFIED,
    "gemma4_unified_text": gemma4.UNIFIED,
    "glm": glm4.TWO_NORMS,
    "glm4": glm4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "glm_moe_dsa": glm_moe_dsa.FAMILY,
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "granitemoehybrid": granite_moe_hybrid.FAMILY,
    "kimi_k25": kimi_k25.FAMILY,
    "lfm2": lfm2.FAMILY,
    "llama": llama.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "ministral": mistral.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral": mistral.FAMILY,
    "mistral3": ministral3.WRAPPER,
    "mixtral": mixtral.FAMILY,
    "nemotron_h": nemotron_h.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "olmoe": olmoe.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen2_5_vl": qwen_vl.QWEN2_5,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen2_vl": qwen_vl.QWEN2,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen3_vl": qwen_vl.QWEN3,
    "qwen3_vl_moe": qwen_vl.QWEN3_MOE,
    "smollm3": smollm3.FAMILY,
}


def model_names(spec: ModelSpec, cache_tensors: tuple[str, ...] = ()) -> WeightsMapper:
    """How the tensors of a checkpoint, an update or a trainer map to those of this model."""
    family = FAMILIES[spec.family]
    skipped = family.unused(spec) + spec.mtp_prefixes + (("lm_head.",) if spec.score_head else ())
    return _mapper(spec, lambda given: model_name(given, family.renames, skipped, cache_tensors))


def draft_layer_names(spec: ModelSpec, cache_tensors: tuple[str, ...] = ()) -> WeightsMapper:
    """Like `model_names`, for the tensors of the checkpoint's first MTP layer alone."""
    family = FAMILIES[spec.family]

    def rename(given: str) -> str | None:
        name = model_name(given, family.renames, family.unused(spec), cache_tensors)
        # Some checkpoints repeat the model's embedding and head there, which the layer shares.
        if name is None or re.search(r"\.(embed_tokens|shared_head\.head)\.", name):
            return None
        return name if name.startswith(spec.mtp_prefixes[:1]) else None

    return _mapper(spec, rename)


def _mapper(spec: ModelSpec, rename: Rename) -> WeightsMapper:
    experts = spec.routing.experts if spec.routing else 0
    return WeightsMapper(rename, FAMILIES[spec.family].views(spec), experts)
