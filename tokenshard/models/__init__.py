"""Internal. One file for each model family. docs/architecture.md says how to add one."""

import re

from tokenshard.models import (
    deepseek_v3,
    diffusion_gemma,
    glm_moe_dsa,
    granite_moe,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.names import Rename, model_name

FAMILIES: dict[str, Family] = {  # by the `model_type` that transformers resolves
    "deepseek_v3": deepseek_v3.FAMILY,
    "diffusion_gemma": diffusion_gemma.FAMILY,
    "glm_moe_dsa": glm_moe_dsa.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "llama": llama.FAMILY,
    "ministral": mistral.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_moe": qwen3_moe.FAMILY,
}


def model_names(spec: ModelSpec, cache_tensors: tuple[str, ...] = ()) -> WeightsMapper:
    """How the tensors of a checkpoint, an update or a trainer map to those of this model."""
    family = FAMILIES[spec.family]
    skipped = family.unused + spec.mtp_prefixes
    return _mapper(spec, lambda given: model_name(given, family.renames, skipped, cache_tensors))


def draft_layer_names(spec: ModelSpec, cache_tensors: tuple[str, ...] = ()) -> WeightsMapper:
    """Like `model_names`, for the tensors of the checkpoint's first MTP layer alone."""
    family = FAMILIES[spec.family]

    def rename(given: str) -> str | None:
        name = model_name(given, family.renames, family.unused, cache_tensors)
        # Some checkpoints repeat the model's embedding and head there, which the layer shares.
        if name is None or re.search(r"\.(embed_tokens|shared_head\.head)\.", name):
            return None
        return name if name.startswith(spec.mtp_prefixes[:1]) else None

    return _mapper(spec, rename)


def _mapper(spec: ModelSpec, rename: Rename) -> WeightsMapper:
    experts = spec.routing.experts if spec.routing else 0
    return WeightsMapper(rename, FAMILIES[spec.family].views(spec), experts)
