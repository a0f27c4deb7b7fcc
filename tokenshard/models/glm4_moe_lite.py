"""GLM-4.7-Flash: DeepSeek-V3, whose config lists the layers that have experts."""

import dataclasses
from typing import Any

from tokenshard.models import config as configs
from tokenshard.models import deepseek_v3, glm_moe_dsa
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    configs.same_window(config, None)
    expert_layers = glm_moe_dsa.layers_of_kind(config, "mlp_layer_types", "sparse", "dense")
    return glm_moe_dsa.parse_variant(config, expert_layers)


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY, architectures=("Glm4MoeLiteForCausalLM",), parse=_parse, published_code=()
)
