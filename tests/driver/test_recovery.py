"""The engine's side of a rank failure. tests/integration kills real ranks."""

import itertools

import pytest
from msgspec.structs import replace

from tests.compare import assert_same
from tests.ranks import threaded_driver
from tokenshard import EngineError, SamplingParams
from tokenshard.api.errors import WorkerError
from tokenshard.driver.replicas import replica

PARAMS = SamplingParams(
    seed=4, n=2, ignore_eos=True, logprobs=2, prompt_logprobs=1, return_sampling_mask=True
)
PROMPTS = [list(range(10, 50)), [7, 8, 9]]


@pytest.mark.parametrize("failing_steps", [{0}, {1}, {2}, {9}, {4, 6}])
def test_requests_go_on_with_the_same_bits_after_a_failure(checkpoint, driver, failing_steps):
    steps = iter(range(1000))

    def fail(plan):
        if next(steps) in failing_steps:
            raise WorkerError("rank 1 died")

    settings = {
        "tensor_parallel_size": 2,
        "max_num_batched_tokens": 16,
        "num_speculative_tokens": 2,
    }
    with threaded_driver(checkpoint, fail, **settings) as failing:
        assert_same(failing.generate(PROMPTS, PARAMS), driver.generate(PROMPTS, PARAMS))
        assert failing.stats().restarts == len(failing_steps)
        failing.check_health()


def test_a_request_that_kills_the_workers_fails_alone(checkpoint, driver):
    def fail(plan):
        if any(join.tokens == [66] for join in plan.joins):
            raise WorkerError("rank 0 died: poisoned")

    with threaded_driver(checkpoint, fail) as failing:
        first, poison, last = failing.generate([PROMPTS[0], [66], PROMPTS[1]], PARAMS)
        assert failing.stats().restarts == 3
    assert "even when it runs alone: rank 0 died: poisoned" in poison.outputs[0].error
    assert_same([first, last], driver.generate(PROMPTS, PARAMS))


def test_past_max_restarts_everything_fails_with_the_cause(checkpoint):
    def fail(plan):
        raise WorkerError("rank 0 died: no luck")

    with threaded_driver(checkpoint, fail, max_restarts=1) as driver:
        for result in driver.generate(PROMPTS, PARAMS):
            assert result.outputs[0].finish_reason == "error"
            assert "no luck (max_restarts=1 are used up)" in result.outputs[0].error
        for call in driver.check_health, lambda: driver.submit("a"):
            with pytest.raises(EngineError, match="no luck"):
                call()


def failing_at(*failing_steps):
    steps = itertools.count()

    def fail(plan):
        if next(steps) in failing_steps:
            raise WorkerError("rank 1 died")

    return fail


@pytest.mark.parametrize("failing_steps", [(3, 4), (3, 15, 27, 45)], ids=["in a row", "apart"])
def test_bystanders_of_several_failures_soon_share_steps_again(checkpoint, driver, failing_steps):
    prompts, params = [[token] for token in range(12)], replace(PARAMS, n=1, max_tokens=60)
    with threaded_driver(checkpoint, failing_at(*failing_steps)) as failing:
        assert_same(failing.generate(prompts, params), driver.generate(prompts, params))
        assert failing.stats().restarts == len(failing_steps)
        assert failing.stats().steps < 150  # one at a time, they would take 700


def test_a_request_that_kills_the_workers_every_few_tokens_is_caught(checkpoint):
    with threaded_driver(checkpoint, failing_at(*range(6, 1000, 7))) as failing:
        [result] = failing.generate([5], replace(PARAMS, n=1, max_tokens=400))
        assert "even when it runs alone" in result.outputs[0].error
        failing.resume()  # which returns once the last rebuild is over
        failing.check_health()


@pytest.mark.parametrize(("limit", "value"), [("STEPS", 5), ("SECONDS", 0)])
def test_old_failures_do_not_count_against_max_restarts(checkpoint, monkeypatch, limit, value):
    monkeypatch.setattr(replica, f"FORGIVE_AFTER_{limit}", value)
    with threaded_driver(checkpoint, failing_at(2, 12, 22), max_restarts=1) as failing:
        [result] = failing.generate([5], replace(PARAMS, n=1, max_tokens=30))
        assert (result.outputs[0].finish_reason, failing.stats().restarts) == ("length", 3)
