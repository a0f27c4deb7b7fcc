"""Each sampling rule and output, through the engine, against the float64 reference."""

import numpy as np
import pytest
from scipy import stats

from tests.checkpoints import EOS, TOKENIZER_SIZE, VOCAB, constant_checkpoint
from tests.compare import assert_same
from tests.ranks import run
from tests.sampling import reference
from tokenshard import SamplingParams
from tokenshard.api.params import LogprobsMode

PROMPT = [(11 * i + 5) % 97 for i in range(37)]
RULES = [
    {},
    {"temperature": 0, "repetition_penalty": 1.5, "top_k": 2},
    {"temperature": 0.6, "top_k": 7},
    {"top_p": 0.8},
    {"temperature": 1.7, "min_p": 0.1},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "temperature": 0.9},
    {"allowed_token_ids": [5, 9, 200, 281], "frequency_penalty": 0.8, "presence_penalty": -0.3},
    {"logit_bias": {3: 4.0, 16: -100.0, 282: 50.0}, "repetition_penalty": 0.7},
    {"min_tokens": 4, "stop_token_ids": [7], "logit_bias": {7: 1.0}},
    {"logit_bias": dict.fromkeys(range(VOCAB), 0.5), "allowed_token_ids": list(range(VOCAB))},
]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("listed", [{"logprobs": 6}, {"logprob_token_ids": [200, 5, 282]}])
def test_every_rule_in_every_mode_in_one_batch(driver, listed):
    common = {"max_tokens": 10, "return_sampling_mask": True, "return_sample_logits": True}
    batch = [
        SamplingParams(seed=3, logprobs_mode=mode, **common, **listed, **rule)
        for rule in RULES
        for mode in LogprobsMode
    ]
    for params, result in zip(batch, driver.generate([PROMPT] * len(batch), batch), strict=True):
        choice, mode = result.outputs[0], params.logprobs_mode
        for i, (token, logits) in enumerate(
            zip(choice.token_ids, choice.sample_logits, strict=True)
        ):
            processed = reference.processed_logits(
                logits, params, PROMPT, choice.token_ids[:i], TOKENIZER_SIZE, [EOS]
            )
            order = reference.best_first(processed)
            mask = sorted(order) if params.temperature else order[:1]
            assert choice.sampling_mask[i].tolist() == mask
            assert token in mask
            drawn = reference.log_softmax(processed)[token] if params.temperature else 0
            close(choice.sampling_logprobs[i], drawn)

            row = processed if mode.processed else logits.astype(np.float64)
            row = reference.log_softmax(row) if mode.normalised else row
            ids = params.logprob_token_ids or reference.best_first(row)[:6]
            scores = choice.logprobs
            assert scores.top_token_ids[i].tolist() == ids + [-1] * (
                6 * bool(params.logprobs) - len(ids)
            )
            close(scores.top_logprobs[i, : len(ids)], row[ids])
            assert scores.top_ranks[i, : len(ids)].tolist() == [(row >= row[j]).sum() for j in ids]
            close(scores.logprobs[i], row[token])
            assert scores.ranks[i] == (row >= row[token]).sum()
        if mode is LogprobsMode.PROCESSED_LOGPROBS and params.temperature:
            assert_same(choice.logprobs.logprobs, choice.sampling_logprobs)


@pytest.mark.parametrize("mode", LogprobsMode)
@pytest.mark.parametrize("start", [0, 20])
def test_prompt_scores_follow_the_mode_and_are_never_processed(driver, mode, start):
    given = [[i, -1, 282] for i in range(len(PROMPT) - 1 - start)]
    params = SamplingParams(
        logprobs_mode=mode,
        prompt_logprobs=3,
        prompt_logprob_start=start,
        prompt_logprob_token_ids=given,
        return_prompt_logits=True,
        temperature=0.5,
        allowed_token_ids=[4],
    )
    (result,) = driver.generate([PROMPT], params)
    assert result.prompt_logits.shape == (len(PROMPT) - 1, VOCAB)
    scores = result.prompt_logprobs
    assert scores.token_ids.tolist() == PROMPT[start + 1 :]
    for i, logits in enumerate(result.prompt_logits[start:].astype(np.float64)):
        row = reference.log_softmax(logits) if mode.normalised else logits
        close(scores.logprobs[i], row[scores.token_ids[i]])
        assert scores.ranks[i] == (row >= row[scores.token_ids[i]]).sum()
        assert scores.top_token_ids[i].tolist() == reference.best_first(row)[:3]
        close(result.prompt_token_id_logprobs[i], [row[i], -np.inf, row[282]])


def test_a_one_token_prompt_has_empty_prompt_outputs(driver):
    (result,) = driver.generate([[4]], SamplingParams(prompt_logprobs=2, return_prompt_logits=True))
    assert result.prompt_logits.shape == (0, VOCAB)
    assert result.prompt_logprobs.top_logprobs.shape == (0, 2)


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits"])
def test_scoring_prompt_plus_completion_gives_the_bits_of_generation(driver, mode):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=4, logprobs_mode=mode)
    choice = driver.generate([PROMPT], params)[0].outputs[0]
    scoring = SamplingParams(
        max_tokens=1, prompt_logprobs=4, prompt_logprob_start=len(PROMPT) - 1, logprobs_mode=mode
    )
    (scored,) = driver.generate([PROMPT + choice.token_ids], scoring)
    assert_same(scored.prompt_logprobs, choice.logprobs)
    assert scored.num_cached_tokens == 32


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("with_masks", [False, True])
def test_replaying_a_rollout_gives_its_bits_in_one_step(driver, rule, with_masks):
    params = {"seed": 8, "max_tokens": 20, "ignore_eos": True, "return_sampling_mask": True} | rule
    params |= {"logprobs": 3, "logprobs_mode": "processed_logprobs"}
    rollout = driver.generate([PROMPT], params)[0].outputs[0]
    params |= {"seed": 9, "trace_decode_token_ids": rollout.token_ids}
    if with_masks:
        params |= {"trace_sampling_mask": rollout.sampling_mask, "top_k": 1}
    steps = driver.stats().steps
    replay = driver.generate([PROMPT], params)[0].outputs[0]
    assert driver.stats().steps - steps <= 2  # the rollout may have left one in flight
    assert replay.token_ids == rollout.token_ids
    assert replay.sampling_mask.tolist() == rollout.sampling_mask.tolist()
    assert_same(replay.logprobs, rollout.logprobs)
    assert_same(replay.sampling_logprobs, rollout.sampling_logprobs)


def test_a_traced_token_that_could_not_be_drawn_is_an_error_if_a_mask_is_wanted(driver):
    params = {"allowed_token_ids": [4, 5], "trace_decode_token_ids": [4, EOS, 5], "logprobs": 0}
    plain, masked = driver.generate([PROMPT] * 2, [params, params | {"return_sampling_mask": True}])
    assert (plain.outputs[0].token_ids, plain.outputs[0].finish_reason) == ([4, EOS, 5], "length")
    assert masked.outputs[0].token_ids == [4]
    assert "outside the sampling mask (at output token 1)" in masked.outputs[0].error


@pytest.mark.parametrize(
    "rule",
    [{}, {"temperature": 0.6, "top_k": 12}, {"temperature": 2.0, "top_p": 0.8}, {"min_p": 0.1}],
)
@pytest.mark.parametrize(("n", "max_tokens"), [(4000, 1), (40, 200)], ids=["seeds", "positions"])
def test_draws_follow_the_stated_distribution(tmp_path, rule, n, max_tokens):
    row = np.random.default_rng(0).normal(size=30).astype(np.float32)
    params = SamplingParams(seed=1, n=n, max_tokens=max_tokens, ignore_eos=True, **rule)
    (result,) = run(constant_checkpoint(tmp_path, row.tolist()), [[3]], params)
    counts = np.bincount([t for choice in result.outputs for t in choice.token_ids], minlength=30)
    chances = np.exp(reference.log_softmax(reference.processed_logits(row, params, [], [], 30, [])))
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], chances[chances > 0] * n * max_tokens).pvalue > 0.01


def test_a_choice_reports_the_seed_that_replays_it(driver):
    first, second = (r.outputs for r in driver.generate([PROMPT] * 2, SamplingParams(n=2)))
    assert first[0].seed != second[0].seed
    replay = driver.generate([PROMPT], SamplingParams(seed=first[1].seed))[0].outputs[0]
    assert replay.token_ids == first[1].token_ids


def test_a_mask_is_flat_ids_and_offsets_whether_it_travels_as_ids_or_as_a_bitmap(driver):
    narrow, wide = ({"top_k": k, "top_p": 0.9, "return_sampling_mask": True} for k in (5, 0))
    masks = [r.outputs[0].sampling_mask for r in driver.generate([PROMPT] * 2, [narrow, wide])]
    assert [mask.is_bitmap for mask in masks] == [False, True]
    for mask in masks:
        parts = np.split(mask.token_ids, mask.offsets[1:-1])
        assert [part.tolist() for part in parts] == mask.tolist()
        assert mask.token_ids.dtype == np.int32
