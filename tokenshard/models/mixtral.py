"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from tokenshard.models import config as configs
from tokenshard.models import llama, qwen3_moe
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec


def _parse(config: Any) -> ModelSpec:
    spec = llama.parse_variant(config, configs.same_window(config, config.sliding_window))
    details = qwen3_moe.Qwen3MoeDetails(
        expert_layers=tuple(range(config.num_hidden_layers)),
        expert_width=config.intermediate_size,
        renormalise=True,
    )
    return configs.extended(spec, details, configs.routing(config, config.num_local_experts))


FAMILY = Family(
    ("MixtralForCausalLM",),
    _parse,
    qwen3_moe.build,
    config_keys=llama.CONFIG_KEYS | {"expert_width": "intermediate_size"},
    renames=[  # The files have older names than transformers gives the tensors in memory.
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    ],
)
