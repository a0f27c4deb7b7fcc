"""Mistral: Llama with a sliding window, in all layers or in those that `layer_types` names."""

from typing import Any

from tokenshard.models import llama
from tokenshard.models.config import layer_windows
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    if config.model_type == "ministral":
        return llama.parse_variant(config, layer_windows(config))
    return llama.parse_variant(config, [config.sliding_window] * config.num_hidden_layers)


FAMILY = Family(
    ("MistralForCausalLM", "MinistralForCausalLM"),
    _parse,
    llama.build,
    config_keys=llama.CONFIG_KEYS,
    unlisted_keys=("layer_types",),
)
