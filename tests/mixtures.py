"""Tiny mixtures of experts, and transformers as their oracle."""

import numpy as np
import torch

from tests.checkpoints import oracle, tiny_checkpoint
from tokenshard import SamplingParams

EXPERTS, TOP_K = 7, 3
QWEN3_MOE = {
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 19,
    "norm_topk_prob": True,
}
GRANITE_MOE = {
    "intermediate_size": 19,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.125,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
CONFIGS = {"qwen3_moe": QWEN3_MOE, "granitemoe": GRANITE_MOE}
PARAMS = SamplingParams(
    seed=5, max_tokens=12, ignore_eos=True, return_prompt_logits=True, return_sample_logits=True
)


def tiny_mixture(folder, family="qwen3_moe", **changes):
    """Qwen3-MoE saves its experts one by one, and Granite saves them stacked."""
    return tiny_checkpoint(folder, family, **CONFIGS[family] | changes)


@torch.no_grad()
def reference_run(model, tokens):
    """A transformers model's logits [tokens, vocab] and routes [tokens, layers, k]."""
    config = model.config
    routes = torch.zeros(len(tokens), config.num_hidden_layers, config.num_experts_per_tok).long()

    def note(layer):
        def hook(module, inputs, output):
            routes[:, layer] = output[2]

        return hook

    hooks = [
        module.register_forward_hook(note(index))
        for index, layer in enumerate(model.model.layers)
        for module in layer.modules()
        if type(module).__name__.endswith("Router")
    ]
    logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, routes


def assert_close_to_transformers(model, result):
    choice = result.outputs[0]
    expected, _ = reference_run(oracle(model), result.prompt_token_ids + choice.token_ids[:-1])
    ours = torch.from_numpy(np.concatenate([result.prompt_logits, choice.sample_logits]))
    np.testing.assert_allclose(ours.log_softmax(1), expected.log_softmax(1), atol=2e-4, rtol=0)
