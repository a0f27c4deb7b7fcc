"""A transformers model follows the routes that the engine recorded."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.mixtures import EXPERTS, TOP_K, oracle, tiny_mixture
from tests.ranks import run
from tokenshard import SamplingParams
from tokenshard.training import follow_routes, pad_rollouts

PROMPTS = [list(range(10, 40)), [7, 8, 9, 10]]
PARAMS = [
    SamplingParams(seed=1, n=2, max_tokens=9, top_k=20, return_sampling_mask=True),
    SamplingParams(seed=2, max_tokens=5, return_sampling_mask=True, routed_experts_prompt_start=2),
]
MODELS = {
    "granite": ("granitemoe", {}),
    "qwen3": ("qwen3_moe", {}),
    "qwen3-unnormalised": ("qwen3_moe", {"norm_topk_prob": False}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, changes = MODELS[request.param]
    return tiny_mixture(tmp_path_factory.mktemp(request.param), family, **changes)


@pytest.fixture(scope="module")
def results(model):
    return run(model, PROMPTS, PARAMS, enable_return_routed_experts=True)


def routers(policy):
    """By the index of their layer."""
    modules = policy.named_modules()
    return {int(n.split(".")[2]): m for n, m in modules if type(m).__name__.endswith("Router")}


def gradients(policy, batch):
    policy.zero_grad()
    logprobs = batch.replay(policy(batch.input_ids, attention_mask=batch.attention_mask).logits)
    logprobs.sum().backward()
    return logprobs.detach(), {name: p.grad.clone() for name, p in policy.named_parameters()}


def test_routes_stand_at_their_tokens_positions(results):
    routes = pad_rollouts(results).routed_experts
    assert routes[0, :-1].tolist() == results[0].outputs[0].routed_experts.tolist()
    assert routes[2, 2:8].tolist() == results[1].outputs[0].routed_experts.tolist()
    assert {*routes[0, -1].flatten().tolist(), *routes[2, :2].flatten().tolist()} == {-1}
    assert (routes[2, 8:] == -1).all()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_following_a_models_own_routes_changes_no_logprob_or_gradient(
    model, results, checkpointing
):
    policy, batch = oracle(model).train(), pad_rollouts(results)
    expected = gradients(policy, batch)
    if checkpointing:
        policy.activation_checkpointing_enable()
    with follow_routes(policy, batch.routed_experts):
        followed = gradients(policy, batch)
    torch.testing.assert_close(followed, expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(followed[0], batch.sampling_logprobs, atol=2e-4, rtol=0)
    assert all(router.weight.grad.any() for router in routers(policy).values())


def test_a_model_whose_routers_have_moved_still_follows_and_is_free_afterwards(model, results):
    policy, choice = oracle(model), results[0].outputs[0]
    ids, used = torch.tensor([PROMPTS[0] + choice.token_ids[:-1]]), {}
    for layer, router in routers(policy).items():
        router.weight.data.neg_()
        block = next(m for m in policy.model.layers[layer].modules() if hasattr(m, "experts"))
        block.experts.register_forward_pre_hook(
            lambda _, inputs, layer=layer: used.update({layer: inputs[1].tolist()})
        )
    recorded = {layer: choice.routed_experts[:, layer].tolist() for layer in routers(policy)}
    with follow_routes(policy, choice.routed_experts):
        policy(ids)
    assert used == recorded
    policy(ids)
    assert used != recorded


def test_routes_that_do_not_fit_are_refused(tmp_path, checkpoint):
    policy, routes = oracle(tiny_mixture(tmp_path)), torch.zeros(1, 4, 3, TOP_K)
    dense = AutoModelForCausalLM.from_pretrained(checkpoint)
    for model, given, message in [
        (policy, None, "set return_routed_experts"),
        (policy, routes[:, :, :2], r"needs routes \[..., tokens, 3, 3\], not \[1, 4, 2, 3\]"),
        (policy, routes + EXPERTS, "name expert 7, but the model has 7"),
        (policy, routes[:, :3], "for 3 tokens, but the model ran 4"),
        (dense, routes, "LlamaForCausalLM has no routers"),
    ]:
        with pytest.raises(ValueError, match=message), follow_routes(model, given):
            model(torch.tensor([[5, 6, 7, 8]]))
