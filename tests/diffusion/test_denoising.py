"""The model against transformers, and the loop against its float64 reference."""

from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from scipy.special import log_softmax

from tests.checkpoints import EOS, TOKENIZER_SIZE, VOCAB
from tests.compare import assert_same
from tests.diffusion import reference
from tests.diffusion.gemma import CANVAS, CONVERGING, WINDOW, random_gemma
from tests.invariants import assert_complete_and_consistent
from tests.ranks import PLAINEST, threaded_driver
from tokenshard import RequestOutput, SamplingParams
from tokenshard.api.params import LogprobsMode
from tokenshard.decoding.denoising import DenoisingSampler
from tokenshard.decoding.diffusion import judge_entropy
from tokenshard.protocol.diffusion import DenoisingOptions

FAVOURED = 70
PROMPT = list(range(10, 10 + 3 * WINDOW + 1))
PARAMS = SamplingParams(seed=1, max_tokens=3 * CANVAS, ignore_eos=True, return_sample_logits=True)


@pytest.fixture(scope="module")
def oracle():
    return random_gemma()


def choice_of(driver, prompt=PROMPT, **changes):
    return driver.generate([prompt], replace(PARAMS, **changes))[0].outputs[0]


def checked_canvases(oracle, driver, prompt=PROMPT, bias=0, **changes):
    """Run a request, hold each of its steps to the reference, and return the canvases."""
    spied, sample = [], DenoisingSampler._denoise

    def spy(self, logits, rows):
        spied.append(logits.clone())
        return sample(self, logits, rows)

    with mock.patch.object(DenoisingSampler, "_denoise", spy):
        choice = choice_of(driver, prompt, **changes)
    config, steps, tokens, canvases = driver.engine.model.setup.diffusion, iter(spied), [], []
    while len(tokens) < PARAMS.max_tokens:
        if canvases:
            next(steps)  # This step put the canvas before into the cache.
        canvases.append(
            reference.denoise(oracle, prompt + tokens, config, choice.seed, bias, steps)
        )
        tokens += canvases[-1].tokens
    assert next(steps, None) is None
    assert choice.token_ids == tokens
    assert_same(choice.sample_logits, torch.cat([canvas.logits for canvas in canvases]).numpy())
    return canvases


def test_steps_match_transformers_with_and_without_conditioning_and_past_the_window(gemma, oracle):
    with threaded_driver(gemma, diffusion_config={"max_denoising_steps": 2}, **PLAINEST) as driver:
        for prompt in [7], PROMPT:
            assert [canvas.steps for canvas in checked_canvases(oracle, driver, prompt)] == [2] * 3


def test_prompt_scores_are_those_of_the_causal_pass(plain, oracle):
    [result] = plain.generate([PROMPT], replace(PARAMS, max_tokens=1, return_prompt_logits=True))
    hidden = oracle.model.encoder(input_ids=torch.tensor([PROMPT])).last_hidden_state[0, :-1]
    logits = 30 * (oracle.lm_head(hidden) / 30).tanh()
    np.testing.assert_allclose(result.prompt_logits, logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "stability", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1))]
)
def test_the_loop_keeps_and_stops_as_its_reference_does(gemma, oracle, stability):
    options = CONVERGING["model_options"] | {"stability_threshold": stability}
    config = {"max_denoising_steps": 7, "model_options": options}
    bias = torch.zeros(VOCAB).index_fill(0, torch.tensor(FAVOURED), 5.5)
    with threaded_driver(gemma, diffusion_config=config, **PLAINEST) as driver:
        canvases = checked_canvases(oracle, driver)
        # A random model never repeats itself, unless one token is about to win everywhere.
        canvases += checked_canvases(oracle, driver, bias=bias, logit_bias={FAVOURED: 5.5})
    steps = [canvas.steps for canvas in canvases]
    assert stability < min(steps) < max(steps), steps


@pytest.mark.parametrize("bound", [0, 0.25, 1.75, 100])
def test_the_keep_rule_takes_the_bound_itself_and_breaks_ties_by_position(bound):
    entropy = torch.randint(0, 6, (40, 9), generator=torch.Generator().manual_seed(0)) / 8
    options = DenoisingOptions(entropy_bound=bound, confidence_threshold=0.25)
    kept, confident = judge_entropy(entropy, options)
    got = list(zip(kept.tolist(), confident.tolist(), strict=True))
    assert got == [reference.judge(canvas, options) for canvas in entropy.tolist()]


def test_the_four_modes_give_the_same_tokens_and_scores_that_follow_from_the_logits(plain, oracle):
    allowed, bias = list(range(3, 200, 2)), torch.full((VOCAB,), -torch.inf)
    bias[allowed], bias[5] = 0, 1.5
    constraints = {"allowed_token_ids": allowed, "logit_bias": {5: 1.5}}
    canvases = checked_canvases(oracle, plain, bias=bias, **constraints)
    tokens = [token for canvas in canvases for token in canvas.tokens]
    temperatures = [canvas.temperature for canvas in canvases]
    for mode in LogprobsMode:
        for listed in {"logprobs": 3}, {"logprob_token_ids": [5, 4]}:
            choice = choice_of(plain, logprobs_mode=mode, **constraints, **listed)
            assert choice.token_ids == tokens
            assert_same(choice.sample_logits, torch.cat([c.logits for c in canvases]).numpy())
            scores = choice.sample_logits.astype(np.float64)
            if mode.processed:
                scores = (scores + bias.numpy()) / np.repeat(temperatures, CANVAS)[:, None]
            scores = log_softmax(scores, axis=1) if mode.normalised else scores
            got, ids = choice.logprobs, np.array([5, 4]) + np.zeros((len(tokens), 1), int)
            ids = np.argsort(-scores, axis=1)[:, :3] if "logprobs" in listed else ids
            np.testing.assert_array_equal(got.top_token_ids, ids)
            close = {"rtol": 1e-5, "atol": 1e-4}
            np.testing.assert_allclose(
                got.top_logprobs, np.take_along_axis(scores, ids, 1), **close
            )
            np.testing.assert_allclose(got.logprobs, scores[range(len(tokens)), tokens], **close)


def test_a_stream_has_a_canvas_in_each_item_and_max_tokens_cuts_the_last(plain):
    params = replace(PARAMS, max_tokens=2 * CANVAS + 3, output_kind=1, logprobs=1)
    items = list(plain.submit(PROMPT, params))
    sizes = [len(item.outputs[0].token_ids) for item in items]
    assert all(size and size % CANVAS == 0 for size in sizes[:-1])  # A slow reader gets several.
    result = RequestOutput.join(items)
    assert_complete_and_consistent(
        result, replace(params, logprobs_mode=LogprobsMode.RAW_LOGPROBS), VOCAB
    )
    assert result.outputs[0].token_ids == choice_of(plain).token_ids[: params.max_tokens]
    assert result.outputs[0].finish_reason == "length"


def test_stops_cut_within_a_canvas(plain):
    letters = {"allowed_token_ids": list(range(66, 92))}
    whole = choice_of(plain, **letters)
    firsts = {whole.token_ids.index(token) for token in whole.token_ids}
    at = max(place for place in firsts if place % CANVAS < CANVAS - 1)
    for stop in {"stop": whole.text[at]}, {"stop_token_ids": [whole.token_ids[at]]}:
        cut = choice_of(plain, **letters, **stop)
        assert (cut.token_ids, cut.text) == (whole.token_ids[: at + 1], whole.text[:at])
        assert (cut.finish_reason, len(cut.sample_logits)) == ("stop", at + 1)


@pytest.mark.parametrize("min_tokens", [0, CANVAS + 3])
def test_the_end_token_cuts_a_canvas_as_soon_as_min_tokens_allows(plain, min_tokens):
    choice = choice_of(plain, ignore_eos=False, logit_bias={EOS: 100}, min_tokens=min_tokens)
    assert (choice.finish_reason, choice.token_ids[min_tokens:]) == ("stop", [EOS])


def test_ids_that_the_tokenizer_lacks_never_come(plain):
    assert max(choice_of(plain, logit_bias={TOKENIZER_SIZE: 100}).token_ids) < TOKENIZER_SIZE


def test_a_drawn_seed_replays_and_each_choice_has_its_own(plain):
    [result] = plain.generate([PROMPT], replace(PARAMS, seed=None, n=2))
    first, second = result.outputs
    assert first.token_ids != second.token_ids
    assert choice_of(plain, seed=second.seed).token_ids == second.token_ids
