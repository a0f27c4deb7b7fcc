"""Tiny models with Mamba-2 layers."""

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.mixtures import TOP_K

# On three ranks, the middle one holds heads of both groups.
NEMOTRON = {
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 16,
}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 19,
    "moe_shared_expert_intermediate_size": 23,
    "routed_scaling_factor": 2.5,
}
GRANITE_MAMBA = {
    "layer_types": ["mamba", "attention"],
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "time_step_limit": [0.5, 1.5],
}


def tiny_mamba(folder, family, **config):
    """Its states decay slowly, or they would forget a fault within a few tokens."""

    def slow_down(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] -= 3

    return edit_weights(tiny_checkpoint(folder, family, **config), slow_down)


def tiny_nemotron(folder, family="nemotron_h", **config):
    return tiny_mamba(folder, family, **NEMOTRON | config)
