"""Records of a request that is not streamed wait in the core, which must never show."""

import itertools

import pytest
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.composition import MODELS
from tests.driver.faults import eventually, in_background
from tests.ranks import PLAINEST, run, threaded_driver
from tokenshard import RequestOutputKind, SamplingParams
from tokenshard.driver.requests.choice import Choice

PROMPT = list(range(10, 30))
PARAMS = SamplingParams(
    seed=1, max_tokens=150, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
)


@pytest.fixture
def reports(monkeypatch):
    """How many tokens each of the core's reports had for a choice."""
    sizes, append = [], Choice.append

    def noting(choice, output, version):
        sizes.append(len(output.tokens))
        append(choice, output, version)

    monkeypatch.setattr(Choice, "append", noting)
    return sizes


def streamed(driver, batch):
    batch = [replace(params, output_kind=RequestOutputKind.DELTA) for params in batch]
    return [handle.result().outputs for handle in [driver.submit(PROMPT, p) for p in batch]]


@pytest.fixture(params=[1, 8], ids=["few", "many"])
def copies(request):
    """From eight sequences on, the records of a step are kept by slot, all at once."""
    return request.param


def test_records_of_any_format_wait_and_arrive_unchanged(checkpoint, reports, copies):
    with threaded_driver(checkpoint, num_kv_blocks=32 * copies) as driver:
        [[plain]] = streamed(driver, [PARAMS])
        batch = [
            replace(PARAMS, n=2),
            replace(PARAMS, stop_token_ids=[plain.token_ids[40]]),
            replace(PARAMS, top_k=5, top_p=0.7, logprobs=3, return_sampling_mask=True),
            replace(PARAMS, top_p=0.05, return_sampling_mask=True, prompt_logprobs=1),
        ]
        batch = [replace(params, seed=1 + 2 * copy) for copy in range(copies) for params in batch]
        expected = streamed(driver, batch)
        before = driver.stats()
        reports.clear()
        results = [result.outputs for result in driver.generate([PROMPT] * len(batch), batch)]
        after = driver.stats()
    assert_same(results, expected)
    tokens = sum(len(choice.token_ids) for outputs in results for choice in outputs)
    assert after.generated_tokens - before.generated_tokens == tokens > 8 * len(reports)
    assert after.preemptions > before.preemptions


def test_an_abort_keeps_and_caches_the_tokens_that_were_waiting(checkpoint, copies):
    steps = itertools.count(1)
    with threaded_driver(
        checkpoint, lambda _: next(steps) == 30 and driver.abort(), async_scheduling=False
    ) as driver:
        aborted = driver.generate(PROMPT, replace(PARAMS, n=copies))[0].outputs[0]
        [again] = driver.generate(PROMPT + aborted.token_ids, replace(PARAMS, max_tokens=1))
        [whole] = driver.generate(PROMPT, replace(PARAMS, max_tokens=30))[0].outputs
    assert (aborted.token_ids, again.num_cached_tokens) == (whole.token_ids, 48)


def test_a_sliding_window_releases_its_blocks_in_time(tmp_path, reports, copies):
    model = tiny_checkpoint(tmp_path, "mistral", sliding_window=16)
    with threaded_driver(model, num_kv_blocks=4 * copies) as driver:
        driver.generate(PROMPT, replace(PARAMS, n=copies))
        assert driver.stats().preemptions == 0
    assert (sum(reports), len(reports), max(reports)) == (150 * copies, 3 * copies, 127)


def test_tokens_that_were_waiting_keep_the_version_that_made_them(checkpoint, copies):
    steps, renamed = itertools.count(1), []

    def rename_after_30_steps(_):
        if next(steps) == 30:
            renamed.append(in_background(driver.engine.updates.rename, "next"))
            eventually(lambda: not driver.engine._inbox._posted.empty())

    with threaded_driver(checkpoint, rename_after_30_steps, async_scheduling=False) as driver:
        choice = driver.generate(PROMPT, replace(PARAMS, n=copies))[0].outputs[-1]
    spans = [(span.version, span.start, span.end) for span in choice.weight_versions]
    assert spans == [("default", 0, 30), ("next", 30, 150)]


def test_sequences_that_begin_together_are_not_all_reported_in_one_step(driver, reports):
    driver.generate(PROMPT, replace(PARAMS, n=4, max_tokens=140))
    assert reports[:4] == [1] * 4 and len(set(reports[4:8])) == 4


@pytest.mark.parametrize(
    "asked", [{"output_kind": RequestOutputKind.DELTA}, {"stop": ["no such text"]}], ids=str
)
def test_streams_and_stop_strings_get_each_token_at_once(driver, reports, asked):
    driver.submit(PROMPT, replace(PARAMS, max_tokens=9, **asked)).result()
    assert reports == [1] * 9


def test_wide_records_are_reported_sooner(driver, reports):
    params = replace(PARAMS, return_sample_logits=True, logprobs=-1)
    with threaded_driver(driver.config.model, max_logprobs=-1) as wide:
        [choice] = wide.generate(PROMPT, params)[0].outputs
    row_bytes = 4 * choice.sample_logits[0].nbytes  # Each id also has its id, score and rank.
    assert max(reports) < 127 and max(reports) * row_bytes <= 2**18


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("ending", ["stop string", "max_output_bytes"])
def test_an_ending_that_the_core_learns_late_cuts_every_output_alike(tmp_path, replicas, ending):
    model = MODELS["experts"](tmp_path)
    params = replace(PARAMS, top_p=0.9, logprobs=1, return_sampling_mask=True, ignore_eos=False)
    params = replace(params, logit_bias={1: -100}, return_sample_logits=True)
    settings = {"enable_return_routed_experts": True}
    [whole] = run(model, PROMPT, params, **settings)[0].outputs
    if ending == "stop string":
        params = replace(params, stop=[whole.text[40:44]])
    else:
        settings["max_output_bytes"] = 150 * (whole.sample_logits[0].nbytes + 36) + 2000
    with threaded_driver(model, **settings | PLAINEST) as plain:
        [[at_once]] = streamed(plain, [params])
    drafter = {"method": "draft_model", "model": model}  # A step then gives six tokens.
    late = {"speculative_config": drafter, "num_speculative_tokens": 5}
    [cut] = run(model, PROMPT, params, data_parallel_size=replicas, **settings | late)[0].outputs

    count = len(cut.token_ids)
    assert 1 < count < 150 and cut.weight_versions[-1].end == count
    assert cut.finish_reason == ("stop" if ending == "stop string" else "error")
    assert_same(cut, at_once)
    assert_same(cut.sample_logits, whole.sample_logits[:count])
    assert_same(cut.routed_experts, whole.routed_experts[: len(PROMPT) + count - 1])
    assert cut.sampling_mask.tolist() == whole.sampling_mask.tolist()[:count]


def test_no_choice_of_a_trace_is_reported_before_its_prompt_is_scored(tmp_path):
    """The first choice scores the prompt. The others could reuse more of the cache, and pass it."""
    prompt = list(range(10, 62))
    params = replace(PARAMS, n=3, prompt_logprobs=1, trace_decode_token_ids=[5, 6])
    model = MODELS["hybrid"](tmp_path)
    with threaded_driver(model) as driver:
        for _ in range(2):
            driver.generate(prompt, replace(PARAMS, max_tokens=1))
        assert_same(driver.generate(prompt, params), run(model, prompt, params, **PLAINEST))
