"""GLM-5 and DeepSeek-V3: against transformers, and with their cache split over ranks."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from tests.compare import assert_same
from tests.latents import MTP, PARAMS, PROMPT, mtp_logits, split, tiny_latent
from tests.mixtures import assert_close_to_transformers, oracle, reference_run
from tests.ranks import PLAINEST, run, threaded_driver
from tokenshard import ConfigError
from tokenshard.layers.embedding import LMHead
from tokenshard.layers.state import StatePool
from tokenshard.training import follow_routes

ROUTES = {"enable_return_routed_experts": True}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny_latent(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def alone(glm):
    return run(glm, [PROMPT], replace(PARAMS, n=2), **PLAINEST, **ROUTES, enforce_eager=True)[0]


def test_glm_matches_transformers_far_past_the_top_k(glm, alone):
    assert_close_to_transformers(glm, alone)
    choice = alone.outputs[0]
    _, routes = reference_run(oracle(glm), PROMPT + choice.token_ids[:-1])
    np.testing.assert_array_equal(np.sort(choice.routed_experts), routes.sort().values)


def test_deepseek_keeps_its_bits_when_its_cache_is_split(tiny_models):
    model = tiny_models("deepseek_v3").folder
    whole = run(model, [PROMPT], PARAMS)
    assert_same(run(model, [PROMPT], PARAMS, **split(2, 2), speculative_config=MTP), whole)


@pytest.mark.parametrize(
    ("ranks", "context", "chunk"),
    [(4, 4, 50), (4, 2, 2048)],
)
def test_context_parallel_ranks_with_drafts_give_the_bits_of_one(glm, alone, ranks, context, chunk):
    settings = {"speculative_config": MTP, "max_num_batched_tokens": chunk, "max_num_seqs": 4}
    params = replace(PARAMS, n=2)
    with threaded_driver(glm, **split(ranks, context), **settings, **ROUTES) as driver:
        # Most ranks hold nothing of the first prompt.
        short, long = driver.generate([PROMPT[:1], PROMPT], params)
        (cached,) = driver.generate([PROMPT], replace(params, return_prompt_logits=False))
        assert driver.stats().draft_tokens > 0
    assert_same(long, alone)
    assert_same(short.outputs[0].sample_logits[0], alone.prompt_logits[0])
    assert cached.num_cached_tokens == len(PROMPT) - 16
    assert_same(cached.outputs, alone.outputs)


def test_each_of_four_ranks_holds_a_quarter_of_the_cache(glm, monkeypatch):
    sizes, resize = [], StatePool.resize

    def measured(pool, blocks):
        resize(pool, blocks)
        sizes.extend(field.nbytes for field in pool.fields)

    monkeypatch.setattr(StatePool, "resize", measured)
    settings = {"speculative_config": MTP, "num_kv_blocks": 9, "enforce_eager": True}
    threaded_driver(glm, **settings).close()
    whole, sizes[:] = sorted(sizes), []
    threaded_driver(glm, **settings, **split(4, 4)).close()
    assert sorted(sizes) == [size // 4 for size in whole for _rank in range(4)] != []


@pytest.mark.slow
def test_ties_in_the_indexer_fall_alike_on_any_number_of_ranks(tmp_path):
    model = tiny_latent(tmp_path, index_n_heads=1)  # Half its scores are zero.
    params = replace(PARAMS, max_tokens=2)
    assert_same(run(model, [PROMPT], params, **split(4, 4)), run(model, [PROMPT], params))


def test_fast_numerics_match_transformers(glm):
    (result,) = run(glm, [PROMPT], replace(PARAMS, max_tokens=2), numerics="fast", **split(2, 2))
    assert_close_to_transformers(glm, result)


def test_bfloat16_keeps_its_bits_when_split(glm, alone):
    (whole,) = run(glm, [PROMPT], PARAMS, dtype="bfloat16")
    assert_same(run(glm, [PROMPT], PARAMS, dtype="bfloat16", **split(2, 2)), [whole])
    # A rounding may select another position or expert, which moves a few rows a long way.
    assert 0 < np.median(np.abs(whole.prompt_logits - alone.prompt_logits)) < 0.1


def test_the_mtp_layer_matches_its_reference(glm, monkeypatch):
    seen, argmax = [], LMHead.argmax
    monkeypatch.setattr(
        LMHead, "argmax", lambda head, x: seen.append(head(x, None)[0]) or argmax(head, x)
    )
    settings = {"async_scheduling": False, "max_num_batched_tokens": 32}
    speculation = MTP | {"num_speculative_tokens": 1}
    with threaded_driver(glm, speculative_config=speculation, **settings) as driver:
        seen.clear()
        [result] = driver.generate([PROMPT], PARAMS)
        assert driver.stats().accepted_draft_tokens == 0  # So each step has added one token.
    expected = mtp_logits(glm, PROMPT + result.outputs[0].token_ids)[-4:]
    np.testing.assert_allclose(torch.stack(seen), expected, atol=2e-4, rtol=0)


def test_updates_and_sleep_reach_every_weight_and_skip_the_mtp_layer(glm, alone, tmp_path):
    other, params = tiny_latent(tmp_path, seed=1), replace(PARAMS, max_tokens=2)
    updates = glm, oracle(glm).state_dict(), load_file(f"{glm}/model.safetensors")
    with threaded_driver(other, **split(2, 2), speculative_config=MTP) as driver:
        for level, update in enumerate(updates):
            driver.update_weights(other)
            if level:
                driver.sleep(level)
            driver.update_weights(update)
            driver.sleep(1)
            driver.wake_up()
            assert_same(driver.generate([PROMPT], params)[0].prompt_logits, alone.prompt_logits)


def test_a_trainer_follows_the_routes(glm, alone):
    model, ids = oracle(glm), torch.tensor([PROMPT])
    own, routes = model(ids).logits, alone.outputs[0].routed_experts[None, : len(PROMPT)]
    for layer in model.model.layers[1:]:  # The bias only chooses, so the routes make it idle.
        layer.mlp.gate.e_score_correction_bias.neg_()
    assert not torch.allclose(model(ids).logits, own, atol=1e-2)
    with follow_routes(model, routes):
        torch.testing.assert_close(model(ids).logits, own, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "context", "message"),
    [(3, 3, "must divide 8"), (6, 4, "must divide tensor_parallel_size=6"), (1, 0, ">= 1")],
)
def test_sizes_that_cannot_be_exact_are_refused(glm, ranks, context, message):
    with pytest.raises(ConfigError, match=f"decode_context_parallel_size.*{message}"):
        threaded_driver(glm, **split(ranks, context))


def test_a_family_without_a_latent_cache_is_refused(checkpoint):
    with pytest.raises(ConfigError, match="latent attention, which llama models do not have"):
        threaded_driver(checkpoint, **split(2, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_interleave": False}, "rope_interleave=False is not supported"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave=False is not"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax' is not"),
        ({"indexer_types": ["shared", "full", "full"]}, "no earlier layer selects"),
        ({"indexer_types": ["full", "half", "full"]}, "indexer_types holds 'half'"),
        ({"indexer_types": ["full"]}, "has 1 entries for 3 layers"),
        ({"n_group": 5}, "cannot be chosen with n_group=5"),
        ({"index_topk": 0}, "top_k"),
        ({"num_nextn_predict_layers": 0}, "does not account for, such as model.layers.3"),
    ],
)
def test_a_config_that_asks_for_other_maths_is_refused(glm, changes, message):
    with pytest.raises(ConfigError, match=message):
        threaded_driver(glm, hf_overrides=changes)
