"""Qwen3: Llama with an RMS norm on each query and key head."""

from typing import Any

from tokenshard.models import llama
from tokenshard.models.config import layer_windows
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    bias, windows = config.attention_bias, layer_windows(config)
    return llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias, head_norm=True)


FAMILY = Family(("Qwen3ForCausalLM",), _parse, llama.build, config_keys=llama.CONFIG_KEYS)
