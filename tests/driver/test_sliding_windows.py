"""Sliding-window layers hold only the blocks that their window still covers."""

import pytest
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import PLAINEST, run, threaded_driver
from tokenshard import EngineConfig, InvalidRequestError, SamplingParams
from tokenshard.protocol.states import Paged, pool_sizes

PARAMS = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=1)
PROMPT = [(7 * i * i + 3) % 280 for i in range(200)]


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("sliding"), "mistral", sliding_window=20)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    config = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    return tiny_checkpoint(tmp_path_factory.mktemp("mixed"), "qwen2", **config)


def test_a_decoding_sequence_holds_only_the_blocks_of_its_window(sliding):
    held = []
    with threaded_driver(sliding, lambda _: held.append(driver.stats().kv_blocks_in_use)) as driver:
        driver.generate([PROMPT[:5]], PARAMS)
    assert max(held) == 3  # of the 7 that its 105 tokens fill


@pytest.mark.parametrize("drafts", [0, 3])
def test_sequences_longer_than_the_whole_cache_run_with_the_same_bits(sliding, drafts):
    prompts, params = [PROMPT, PROMPT[:150]], replace(PARAMS, n=2, prompt_logprobs=0)
    expected = run(sliding, prompts, params, **PLAINEST)
    assert_same(
        run(sliding, prompts, params, num_kv_blocks=5, num_speculative_tokens=drafts), expected
    )


def test_a_cache_that_cannot_hold_a_window_or_a_full_layer_still_refuses(sliding, mixed):
    for model, blocks in (sliding, 2), (mixed, 12):
        with pytest.raises(InvalidRequestError, match=f"KV cache of {16 * blocks} tokens"):
            run(model, [PROMPT], PARAMS, num_kv_blocks=blocks)


def test_a_prefix_is_reused_only_where_its_whole_window_is_still_cached(mixed):
    params, settings = (
        replace(PARAMS, max_tokens=2),
        {"max_num_seqs": 1, "max_num_batched_tokens": 16},
    )
    prompts = [PROMPT, [*PROMPT[:195], 9], PROMPT[:50]]
    with threaded_driver(mixed, **settings) as driver:
        results = [driver.generate([prompt], params)[0] for prompt in prompts]
    # The sliding layer's six blocks hold only the end of the first prompt by then.
    assert [result.num_cached_tokens for result in results] == [0, 192, 0]
    assert_same(results, run(mixed, prompts, params, **PLAINEST))


def test_a_shorter_window_gets_only_the_blocks_that_it_can_use():
    config = EngineConfig("model", max_num_seqs=4, max_num_batched_tokens=64)
    states = {"full": Paged(), "sliding": Paged(32)}
    assert pool_sizes(states, 1000, config) == {"full": 1000, "sliding": 4 * (2 + 2) + 2 * 4}
    assert pool_sizes(states, 10, config) == {"full": 10, "sliding": 10}
    assert pool_sizes({"sliding": Paged(32)}, 1000, config) == {"sliding": 1000}
