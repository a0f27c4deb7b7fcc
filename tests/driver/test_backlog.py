"""Records of a request that is not streamed wait in the backlog, which must never show."""

import itertools

import pytest
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import eventually, in_background
from tests.ranks import threaded_driver
from tokenshard import RequestOutputKind, SamplingParams
from tokenshard.driver.requests.choice import Choice
from tokenshard.scheduler import backlog

PROMPT = list(range(10, 30))
PARAMS = SamplingParams(
    seed=1, max_tokens=150, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
)


@pytest.fixture(autouse=True)
def even_in_small_batches(monkeypatch):
    monkeypatch.setattr(backlog, "_MIN_SEQUENCES", 1)


@pytest.fixture
def one_by_one(monkeypatch):
    """The tokens that were handed to their choice in the step that drew them."""
    taken, extend = [], Choice.extend

    def noting(choice, tokens, version):
        taken.extend(tokens)
        return extend(choice, tokens, version)

    monkeypatch.setattr(Choice, "extend", noting)
    return taken


def streamed(driver, batch):
    batch = [replace(params, output_kind=RequestOutputKind.DELTA) for params in batch]
    return [handle.result().outputs for handle in [driver.submit(PROMPT, p) for p in batch]]


def test_records_of_any_format_wait_and_arrive_unchanged(checkpoint, one_by_one):
    with threaded_driver(checkpoint, num_kv_blocks=32) as driver:
        [[plain]] = streamed(driver, [PARAMS])
        batch = [
            replace(PARAMS, n=2),
            replace(PARAMS, stop_token_ids=[plain.token_ids[40]]),
            replace(PARAMS, top_k=5, top_p=0.7, logprobs=3, return_sampling_mask=True),
            replace(PARAMS, top_p=0.05, return_sampling_mask=True, prompt_logprobs=1),
        ]
        expected = streamed(driver, batch)
        before = driver.stats()
        one_by_one.clear()
        results = [result.outputs for result in driver.generate([PROMPT] * 4, batch)]
        after = driver.stats()
    assert_same(results, expected)
    tokens = sum(len(choice.token_ids) for outputs in results for choice in outputs)
    assert after.generated_tokens - before.generated_tokens == tokens > 8 * len(one_by_one)
    assert after.preemptions > before.preemptions


def test_an_abort_keeps_and_caches_the_tokens_that_were_waiting(checkpoint):
    steps = itertools.count(1)
    with threaded_driver(
        checkpoint, lambda _: next(steps) == 30 and driver.abort(), async_scheduling=False
    ) as driver:
        [aborted] = driver.generate(PROMPT, PARAMS)[0].outputs
        [again] = driver.generate(PROMPT + aborted.token_ids, replace(PARAMS, max_tokens=1))
        [whole] = driver.generate(PROMPT, replace(PARAMS, max_tokens=30))[0].outputs
    assert (aborted.token_ids, again.num_cached_tokens) == (whole.token_ids, 48)


def test_a_sliding_window_releases_its_blocks_in_time(tmp_path, one_by_one):
    model = tiny_checkpoint(tmp_path, "mistral", sliding_window=16)
    with threaded_driver(model, num_kv_blocks=4) as driver:
        driver.generate(PROMPT, PARAMS)
        assert driver.stats().preemptions == 0
    assert len(one_by_one) <= 2 * 10  # In each of ten blocks, one fills and one leaves the window.


def test_tokens_that_were_waiting_keep_the_version_that_made_them(checkpoint):
    steps, renamed = itertools.count(1), []

    def rename_after_30_steps(_):
        if next(steps) == 30:
            renamed.append(in_background(driver.engine.updates.rename, "next"))
            eventually(lambda: not driver.engine._inbox._posted.empty())

    with threaded_driver(checkpoint, rename_after_30_steps, async_scheduling=False) as driver:
        [choice] = driver.generate(PROMPT, PARAMS)[0].outputs
    spans = [(span.version, span.start, span.end) for span in choice.weight_versions]
    assert spans == [("default", 0, 30), ("next", 30, 150)]
