"""Exact training, for every row of the table of families."""

import pytest
import torch
from msgspec.structs import replace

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
