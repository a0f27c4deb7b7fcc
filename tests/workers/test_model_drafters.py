"""Drafts from the checkpoint's MTP layer, and from a second model."""

import itertools
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import Killer
from tests.hybrids import mtp_logits, oracle, tiny_hybrid
from tests.ranks import PLAINEST, run, threaded_driver
from tests.workers.oracle import PROMPT
from tokenshard import ConfigError, SamplingParams
from tokenshard.decoding.model_drafters import MTPDrafter
from tokenshard.layers.embedding import LMHead

GREEDY = SamplingParams(
    seed=0, temperature=0, max_tokens=30, ignore_eos=True, return_sample_logits=True
)
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("hybrid"))


def drafting_with(model, count=3):
    return {"method": "draft_model", "model": model, "num_speculative_tokens": count}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_layer_matches_its_reference_in_chunks_and_in_decode(family, tmp_path, monkeypatch):
    model, seen, argmax = tiny_hybrid(tmp_path, family), [], LMHead.argmax
    monkeypatch.setattr(
        LMHead, "argmax", lambda head, x: seen.append(head(x, None)[0]) or argmax(head, x)
    )
    settings = {
        "speculative_config": MTP | {"num_speculative_tokens": 1},
        "max_num_batched_tokens": 32,
    }
    with threaded_driver(model, async_scheduling=False, **settings) as driver:
        seen.clear()
        [result] = driver.generate([PROMPT], replace(GREEDY, max_tokens=6))
        assert driver.stats().accepted_draft_tokens == 0  # So each step has added one token.
    expected = mtp_logits(model, PROMPT + result.outputs[0].token_ids)[-6:]
    np.testing.assert_allclose(torch.stack(seen), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_the_recurrent_state_is_right_after_any_number_of_accepted_drafts(
    hybrid, monkeypatch, async_scheduling
):
    params = replace(GREEDY, max_tokens=60)
    expected = run(hybrid, [PROMPT], params, **PLAINEST)
    truth = torch.tensor(PROMPT + expected[0].outputs[0].token_ids + [0] * 4, dtype=torch.int32)
    rights, asked = itertools.cycle([0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3]), []

    def propose(drafter, step):
        drafts = truth[step.history.lengths[:, None] + torch.arange(3)]
        asked.append(right := next(rights))
        drafts[:, right:] = (drafts[:, right:] + 1) % 280
        return drafts, torch.full((len(drafts),), 3, dtype=torch.int32)

    monkeypatch.setattr(MTPDrafter, "propose", propose)
    with threaded_driver(
        hybrid, speculative_config=MTP, async_scheduling=async_scheduling
    ) as driver:
        assert_same(driver.generate([PROMPT], params), expected)
        assert driver.stats().accepted_draft_tokens >= sum(asked[1:17]) == 24


@pytest.mark.parametrize(
    "settings",
    [{}, {"tensor_parallel_size": 3, "max_num_batched_tokens": 13}, {"num_kv_blocks": 9}],
    ids=["plain", "split and chunked", "preempted"],
)
@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_model_that_drafts_for_itself_has_every_draft_accepted(tmp_path, kind, settings):
    """Any fault in the drafter's own state, after forks and cache hits too, would lose some."""
    # Every id must be one that can be drawn, or the best of them would sometimes be turned down.
    build = {
        "hybrid": tiny_hybrid,
        "window": partial(tiny_checkpoint, family="mistral", sliding_window=17),
    }
    model = build[kind](tmp_path, vocab_size=TOKENIZER_SIZE)
    prompts, params = [PROMPT, PROMPT[:48], PROMPT[:1], [*PROMPT, 5]], replace(GREEDY, n=2)
    with threaded_driver(model, speculative_config=drafting_with(model), **settings) as driver:
        results = driver.generate(prompts[:3], params) + driver.generate(prompts[3:], params)
        stats = driver.stats()
    assert stats.accepted_draft_tokens == stats.draft_tokens > 100
    assert_same(results, run(model, prompts, params, **PLAINEST))


def test_drafts_may_reach_past_max_model_len(checkpoint):
    params, settings = replace(GREEDY, max_tokens=None), {"max_model_len": 32}
    drafted = run(
        checkpoint,
        [PROMPT[:20]],
        params,
        speculative_config=drafting_with(checkpoint, 5),
        **settings,
    )
    assert_same(drafted, run(checkpoint, [PROMPT[:20]], params, **settings))


def test_draft_weights_outlast_sleep_and_an_update_that_lacks_them(hybrid, tmp_path):
    oracle(tiny_hybrid(tmp_path / "new", seed=1)).save_pretrained(saved := tmp_path / "saved")
    with threaded_driver(hybrid, speculative_config=MTP) as driver:
        driver.sleep(2)
        driver.update_weights(saved, version="default")
        driver.wake_up()
        assert_same(driver.generate([PROMPT], GREEDY), run(str(tmp_path / "new"), [PROMPT], GREEDY))
        assert driver.stats().draft_tokens > 0
    with pytest.raises(ConfigError, match="no MTP layer"):
        threaded_driver(str(saved), speculative_config=MTP)


def test_a_rank_that_dies_asleep_needs_no_folder_for_its_mtp_layer(hybrid, tmp_path):
    start, new = shutil.copytree(hybrid, tmp_path / "start"), tiny_hybrid(tmp_path / "new", seed=1)
    expected = run(new, [PROMPT], GREEDY)
    with threaded_driver(str(start), speculative_config=MTP) as driver:
        driver.update_weights(new, version="default")
        shutil.rmtree(tmp_path)
        driver.sleep(2)
        Killer(driver).kill()
        driver.wake_up()
        assert_same(driver.generate([PROMPT], GREEDY), expected)
        assert driver.stats().restarts == 1 and driver.stats().draft_tokens > 0


def test_a_draft_model_with_another_vocabulary_is_refused(checkpoint, tmp_path):
    wider = tiny_checkpoint(tmp_path / "wider", vocab_size=300)
    with pytest.raises(ConfigError, match="another vocabulary: 300 ids against the model's 283"):
        threaded_driver(checkpoint, speculative_config=drafting_with(wider))
    other, path = tiny_checkpoint(tmp_path / "other"), tmp_path / "other" / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="another vocabulary: its ids stand for other tokens"):
        threaded_driver(checkpoint, speculative_config=drafting_with(other))


@pytest.mark.parametrize(
    ("config", "drafts", "message"),
    [
        (MTP, 0, "no MTP layer"),
        (MTP, 2, "asks for 3 drafts, but num_speculative_tokens is 2"),
        ({"method": "eagle3", "num_speculative_tokens": 2}, 0, "one of ngram, mtp, draft_model"),
        ({"method": "ngram"}, 0, "needs num_speculative_tokens"),
        ({"method": "draft_model"}, 2, "needs a model"),
        (MTP | {"prompt_lookup_max": 3}, 0, "only method ngram"),
        (MTP | {"modle": "x"}, 0, "did you mean 'model'"),
    ],
)
def test_bad_settings_are_named(checkpoint, config, drafts, message):
    with pytest.raises(ConfigError, match=message):
        threaded_driver(checkpoint, speculative_config=config, num_speculative_tokens=drafts)
