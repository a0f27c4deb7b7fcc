"""The turns of an episode in one row, and the manual's recipes."""

import re
from pathlib import Path

import pytest
import torch

from tests.checkpoints import oracle, tiny_checkpoint
from tests.driver.faults import Stepper
from tests.mixtures import reference_run, tiny_mixture
from tests.ranks import threaded_driver
from tests.training.exact_runs import differing, replayed
from tests.training.test_rollouts import EVERY_EDIT, PROMPT, ROLLOUT
from tokenshard import SamplingParams
from tokenshard.training import make_exact, pad_rollouts

TURN = ROLLOUT | {"n": 1, "max_tokens": 6}
TOOL_RESULTS = [[5, 5, 7], [], [9]]  # Two turns may also follow each other directly.


def play(driver, each_turn, prompt=PROMPT):
    turns = []
    for params, tool_result in zip(each_turn, TOOL_RESULTS, strict=False):
        turns += driver.generate([prompt], params)
        prompt = prompt + turns[-1].outputs[0].token_ids + tool_result
    return turns


def test_turns_share_a_row_and_tool_results_are_left_out_of_the_loss(driver):
    turns = play(driver, [TURN] * 3)
    batch = pad_rollouts([*driver.generate([[4]], ROLLOUT), turns])
    assert batch.groups.tolist() == [0, 0, 1]
    assert batch.input_ids[2].tolist() == turns[2].prompt_token_ids + turns[2].outputs[0].token_ids
    assert batch.turns[2].tolist() == [-1] * 4 + [1] * 6 + [-1] * 3 + [2] * 6 + [3] * 6
    assert torch.equal(batch.completion_mask, batch.turns >= 0)
    drawn = [value for turn in turns for value in turn.outputs[0].sampling_logprobs.tolist()]
    assert batch.sampling_logprobs[2, batch.completion_mask[2]].tolist() == drawn


def test_a_turn_that_does_not_extend_the_last_begins_a_row(driver, checkpoint):
    first = play(driver, [TURN] * 2)
    tokens = first[1].prompt_token_ids + first[1].outputs[0].token_ids
    changed = play(driver, [TURN] * 2, [*tokens[:5], 11, *tokens[6:], 3])
    shortened = play(driver, [TURN], changed[1].prompt_token_ids)
    batch = pad_rollouts([first + changed + shortened, first[:1], first[1:]])
    assert batch.groups.tolist() == [0, 0, 0, 1, 2]
    assert batch.completion_mask.sum(1).tolist() == [12, 12, 6, 6, 6]
    found = replayed(oracle(checkpoint), batch)
    torch.testing.assert_close(found, batch.sampling_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("masks", [True, False])
def test_each_turn_has_its_own_settings_and_its_own_prompt(driver, checkpoint, masks):
    unmasked = {"seed": 2, "max_tokens": 6, "logprobs": 0, "logprobs_mode": "processed_logprobs"}
    likely = {"logit_bias": dict.fromkeys(range(3, 9), 9.0)}  # so that later turns repeat ids
    each = [EVERY_EDIT | likely, {"temperature": 0.6, "frequency_penalty": 1.1} | likely]
    each += [{"presence_penalty": 0.9, "logit_bias": dict.fromkeys(range(4, 8), 12.0)}]
    each = [(TURN if masks else unmasked) | own for own in each]
    batch = pad_rollouts([play(driver, each), play(driver, each[::-1], PROMPT[:2])])
    expected = batch.sampling_logprobs if masks else batch.logprobs
    if masks:
        found = replayed(oracle(checkpoint), batch)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert differing(batch.logprobs_under(make_exact(oracle(checkpoint), "float32")), expected) == 0


@pytest.mark.parametrize("start", [0, 9])
def test_the_routed_experts_of_the_turns_cover_the_row(tmp_path, start):
    with threaded_driver(tiny_mixture(tmp_path), enable_return_routed_experts=True) as driver:
        batch = pad_rollouts([play(driver, [TURN, TURN | {"routed_experts_prompt_start": start}])])
    _, expected = reference_run(oracle(tmp_path), batch.input_ids[0, :-1].tolist())
    assert torch.equal(batch.routed_experts[0, :-1].sort().values, expected.int().sort().values)
    assert (batch.routed_experts[0, -1] == -1).all()


def test_tokens_on_kept_state_are_marked(checkpoint):
    with Stepper(checkpoint) as (driver, advance):
        handle = driver.submit(PROMPT, TURN)
        advance(2)
        driver.update_weights(checkpoint)
        driver.resume()
        first = handle.result()
        second = play(driver, [TURN], PROMPT + first.outputs[0].token_ids)
    assert pad_rollouts([[first, *second]]).stale_mask[0].nonzero()[:, 0].tolist() == [6, 7, 8, 9]


def test_what_is_no_episode_is_refused(driver):
    (two_choices,) = driver.generate([PROMPT], ROLLOUT)
    for episode, message in [
        ([], "episode 0 has no turns"),
        ([two_choices] * 2, "exactly one choice"),
        ([[two_choices]], "expected a result or a reply, got a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            pad_rollouts([episode])


def run_recipe(heading, **names):
    page = (Path(__file__).parents[2] / "docs" / "rl.md").read_text()
    code = re.search(rf"# {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    names |= {"torch": torch, "pad_rollouts": pad_rollouts, "SamplingParams": SamplingParams}
    exec(code, names)
    return names


def test_the_manuals_episode(driver):
    results = iter([[5, 7], None])
    names = {"driver": driver, "ids": PROMPT, "params": TURN, "run_tools": lambda _: next(results)}
    batch = run_recipe("Episodes", **names)["batch"]
    assert batch.completion_mask.tolist() == [[False] * 4 + [True] * 6 + [False] * 2 + [True] * 6]


def test_the_manuals_distillation(driver, checkpoint, tmp_path):
    params = {"n": 2, "seed": 1, "max_tokens": 5, "logprobs": 0}
    batch = pad_rollouts(driver.generate([PROMPT, PROMPT[:1]], params))
    with threaded_driver(tiny_checkpoint(tmp_path, seed=1)) as teacher:
        found = run_recipe("On-policy distillation", teacher=teacher, batch=batch)["advantages"]

    def scores(folder):
        logprobs = oracle(folder)(batch.input_ids).logits[:, :-1].log_softmax(2)
        return logprobs.gather(2, batch.input_ids[:, 1:, None])[batch.completion_mask[:, 1:], 0]

    expected = scores(tmp_path) - scores(checkpoint)
    torch.testing.assert_close(found[batch.completion_mask], expected, atol=2e-4, rtol=0)


def test_the_manuals_asynchronous_update(checkpoint):
    with Stepper(checkpoint) as (driver, advance):
        handle = driver.submit(PROMPT, TURN)
        advance(2)
        run_recipe("Asynchronous RL", driver=driver, policy=oracle(checkpoint))
        assert [span.stale for span in handle.result().outputs[0].weight_versions] == [False, True]
