"""Internal. One file for each model family. docs/architecture.md says how to add one."""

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
from tokenshard.models.interface import Family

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
