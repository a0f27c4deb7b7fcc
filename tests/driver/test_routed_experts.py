"""Routing replay. tests/test_composition.py also mixes it with every other feature."""

import itertools
import json

import msgspec
import numpy as np
import pytest

from tests.capture.commands import tokenshard
from tests.compare import assert_same
from tests.driver.faults import freeze_after
from tests.mixtures import TOP_K, oracle, reference_run, tiny_mixture
from tests.ranks import PLAINEST, executor_of, run, threaded_driver
from tests.server.harness import load_npy
from tokenshard import (
    ConfigError,
    GenerateReply,
    InvalidRequestError,
    SamplingParams,
    decode,
)
from tokenshard.api.errors import WorkerError

KEEP = {"enable_return_routed_experts": True}
PROMPT = [(7 * i * i + 3) % 280 for i in range(50)]
PARAMS = SamplingParams(seed=2, n=2, max_tokens=20, ignore_eos=True)
ROW_BYTES = 3 * TOP_K


def but(**changes):
    return msgspec.structs.replace(PARAMS, **changes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_mixture(tmp_path_factory.mktemp("qwen3_moe"))


@pytest.fixture(scope="module")
def plain(model):
    with threaded_driver(model, **PLAINEST, **KEEP) as driver:
        yield driver


def assert_routes_of_transformers(model, result, start=0):
    for choice in result.outputs:
        _, expected = reference_run(oracle(model), result.prompt_token_ids + choice.token_ids[:-1])
        np.testing.assert_array_equal(choice.routed_experts, expected[start:])


def test_routes_are_those_of_transformers_best_first_and_zero_in_dense_layers(model, plain):
    (result,) = plain.generate([PROMPT], PARAMS)
    assert_routes_of_transformers(model, result)
    routes = result.outputs[1].routed_experts
    assert (routes.dtype, routes.shape) == (np.uint8, (50 + 20 - 1, 3, TOP_K))
    assert not routes[:, 1].any()


def test_more_than_256_experts_take_two_bytes(tmp_path):
    model = tiny_mixture(tmp_path, "granitemoe", num_local_experts=300, intermediate_size=2)
    (result,) = run(model, [PROMPT[:9]], but(n=1, max_tokens=3), **KEEP)
    routes = result.outputs[0].routed_experts
    assert routes.dtype == np.uint16 and routes.max() > 255
    assert_routes_of_transformers(model, result)


@pytest.mark.parametrize("start", [1, 49, 50])
def test_the_start_leaves_out_leading_rows(plain, start):
    whole, rest = plain.generate([PROMPT] * 2, [PARAMS, but(routed_experts_prompt_start=start)])
    assert_same(rest.outputs[1].routed_experts, whole.outputs[1].routed_experts[start:])


@pytest.mark.parametrize("window", [None, 9])
def test_a_cached_prompt_has_its_routes_even_if_nobody_asked_for_them_before(window, tmp_path):
    model = tiny_mixture(tmp_path, use_sliding_window=bool(window), sliding_window=window)
    with threaded_driver(model, **KEEP, num_kv_blocks=12, num_speculative_tokens=2) as driver:
        (first,) = driver.generate([PROMPT], but(return_routed_experts=False))
        (second,) = driver.generate([PROMPT + first.outputs[1].token_ids], PARAMS)
    assert first.outputs[0].routed_experts is None
    assert second.num_cached_tokens == 64
    assert_routes_of_transformers(model, second)


def test_a_prompt_whose_routes_were_evicted_is_computed_again(model, plain):
    with threaded_driver(model, **KEEP) as driver:
        driver.engine.pool.replicas[0]._core._core._scheduler._routes._capacity = 2
        results = [driver.generate([PROMPT], PARAMS)[0] for _ in range(2)]
    assert results[1].num_cached_tokens == 0
    assert_same(results[1], plain.generate([PROMPT], PARAMS)[0])


def test_a_fork_keeps_its_routes_when_its_parent_fails_at_once(model, plain):
    """The parent's next step is already planned, and must not touch the rows that they share."""
    failing = but(n=1, extra_args={"misbehave": ["raise", 0]})
    with threaded_driver(
        model, **KEEP, logits_processors=("tests.extensions:Misbehave",)
    ) as driver:
        parent, fork = driver.generate([PROMPT] * 2, [failing, but(n=1)])
        longer = PROMPT + fork.outputs[0].token_ids
        (cached,) = driver.generate([longer], PARAMS)
    assert parent.outputs[0].error and parent.outputs[0].routed_experts.shape == (0, 3, TOP_K)
    assert (fork.num_cached_tokens, cached.num_cached_tokens) == (50, 64)
    assert_same(cached, plain.generate([longer], PARAMS)[0])


def test_routes_survive_preemption_and_the_failure_of_a_rank(model, plain):
    steps, prompts = itertools.count(), [PROMPT[i : i + 30] for i in range(3)]

    def fail(plan):
        if next(steps) in (1, 12):
            raise WorkerError("rank 1 died")

    settings = {"tensor_parallel_size": 2, "num_kv_blocks": 7, "max_num_batched_tokens": 16}
    with threaded_driver(model, fail, **KEEP, **settings) as driver:
        assert_same(driver.generate(prompts, PARAMS), plain.generate(prompts, PARAMS))
        assert driver.stats().preemptions and driver.stats().restarts == 2


def test_a_trace_has_the_routes_of_its_rollout(plain):
    choice = plain.generate([PROMPT], PARAMS)[0].outputs[0]
    (traced,) = plain.generate([PROMPT], but(trace_decode_token_ids=choice.token_ids))
    assert_same(traced.outputs[1].routed_experts, choice.routed_experts)


def test_each_row_comes_from_the_weights_that_drew_the_next_token(model, tmp_path):
    newer = tiny_mixture(tmp_path, seed=1)
    driver, handle = freeze_after(5, model, PROMPT, but(n=1), **KEEP)
    with driver:
        driver.update_weights(newer, version="newer")
        driver.resume()
        (choice,) = handle.result().outputs
        (again,) = driver.generate([PROMPT], PARAMS)
    change, tokens = len(PROMPT) + 5 - 1, PROMPT + choice.token_ids[:-1]
    old, new = (reference_run(oracle(folder), tokens)[1] for folder in (model, newer))
    np.testing.assert_array_equal(choice.routed_experts[:change], old[:change])
    np.testing.assert_array_equal(choice.routed_experts[change:], new[change:])
    assert again.num_cached_tokens == 48
    assert_routes_of_transformers(newer, again)


def test_routes_count_towards_max_output_bytes(model):
    with threaded_driver(model, **KEEP, max_output_bytes=2000) as driver:
        sure = 2 * (40 * 8 + (50 + 40 - 1) * ROW_BYTES)  # A token's own record takes 8 bytes.
        with pytest.raises(InvalidRequestError, match=f"{sure:,} bytes, but max_output_bytes"):
            driver.submit(PROMPT, but(max_tokens=40))
        (fits,) = driver.generate([PROMPT], but(max_tokens=40, routed_experts_prompt_start=30))
        (grows,) = driver.generate([PROMPT], but(max_tokens=40, stop=["never said"]))
    assert [choice.finish_reason for choice in fits.outputs] == ["length"] * 2
    assert "routed experts have outgrown" in grows.outputs[1].error


def test_an_engine_that_does_not_keep_routes_sends_none_and_refuses_to(model):
    with threaded_driver(model) as driver:
        executor, results = executor_of(driver), []
        collect = executor.collect
        executor.collect = lambda: results.extend(step := collect()) or step
        assert driver.generate([PROMPT], PARAMS)[0].outputs[0].routed_experts is None
        with pytest.raises(InvalidRequestError, match="needs an engine with enable_return_routed"):
            driver.submit(PROMPT, but(return_routed_experts=True))
    assert {result.routes for result in results} == {None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"routed_experts_prompt_start": 51}, "=51 is past the 50 prompt tokens"),
        ({"routed_experts_prompt_start": -1}, "routed_experts_prompt_start"),
        ({"routed_experts_prompt_start": 1, "return_routed_experts": False}, "needs return_routed"),
    ],
)
def test_a_bad_start_is_refused(plain, changes, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        plain.submit(PROMPT, but(**changes))
    assert refusal.value.param == "routed_experts_prompt_start"


def test_a_model_without_experts_refuses_by_name(checkpoint, driver):
    with pytest.raises(ConfigError, match="enable_return_routed_experts: this llama model has no"):
        threaded_driver(checkpoint, **KEEP)
    for name, value in ("return_routed_experts", True), ("routed_experts_prompt_start", 1):
        with pytest.raises(InvalidRequestError, match=f"{name}: this llama model has no experts"):
            driver.submit(PROMPT, {name: value})


@pytest.mark.parametrize("name", ["replies.jsonl", "replies.msgpack"])
def test_files_hold_the_routes(model, plain, name, tmp_path):
    (source := tmp_path / "requests.jsonl").write_text(json.dumps({"token_ids": PROMPT}))
    flags = "--enable-return-routed-experts", "--routed-experts-prompt-start=4", "--seed=2"
    done = tokenshard("generate", model, *flags, "--input", source, "--output", tmp_path / name)
    assert done.status == 0, done.err
    data = (tmp_path / name).read_bytes()
    if name.endswith(".jsonl"):
        routes = load_npy(json.loads(data)["choices"][0]["routed_experts"])
    else:
        routes = decode(data[4:], GenerateReply).choices[0].routed_experts
    (expected,) = plain.generate([PROMPT], {"seed": 2, "max_tokens": None})
    assert_same(routes, expected.outputs[0].routed_experts[4:])
