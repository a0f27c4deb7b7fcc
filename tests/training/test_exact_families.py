"""Exact training, for every row of the table of families."""

import pytest
import torch
from msgspec.structs import replace

from tests.families import CAUSAL
from tests.ranks import threaded_driver
from tests.test_families import speculation
from tests.training.exact_runs import (
    MASKED,
    SMALL,
    assert_same_gradients,
    differing,
    gradients,
    replayed,
    roll_out,
    trainable_adapter,
)
from tokenshard.training import engine_weights, make_exact

SLOW = pytest.mark.slow
# Some tiny models are so sure of themselves that top-p would leave them one token.
PARAMS = replace(MASKED, temperature=3.0, top_p=1.0, top_k=40)


@pytest.mark.parametrize(
    ("dtype", "ranks"),
    [
        ("float32", 1),
        ("bfloat16", 2),
        *(pytest.param(*case, marks=SLOW) for case in [("float32", 3), ("bfloat16", 3)]),
    ],
)
def test_no_logprob_differs_before_or_after_a_step(tiny_model, dtype, ranks):
    policy = make_exact(tiny_model.oracle(), dtype)
    settings = SMALL | speculation(tiny_model) | {"dtype": dtype, "tensor_parallel_size": ranks}
    with threaded_driver(tiny_model.folder, **settings) as driver:
        driver.update_weights(engine_weights(policy), "0")
        batch = roll_out(driver, PARAMS)
        logprobs = batch.logprobs_under(policy)
        assert differing(logprobs, batch.sampling_logprobs) == 0

        found = gradients(policy, logprobs)
        if dtype == "float32":
            plain = tiny_model.oracle()
            assert_same_gradients(found, gradients(plain, replayed(plain, batch)))
        torch.optim.AdamW(policy.parameters(), lr=1e-3, fused=True).step()
        with torch.no_grad():  # The weights have not arrived yet, and that shows.
            assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) > 36
            driver.update_weights(engine_weights(policy), "1")
            batch = roll_out(driver, PARAMS)
            assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) == 0


def assert_adapter_is_exact(tiny_model, dtype, ranks, **config):
    """The engine keeps the base as it loaded it, and is sent only the adapter."""
    policy = make_exact(trainable_adapter(tiny_model.folder, **config), dtype)
    settings = SMALL | speculation(tiny_model) | {"dtype": dtype, "tensor_parallel_size": ranks}
    with threaded_driver(tiny_model.folder, enable_lora=True, **settings) as driver:
        for step in range(2):
            driver.load_lora("policy", engine_weights(policy), config=policy.active_peft_config)
            batch = roll_out(driver, PARAMS, lora="policy")
            logprobs = batch.logprobs_under(policy)
            assert differing(logprobs, batch.sampling_logprobs) == 0
            found = gradients(policy, logprobs)
            if dtype == "float32" and not step:
                plain = trainable_adapter(tiny_model.folder, **config)
                assert_same_gradients(found, gradients(plain, replayed(plain, batch)))
            torch.optim.AdamW(policy.parameters(), lr=1e-3, fused=True).step()
    assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) > 36


@pytest.mark.parametrize(("dtype", "ranks"), [("float32", 1), ("bfloat16", 2)])
@pytest.mark.parametrize(
    "row", [pytest.param(n, marks=() if n in ("deepseek_v3", "qwen3_5") else SLOW) for n in CAUSAL]
)
def test_an_adapter_on_every_linear_layer_is_exact_too(tiny_models, row, dtype, ranks):
    assert_adapter_is_exact(tiny_models(row), dtype, ranks)


def test_so_is_an_adapter_on_a_tied_embedding_and_head_and_on_some_of_a_joined_product(tiny_models):
    targets = ["embed_tokens", "lm_head", "k_proj", "up_proj"]
    assert_adapter_is_exact(tiny_models("llama-biased"), "float32", 2, target_modules=targets)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_reach_shared_keys_across_checkpointed_layers(tiny_models, reentrant):
    model, ids = tiny_models("gemma4-e2b"), torch.arange(2, 30)[None]
    policy, plain = make_exact(model.oracle()).train(), model.oracle()
    policy.activation_checkpointing_enable({"use_reentrant": reentrant})
    found, expected = (gradients(each, each(ids).logits) for each in (policy, plain))
    assert_same_gradients(found, expected)
