import numpy as np
import pytest

from tests.checkpoints import TOKENIZER_SIZE
from tests.compare import assert_same
from tests.ranks import threaded_driver
from tests.sampling.reference import log_softmax
from tokenshard import ConfigError, Driver, EngineConfig, InvalidRequestError

BASE = {"seed": 1, "max_tokens": 6, "ignore_eos": True}
SEEN = BASE | {
    "return_sampling_mask": True,
    "return_sample_logits": True,
    "logprobs": 0,
    "logprobs_mode": "processed_logprobs",
}


@pytest.fixture(scope="module")
def extended(checkpoint):
    with threaded_driver(
        checkpoint,
        tensor_parallel_size=2,
        num_speculative_tokens=2,
        logits_processors=[f"tests.extensions:{name}" for name in ("Echo", "Script", "Misbehave")],
        sampler="examples.top_n_sigma:TopNSigma",
    ) as driver:
        yield driver


def test_a_processor_sees_the_history_and_runs_before_temperature(extended):
    params = SEEN | {"temperature": 2.0, "extra_args": {"echo": 3}}
    choice = extended.generate([4, 5, 6], params)[0].outputs[0]
    history = [4, 5, 6, *choice.token_ids]
    for position, logits in enumerate(choice.sample_logits):
        scores = logits[:TOKENIZER_SIZE].astype(np.float64)
        scores[history[position + 1]] += 3 * (position % 3)
        expected = log_softmax(scores / 2)[choice.token_ids[position]]
        assert choice.sampling_logprobs[position] == pytest.approx(expected, abs=1e-5)


def test_masks_and_scores_follow_the_example_sampler(extended):
    params = SEEN | {"temperature": 3.0, "extra_args": {"n_sigma": 1.5}}
    choice = extended.generate([4, 5, 6], params)[0].outputs[0]
    for i, logits in enumerate(choice.sample_logits[:, :TOKENIZER_SIZE].astype(np.float64)):
        kept = np.flatnonzero(logits >= logits.max() - 1.5 * logits.std())
        assert choice.sampling_mask[i].tolist() == kept.tolist()
        expected = log_softmax(logits[kept] / 3)[kept.tolist().index(choice.token_ids[i])]
        assert choice.logprobs.logprobs[i] == pytest.approx(expected, abs=1e-5)


def test_an_extension_cannot_bring_back_ids_that_the_tokenizer_lacks(extended):
    choice = extended.generate([4], SEEN | {"extra_args": {"misbehave": ["flat", 0]}})[0].outputs[0]
    assert choice.sampling_mask[0].tolist() == list(range(TOKENIZER_SIZE))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "Misbehave failed with KeyError: 'no such thing'"),
        ("shape", "not 283 floating-point scores"),
        ("none", "it returned a NoneType"),
        ("nan", "NaN or infinity"),
        ("inf", "NaN or infinity"),
        ("empty", "no token to draw"),
    ],
)
def test_an_extension_that_fails_ends_only_its_own_requests(extended, driver, how, message):
    bad = SEEN | {"extra_args": {"misbehave": [how, 2]}}
    results = extended.generate([[4]] * 4, [SEEN, bad, bad, SEEN])
    (expected,) = driver.generate([4], SEEN)
    assert_same([results[0], results[3]], [expected] * 2)
    for result in results[1:3]:
        choice = result.outputs[0]
        assert (choice.finish_reason, choice.token_ids) == (
            "error",
            expected.outputs[0].token_ids[:2],
        )
        assert message in choice.error
        assert len(choice.sampling_mask) == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"script": [4]}, "script is too short"),
        ({"script": 4}, "TypeError"),
        ({"n_sigma": -1}, "n_sigma"),
    ],
)
def test_an_extension_refuses_a_request_at_admission(extended, args, message):
    with pytest.raises(InvalidRequestError, match=message):
        extended.generate([4], BASE | {"extra_args": args})


def test_a_sampler_that_picks_the_token_gives_raw_outputs_and_refuses_the_rest(checkpoint):
    with threaded_driver(checkpoint, sampler="tests.extensions:BestOrSecond") as driver:
        (result,) = driver.generate(
            [4], BASE | {"logprobs": 0, "max_tokens": 30, "logit_bias": {4: 0}}
        )
        assert {1, 2} <= set(result.outputs[0].logprobs.ranks.tolist()) <= {1, 2, 3, 4, 5}
        for params in (
            {"return_sampling_mask": True},
            {"logprobs": 0, "logprobs_mode": "processed_logits"},
        ):
            with pytest.raises(InvalidRequestError, match="BestOrSecond picks the token itself"):
                driver.generate([4], params)
        for pick in 9, 9999:
            (result,) = driver.generate(
                [4], {"allowed_token_ids": [4], "extra_args": {"pick": pick}}
            )
            assert f"picked token {pick}, which the request may not draw" in result.outputs[0].error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "tests.extensions.Echo"}, "module:Class"),
        ({"sampler": "tests.extensions:Missing"}, "no attribute 'Missing'"),
        ({"logits_processors": ["tests.extensions:WrongSignature"]}, "scores, params, history"),
        ({"logits_processors": ["tokenshard:LogitsProcessor"]}, "does not define __call__"),
    ],
)
def test_an_unusable_extension_is_refused_at_start_up(checkpoint, settings, message):
    with pytest.raises(ConfigError, match=message):
        Driver(EngineConfig(checkpoint, **settings))
