"""Qwen3.5: against transformers, and its recurrent state under every feature."""

import pytest
from msgspec.structs import replace

from tests.compare import assert_same
from tests.hybrids import oracle, tiny_hybrid
from tests.ranks import PLAINEST, run, threaded_driver
from tests.workers.oracle import PROMPT
from tokenshard import EngineConfig, SamplingParams
from tokenshard.api.errors import WorkerError
from tokenshard.protocol.states import Paged, PerSequence, pool_sizes

PARAMS = SamplingParams(seed=3, max_tokens=9, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_hybrid(tmp_path_factory.mktemp("hybrid"))


def test_prompts_resume_from_snapshots_at_their_end_and_where_they_part(model):
    system = PROMPT[:40]
    prompts = [PROMPT, PROMPT, [*PROMPT, *range(30)], [*system, *range(30)], [*system, 9]]
    with threaded_driver(model) as driver:
        results = [driver.generate([prompt], PARAMS)[0] for prompt in prompts]
    # The fourth finds keys and values for 32 tokens but no state, so it leaves one for the fifth.
    assert [result.num_cached_tokens for result in results] == [0, 64, 64, 0, 32]
    assert_same(results, run(model, prompts, PARAMS, **PLAINEST))


def test_n_samples_of_several_prompts_prefill_each_once_and_side_by_side(model):
    prompts, params = [PROMPT, PROMPT[1:], PROMPT[2:]], replace(PARAMS, n=4, max_tokens=1)
    with threaded_driver(model) as driver:
        results, stats = driver.generate(prompts, params), driver.stats()
    assert (stats.prefill_tokens, stats.steps) == (sum(map(len, prompts)), 2)
    assert_same(results, run(model, prompts, params, **PLAINEST))


def test_more_sequences_than_states_wait_their_turn(model):
    params, running = replace(PARAMS, n=9), []
    with threaded_driver(
        model, lambda _: running.append(driver.stats().running), num_kv_blocks=64
    ) as driver:
        results = driver.generate([PROMPT[:20]], params)
    assert max(running) == 6
    assert_same(results, run(model, [PROMPT[:20]], params, **PLAINEST))


def test_states_are_planned_with_the_cache():
    config, states = EngineConfig("model", max_num_seqs=64), {"kv": Paged(), "delta": PerSequence()}
    sizes = [pool_sizes(states, blocks, config)["delta"] for blocks in (0, 1, 256, 10**6)]
    assert sizes == [0, 4 + 2, 16 + 4, 64 + 16]


@pytest.mark.parametrize("settings", [{"max_model_len": 512}, {"num_kv_blocks": 2048}], ids=str)
def test_large_states_leave_no_slot_empty_if_the_blocks_need_no_more_memory(settings):
    config = EngineConfig("model", max_num_seqs=64, **settings)
    states = {"kv": Paged(), "delta": PerSequence(kv_tokens=5000)}
    assert pool_sizes(states, 64 * 512 // 16, config)["delta"] == 64 + 16


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_updates_and_a_failed_rank_leave_the_right_bits(model, tmp_path, level):
    retrained, failures = tiny_hybrid(tmp_path, seed=1), []

    def fail_once(plan):
        if failures and not plan.joins:
            raise failures.pop()

    with threaded_driver(model, fail_once, tensor_parallel_size=2) as driver:
        before = driver.generate([PROMPT], PARAMS)
        driver.sleep(level)
        driver.wake_up()
        assert_same(driver.generate([PROMPT], PARAMS), before)
        driver.update_weights(oracle(retrained).state_dict(), version="default")
        failures.append(WorkerError("rank 1 died"))
        assert_same(driver.generate([PROMPT], PARAMS), run(retrained, [PROMPT], PARAMS))
        assert driver.stats().restarts == 1
