"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, and a shared one behind a sigmoid gate."""

import dataclasses
from typing import Any

from tokenshard.models import llama, qwen3_moe
from tokenshard.models.config import layer_windows
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    spec = llama.parse_variant(config, layer_windows(config), qkv_bias=config.qkv_bias)
    shared = config.shared_expert_intermediate_size
    return qwen3_moe.with_experts(spec, config, config.norm_topk_prob, shared)


FAMILY = dataclasses.replace(qwen3_moe.FAMILY, architectures=("Qwen2MoeForCausalLM",), parse=_parse)
