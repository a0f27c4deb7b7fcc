"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value projections."""

from typing import Any

from tokenshard.models import llama
from tokenshard.models.config import layer_windows
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    return llama.parse_variant(config, layer_windows(config), qkv_bias=True)


FAMILY = Family(
    ("Qwen2ForCausalLM",),
    _parse,
    llama.build,
    config_keys=llama.CONFIG_KEYS,
    unlisted_keys=("head_dim",),
)
