"""DeepSeek-V3: GLM-5 without the indexer, so that each token attends to all before it."""

from typing import Any

from tokenshard.models import config as configs
from tokenshard.models import glm_moe_dsa
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    configs.same_window(config, None)
    expert_layers = range(config.first_k_dense_replace or 0, config.num_hidden_layers)
    return glm_moe_dsa.parse_variant(config, expert_layers)


FAMILY = Family(
    ("DeepseekV3ForCausalLM",),
    _parse,
    glm_moe_dsa.build,
    glm_moe_dsa.build_mtp,
    glm_moe_dsa.CONFIG_KEYS,
    glm_moe_dsa.without_head_dim,
    unlisted_keys=glm_moe_dsa.UNLISTED_KEYS,
    published_code=(  # Kimi K2 and Moonlight name these too.
        "configuration_deepseek.DeepseekV3Config",
        "modeling_deepseek.DeepseekV3Model",
        "modeling_deepseek.DeepseekV3ForCausalLM",
    ),
)
