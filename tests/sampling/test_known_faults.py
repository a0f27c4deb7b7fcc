"""Faults that other engines have had, each with the input that showed it.

Those that belong to one kernel are in tests/kernels, and those of ranks in tests/integration.
"""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import TOKENIZER_SIZE, constant_checkpoint, edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import PLAINEST, run, threaded_driver
from tokenshard import Driver, EngineConfig, InvalidRequestError, RequestOutput, SamplingParams
from tokenshard.formats import piecewise, replies, reply_json
from tokenshard.kernels import cpu
from tokenshard.kernels.sampling import Filters

MASKED = SamplingParams(seed=7, ignore_eos=True, return_sampling_mask=True)
FLAT = [0.0] * TOKENIZER_SIZE


@pytest.fixture
def on_row(tmp_path):
    """Runs requests on a model whose logits are always this row, and returns the choices."""

    def on_row(row, params, prompts=([9],), **settings):
        params = replace(params, allowed_token_ids=list(range(len(row))))
        results = run(constant_checkpoint(tmp_path, row), list(prompts), params, **settings)
        return [choice for result in results for choice in result.outputs]

    return on_row


@pytest.mark.parametrize("batch", [1, 8])
def test_top_k_breaks_ties_by_id_at_any_batch_size(on_row, batch):
    for choice in on_row([3, 2, 2, 2, 1], replace(MASKED, top_k=2, n=batch)):
        assert choice.sampling_mask.tolist() == [[0, 1]] * 16


def test_a_tiny_top_p_keeps_the_best_token(on_row):
    (choice,) = on_row([0, 1, 5], replace(MASKED, top_p=1e-8, max_tokens=1))
    assert (choice.token_ids, choice.sampling_mask.tolist()) == ([2], [[2]])


@pytest.mark.parametrize("temperature", [1e-4, 1e-40, 5e-324])
@pytest.mark.parametrize("mode", ["processed_logits", "processed_logprobs"])
def test_a_tiny_temperature_overflows_nothing(on_row, temperature, mode):
    params = replace(MASKED, temperature=temperature, logprobs=3, logprobs_mode=mode)
    (choice,) = on_row([10, 12, 11], params)
    assert choice.token_ids == [1] * 16
    assert choice.logprobs.top_token_ids[0].tolist() == [1, 2, 0]
    assert np.isfinite(choice.logprobs.top_logprobs).all()
    assert not choice.sampling_logprobs.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("size", [1, 2])
def test_a_row_that_is_not_finite_fails_alone_and_leaves_nothing_behind(tmp_path, value, size):
    model = tiny_checkpoint(tmp_path)
    edit_weights(model, lambda tensors: tensors["model.embed_tokens.weight"][66].fill_(value))
    good = replace(MASKED, logit_bias={66: -1e30})
    expected = run(model, [[5, 6], [7]], good)
    with threaded_driver(model, tensor_parallel_size=size, num_kv_blocks=8) as driver:
        before, bad, after = driver.generate([[5, 6], [5, 66] * 20, [7]], good)
        assert_same([before, after], expected)
        assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
        assert "NaN or infinity (at output token 0)" in bad.outputs[0].error
        (scored,) = driver.generate([[5, 6, 66, 7]], SamplingParams(n=2, prompt_logprobs=0))
        assert ["at prompt token 3" in choice.error for choice in scored.outputs] == [True, True]
        assert_same(driver.generate([[5, 6], [7]], good), expected)


def test_constraints_that_ban_everything_are_an_error(smollm):
    for params in (
        SamplingParams(allowed_token_ids=[253], bad_words=[" a"]),
        SamplingParams(allowed_token_ids=[2], min_tokens=1),
    ):
        with pytest.raises(InvalidRequestError, match="no token can be drawn"):
            smollm.generate("Hi", params)
    (result,) = smollm.generate("Hi", SamplingParams(allowed_token_ids=[421], bad_words=[" ha ha"]))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([421], "error")
    assert "no token to draw (at output token 1)" in result.outputs[0].error


def test_noise_reaches_tokens_as_rare_as_two_in_a_billion():
    """Id 0 at 0 and 49,151 ids at -20: a million draws should hit the tail about 101 times."""
    each = torch.arange(1000)
    bits = cpu.noise(each, each.repeat(1000), each.repeat_interleave(1000))
    # The token rises with the unsigned noise, so only the highest values can reach the tail.
    highest = bits[bits < 0].topk(300).values
    scores = torch.full((1, 49152), -20.0).index_fill(1, torch.tensor([0]), 0).expand(300, -1)
    one = torch.ones(300, dtype=torch.float64)
    tokens = cpu.draw(scores, Filters(one, 0 * one, (0 * one).long(), one), highest).tokens
    assert tokens[-1] == 0
    assert 70 <= (tokens > 0).sum() <= 135


def test_choices_have_consecutive_seeds(on_row):
    choices = on_row(FLAT, replace(MASKED, n=4))
    alone = [on_row(FLAT, replace(MASKED, seed=seed))[0].token_ids for seed in range(7, 11)]
    assert [choice.token_ids for choice in choices] == alone
    assert len({tuple(tokens) for tokens in alone}) == 4


def run_preempted(model, prompt, params, **settings):
    """The request's result, after an older request has taken its blocks away."""
    blocks = 1 + -(-len(prompt) // 16)
    older = SamplingParams(max_tokens=16 * blocks - 16, ignore_eos=True)
    with threaded_driver(model, num_kv_blocks=blocks, async_scheduling=False, **settings) as driver:
        result = driver.generate([[8] * 16, prompt], [older, params])[1]
        assert driver.stats().preemptions
    return result


@pytest.mark.parametrize("size", [1, 3])
def test_preemption_does_not_restart_the_random_stream(tmp_path, size):
    model, params = constant_checkpoint(tmp_path, FLAT), replace(MASKED, max_tokens=32)
    with threaded_driver(model, num_kv_blocks=3, tensor_parallel_size=size) as driver:
        result = driver.generate([[8] * 6, [9]], params)[1]
        assert driver.stats().preemptions
    assert_same(result, run(model, [[9]], params)[0])


def test_penalties_remember_the_output_from_before_a_preemption(tmp_path):
    params = SamplingParams(temperature=0, presence_penalty=2, max_tokens=2, ignore_eos=True)
    result = run_preempted(constant_checkpoint(tmp_path, [2, 1]), [9], params)
    assert result.outputs[0].token_ids == [0, 1]


def test_tp_3_gives_the_same_bits_ten_times(checkpoint):
    params = replace(MASKED, logprobs=5, max_tokens=4)
    with threaded_driver(checkpoint, tensor_parallel_size=3) as driver:
        runs = [driver.generate(["one", "two words", "and three more"], params) for _ in range(10)]
    for again in runs[1:]:
        assert_same(again, runs[0])


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_request_with_penalties_joins_an_async_batch_that_has_none(checkpoint, drafts):
    plain = replace(MASKED, temperature=0.3)
    penalised, plans, late = replace(plain, frequency_penalty=1), [], []

    def on_launch(plan):
        plans.append(plan)
        if len(plans) == 3:
            late.append(driver.submit([4, 5], penalised))

    with threaded_driver(checkpoint, on_launch, num_speculative_tokens=drafts) as driver:
        results = [*driver.generate([[6, 7]], plain), late[0].result()]
    assert len(plans[3].chunks) == 2
    assert_same(results, run(checkpoint, [[6, 7], [4, 5]], [plain, penalised], **PLAINEST))


def test_a_reused_slot_keeps_no_allow_list(checkpoint):
    forced = replace(MASKED, allowed_token_ids=[13])
    batch = [replace(MASKED, max_tokens=2), forced, MASKED, MASKED]
    results = run(checkpoint, [[4], [5], [6], [7]], batch, max_num_seqs=2)
    assert_same(results, run(checkpoint, [[4], [5], [6], [7]], batch, **PLAINEST))


@pytest.mark.parametrize("length", [17, 33])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_prompt_outputs_are_whole_when_the_last_chunk_is_one_token(
    checkpoint, length, asynchronous
):
    prompt, params = (
        list(range(length)),
        replace(MASKED, prompt_logprobs=2, return_prompt_logits=True),
    )
    (whole,) = run(checkpoint, [prompt], params)
    assert len(whole.prompt_logprobs) == len(whole.prompt_logits) == length - 1
    chunked = run(
        checkpoint, [prompt], params, max_num_batched_tokens=16, async_scheduling=asynchronous
    )
    assert_same(chunked[0], whole)


def test_prompt_scores_survive_a_preemption_between_chunks(checkpoint):
    prompt, params = list(range(33)), replace(MASKED, prompt_logprobs=2)
    result = run_preempted(checkpoint, prompt, params, max_num_batched_tokens=32)
    assert_same(result, run(checkpoint, [prompt], params)[0])


def test_prompt_scores_are_the_same_with_a_warm_cache(driver):
    cold, warm = (
        driver.generate([range(100, 140)], replace(MASKED, prompt_logprobs=0)) for _ in "12"
    )
    assert_same(cold, warm)
    assert (warm[0].prompt_logprobs.logprobs < 0).all()


def test_masked_scores_make_strict_json(driver):
    processed = replace(MASKED, top_k=1, max_tokens=1, logprobs_mode="processed_logprobs")
    batch = [replace(processed, logprobs=5), replace(processed, logprob_token_ids=[282])]
    tops = []
    for result in driver.generate([[4]] * 2, batch):
        document = reply_json.document(replies.reply("a", result, None, False), {})
        text = b"".join(piecewise.json_pieces(document))
        reply = json.loads(text, parse_constant=pytest.fail)
        tops.append(
            [e["logprob"] for e in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
        )
    assert tops == [[0.0], [-9999.0]]


@pytest.mark.parametrize("requests", [1, 4])
def test_the_gather_keeps_every_output_when_ranks_own_little_or_nothing(checkpoint, requests):
    params = replace(
        MASKED,
        top_k=5,
        logprobs=2,
        prompt_logprobs=1,
        return_sample_logits=True,
        return_prompt_logits=True,
    )
    prompts = [[10 + i, 20, 30] for i in range(requests)]
    results = run(checkpoint, prompts, params, tensor_parallel_size=3)
    assert_same(results, run(checkpoint, prompts, params, **PLAINEST))
    assert all(result.outputs[0].sampling_mask.sizes.tolist() == [5] * 16 for result in results)


def test_the_mask_is_the_set_that_is_drawn_from(on_row):
    params = replace(MASKED, top_k=3, top_p=0.7, n=100, max_tokens=100, logprobs=5)
    choices = on_row([3, 2, 2, 2, 1], replace(params, logprobs_mode="processed_logprobs"))
    assert {token for choice in choices for token in choice.token_ids} == {0, 1}
    assert {tuple(mask) for choice in choices for mask in choice.sampling_mask.tolist()} == {(0, 1)}
    np.testing.assert_allclose(np.exp(choices[0].logprobs.top_logprobs).sum(axis=1), 1, rtol=1e-6)


def test_deltas_repeat_nothing_after_one_choice_has_ended(driver):
    params = replace(MASKED, n=2, logprobs=2, prompt_logprobs=1, output_kind=1, max_tokens=200)
    first, second = (choice.token_ids for choice in driver.generate([[4, 5]], params)[0].outputs)
    params = replace(params, stop_token_ids=[next(t for t in first if t not in second)])
    deltas = list(driver.submit([4, 5], params))
    assert [delta.prompt_logprobs is not None for delta in deltas] == [True] + [False] * (
        len(deltas) - 1
    )
    assert_same(RequestOutput.join(deltas), driver.generate([[4, 5]], params)[0])


def test_speculation_leaves_raw_scores_raw(tmp_path):
    params = replace(MASKED, temperature=0.5, logprobs=3, repetition_penalty=1.01, max_tokens=40)
    with threaded_driver(
        constant_checkpoint(tmp_path, [2, 1, 0]), num_speculative_tokens=3
    ) as driver:
        scores = driver.generate([[9]], params)[0].outputs[0].logprobs
        assert driver.stats().accepted_draft_tokens
    np.testing.assert_allclose(scores.top_logprobs, [[-0.408, -1.408, -2.408]] * 40, atol=1e-3)


def test_drafts_do_not_skew_the_distribution(tmp_path):
    model = constant_checkpoint(tmp_path, np.log([0.1, 0.6, 0.3]).tolist())
    params = SamplingParams(seed=0, n=250, max_tokens=160, ignore_eos=True, detokenize=False)
    with Driver(EngineConfig(model, executor="inline", num_speculative_tokens=2)) as driver:
        (result,) = driver.generate([[0] * 8], params)
        assert 0.1 < driver.stats().acceptance_rate < 0.9
    counts = np.bincount([token for choice in result.outputs for token in choice.token_ids])
    np.testing.assert_allclose(counts / 40_000, [0.1, 0.6, 0.3], atol=0.01)
