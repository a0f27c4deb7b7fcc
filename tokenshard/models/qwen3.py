"""Qwen3: Llama with an RMS norm on each query and key head."""

from collections.abc import Sequence
from typing import Any

from tokenshard.models import llama
from tokenshard.models.config import layer_windows
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def parse_variant(config: Any, windows: Sequence[int | None]) -> ModelSpec:
    bias = config.attention_bias
    return llama.parse_variant(config, windows, qkv_bias=bias, output_bias=bias, head_norm=True)


def _parse(config: Any) -> ModelSpec:
    return parse_variant(config, layer_windows(config))


FAMILY = Family(("Qwen3ForCausalLM",), _parse, llama.build, config_keys=llama.CONFIG_KEYS)
