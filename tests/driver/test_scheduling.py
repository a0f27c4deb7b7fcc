import pytest
from msgspec.structs import replace

from tests.checkpoints import EOS, constant_checkpoint
from tests.compare import assert_same
from tests.ranks import PLAINEST, run, threaded_driver
from tokenshard import SamplingParams
from tokenshard.scheduler.cache.block_pool import BlockPool

PARAMS = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, logprobs=1)
PROMPT = list(range(10, 50))


@pytest.mark.parametrize("length", [32, 40])
@pytest.mark.parametrize("max_tokens", [1, 5])
@pytest.mark.parametrize("caching", [False, True])
def test_n_samples_prefill_their_prompt_once(checkpoint, length, max_tokens, caching):
    settings = {"enable_prefix_caching": caching, "max_num_batched_tokens": 24}
    with threaded_driver(checkpoint, **settings) as driver:
        driver.generate([PROMPT[:length]], replace(PARAMS, n=6, max_tokens=max_tokens))
        assert driver.stats().prefill_tokens == length


def test_identical_prompts_that_arrive_together_prefill_once(checkpoint):
    batch = [replace(PARAMS, seed=seed) for seed in range(8)]
    prompts = [PROMPT, PROMPT[1:]] * 4
    with threaded_driver(checkpoint) as driver:
        results = driver.generate(prompts, batch)
        assert driver.stats().prefill_tokens == 40 + 39
    assert [result.num_cached_tokens for result in results] == [0, 0] + [40, 39] * 3
    assert_same(results, run(checkpoint, prompts, batch, **PLAINEST))


def test_an_identical_prompt_one_step_late_waits_for_the_cache(checkpoint):
    late = []
    with threaded_driver(
        checkpoint, lambda _: late or late.append(driver.submit(PROMPT))
    ) as driver:
        driver.generate([PROMPT], PARAMS)
        assert late[0].result().num_cached_tokens == 32


def test_the_prefix_cache_is_shared_only_within_a_salt(checkpoint):
    def cached(tokens, salt=None, **params):
        prompt = {"token_ids": tokens, "cache_salt": salt}
        return driver.generate(prompt, replace(PARAMS, **params))[0].num_cached_tokens

    with threaded_driver(checkpoint) as driver:
        assert [cached(PROMPT), cached(PROMPT), cached([*PROMPT[:20], 1])] == [0, 32, 16]
        assert [cached(PROMPT, "a"), cached(PROMPT, "a"), cached(PROMPT, "None")] == [0, 32, 0]
        assert cached(PROMPT[:32]) == 16  # the last token must run, for its logits
        assert cached(PROMPT, skip_reading_prefix_cache=True) == 0
        assert cached(PROMPT, prompt_logprobs=0, prompt_logprob_start=20) == 16
        twins = driver.generate([{"token_ids": PROMPT, "cache_salt": s} for s in "xy"], PARAMS)
        assert [twin.num_cached_tokens for twin in twins] == [0, 0]
    with threaded_driver(checkpoint, enable_prefix_caching=False) as driver:
        assert [cached(PROMPT), cached(PROMPT)] == [0, 0]


def test_steps_keep_to_their_limits_and_requests_join_a_running_batch(checkpoint):
    plans = []
    batch = [replace(PARAMS, max_tokens=count) for count in (30, 2, 2, 2)]
    with threaded_driver(checkpoint, plans.append, max_num_batched_tokens=24, max_num_seqs=2) as d:
        d.generate([PROMPT[i:] for i in range(4)], batch)
    assert max(sum(chunk.rows for chunk in plan.chunks) for plan in plans) == 24
    assert max(len(plan.chunks) for plan in plans) == 2
    assert [len(plan.chunks) for plan in plans if plan.joins] == [1, 2, 2, 2]


@pytest.mark.parametrize(("asynchronous", "ahead"), [(True, 1), (False, 0)])
def test_async_scheduling_plans_a_step_before_it_has_seen_the_last(checkpoint, asynchronous, ahead):
    seen = []
    hook = lambda plan: seen.append(driver.stats().steps)  # noqa: E731
    with threaded_driver(checkpoint, hook, async_scheduling=asynchronous) as driver:
        driver.generate([PROMPT], PARAMS)
    assert seen == [max(0, step - ahead) for step in range(5)]


def test_accepted_drafts_save_steps_and_are_counted(tmp_path):
    model = constant_checkpoint(tmp_path, [0, 0, 0, 9])
    with threaded_driver(model, num_speculative_tokens=4) as driver:
        (result,) = driver.generate([[3, 3]], replace(PARAMS, temperature=0, max_tokens=41))
        stats = driver.stats()
    assert result.outputs[0].token_ids == [3] * 41
    assert (stats.steps, stats.draft_tokens, stats.acceptance_rate) == (9, 32, 1.0)


@pytest.mark.parametrize("drafts", [0, 5])
def test_a_sequence_may_fill_the_context_and_the_cache_exactly(checkpoint, drafts):
    params = replace(PARAMS, max_tokens=None, allowed_token_ids=[7])
    (result,) = run(
        checkpoint,
        [PROMPT],
        params,
        max_model_len=49,
        num_kv_blocks=3,
        num_speculative_tokens=drafts,
    )
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (9, "length")


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"allowed_token_ids": [EOS]}, (1, "stop", None)),
        ({"allowed_token_ids": [EOS], "stop_token_ids": [EOS]}, (1, "stop", None)),
        ({"allowed_token_ids": [EOS], "ignore_eos": True}, (16, "length", None)),
        ({"allowed_token_ids": [9], "stop_token_ids": [9], "ignore_eos": True}, (1, "stop", 9)),
        ({"allowed_token_ids": [9], "stop_token_ids": [9], "max_tokens": 1}, (1, "stop", 9)),
        ({"logit_bias": {EOS: 100}, "min_tokens": 3}, (4, "stop", None)),
    ],
)
def test_what_ends_a_choice(driver, params, expected):
    choice = driver.generate([PROMPT], params)[0].outputs[0]
    assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == expected


def test_the_pool_evicts_the_oldest_unused_prefix_from_its_tail():
    pool = BlockPool(4)
    older, newer = pool.allocate(2), pool.allocate(2)
    for block, name in zip(older + newer, (b"a", b"b", b"c", b"d"), strict=True):
        pool.cache(block, name)
    pool.release(older)
    pool.release(newer)
    assert pool.allocate(1) == older[1:]
    assert (pool.cached, pool.free) == ({b"a": older[0], b"c": newer[0], b"d": newer[1]}, 3)


def test_a_lower_priority_starts_sooner(checkpoint):
    joined = []
    batch = [replace(PARAMS, seed=seed, priority=p) for seed, p in enumerate([1, 0, -5, 0, 1])]
    with threaded_driver(checkpoint, lambda plan: joined.extend(plan.joins), **PLAINEST) as driver:
        driver.generate([[5 + index] for index in range(5)], batch)
    assert [join.seed for join in joined] == [2, 1, 3, 0, 4]


def test_a_lower_priority_is_preempted_later_even_if_it_came_last(checkpoint):
    joined, late, long = [], [], replace(PARAMS, max_tokens=50)

    def on_launch(plan):
        joined.extend(join.seed for join in plan.joins)
        late[:] = late or [driver.submit([7], replace(long, seed=2, priority=-1))]

    with threaded_driver(checkpoint, on_launch, num_kv_blocks=6, block_size=16) as driver:
        [first] = driver.generate([[5]], long)
        second = late[0].result()
    assert joined == [1, 2, 1]
    alone = run(checkpoint, [[5], [7]], [long, replace(long, seed=2)], **PLAINEST)
    assert_same([first, second], alone)
