"""Asynchronous RL: open requests keep their state across updates, and nobody else gets it."""

import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import DynamicCache

from tests.adapters import load, peft_model
from tests.checkpoints import oracle, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import Killer, Stepper, eventually
from tests.hybrids import tiny_hybrid
from tests.kv_caches import with_cache_scales
from tests.mixtures import tiny_mixture
from tests.ranks import run, threaded_driver
from tests.updates import NORM, PROMPT, tensors_of, unversioned
from tokenshard import SamplingParams
from tokenshard.api.outputs import WeightVersion

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, return_sample_logits=True)


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)


def marks(choice):
    return [(span.version, span.stale) for span in choice.weight_versions]


@torch.no_grad()
def assert_ran_on_one_cache(choice, models):
    """Each token's logits are transformers', with its version's weights on the cache so far."""
    cache, inputs, logits = DynamicCache(), [PROMPT, *([token] for token in choice.token_ids)], []
    for span in choice.weight_versions:
        for ids in inputs[span.start : span.end]:
            output = models[span.version](torch.tensor([ids]), cache=cache)
            logits.append(output.logits[0, -1])
    np.testing.assert_allclose(choice.sample_logits, torch.stack(logits), atol=2e-4, rtol=0)


def assert_drawn_afresh(choice, folder, **settings):
    """The last span has the bits that a new engine gives after the same tokens."""
    last = choice.weight_versions[-1]
    trace = replace(PARAMS, trace_decode_token_ids=choice.token_ids)
    expected = run(folder, [PROMPT], trace, **settings)[0].outputs[0].sample_logits
    assert not last.stale
    np.testing.assert_array_equal(choice.sample_logits[last.start :], expected[last.start :])


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}])
def test_four_updates_add_no_prefill(checkpoint, newer, settings):
    folders = {"default": checkpoint, "1": newer, "2": checkpoint, "3": newer, "4": checkpoint}
    with Stepper(checkpoint, **settings) as (driver, advance):
        handle = driver.submit(PROMPT, replace(PARAMS, n=2, max_tokens=100))
        for version in "1234":
            advance(3)
            driver.update_weights(tensors_of(folders[version]))
        driver.resume()
        for choice in handle.result().outputs:
            assert marks(choice) == [(name, name != "default") for name in folders]
        assert_ran_on_one_cache(choice, {name: oracle(each) for name, each in folders.items()})
        driver.pause("wait")
        assert driver.stats().prefill_tokens == len(PROMPT)


@pytest.mark.parametrize("how", ["clear_cache", "resumed", "reset", "sleep", "rebuild"])
def test_state_that_is_computed_again_is_exact_and_unmarked(checkpoint, newer, how):
    with Stepper(checkpoint) as (driver, advance):
        handle = driver.submit(PROMPT, PARAMS)
        advance(3)
        if how == "clear_cache":
            driver.pause("keep")
        elif how == "resumed":  # The earlier pause must not count for an update in a later one.
            driver.sleep(0, "keep")
            driver.resume()
        driver.update_weights(newer)
        if how == "reset":
            driver.reset_prefix_cache()
        elif how == "sleep":
            driver.sleep(1, "keep")
        elif how == "rebuild":
            advance(2)
            Killer(driver).kill()
            eventually(lambda: driver.stats().restarts)
        driver.wake_up()
        driver.resume()
        (choice,) = handle.result().outputs
    kept = [("1", True)] * (how == "rebuild")
    assert marks(choice) == [("default", False), *kept, ("1", False)]
    assert_drawn_afresh(choice, newer)


def test_a_preempted_sequence_is_no_longer_stale(checkpoint, newer):
    with Stepper(checkpoint, num_kv_blocks=8) as (driver, advance):
        handle = driver.submit(PROMPT, replace(PARAMS, n=2))
        advance(3)
        driver.update_weights(newer)
        driver.resume()
        kept, preempted = handle.result().outputs
    assert marks(kept) == [("default", False), ("1", True)]
    assert marks(preempted) == [("default", False), ("1", True), ("1", False)]
    assert_drawn_afresh(preempted, newer)


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
WINDOW = {"family": "mistral", "sliding_window": 36}  # Two layers reach the prompt's start.
MODELS = {
    "window": (lambda folder, seed: tiny_checkpoint(folder, seed=seed, **WINDOW), {}),
    "recurrent": (tiny_hybrid, MTP),
    "routed": (tiny_mixture, {"enable_return_routed_experts": True}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_no_other_request_is_served_from_kept_state(tmp_path, kind):
    make, settings = MODELS[kind]
    old, new = make(tmp_path / "old", seed=0), make(tmp_path / "new", seed=1)
    with Stepper(old, max_num_batched_tokens=24, **settings) as (driver, advance):
        handle = driver.submit(PROMPT, replace(PARAMS, n=2))
        advance(1)  # The update falls into the prefill, before its snapshots and its forks.
        driver.update_weights(new)
        same_prompt = driver.submit(PROMPT, PARAMS)
        driver.resume()
        choices = handle.result().outputs
        next_turn = PROMPT + choices[0].token_ids
        others = [same_prompt.result(), *driver.generate([next_turn], PARAMS)]
    assert [choice.weight_versions for choice in choices] == [[WeightVersion("1", 0, 40, True)]] * 2
    assert [marks(result.outputs[0]) for result in others] == [[("1", False)]] * 2
    assert_same(unversioned(others), unversioned(run(new, [PROMPT, next_turn], PARAMS, **settings)))


def test_drafts_change_no_bit_of_a_sequence_that_keeps_its_state(tmp_path):
    old, new = tiny_hybrid(tmp_path / "old"), tiny_hybrid(tmp_path / "new", seed=1)

    def rollout(steps, **settings):
        with Stepper(old, enable_prefix_caching=False, **settings) as (driver, advance):
            handle = driver.submit(PROMPT, PARAMS)
            advance(steps)
            driver.update_weights(new)
            driver.resume()
            return handle.result()

    drafted = rollout(4, **MTP)
    assert_same(drafted, rollout(drafted.outputs[0].weight_versions[0].end))


def test_a_prompt_is_still_scored_under_one_version(checkpoint, newer):
    params = replace(PARAMS, prompt_logprobs=1, max_tokens=2)
    with Stepper(checkpoint, max_num_batched_tokens=24) as (driver, advance):
        handle = driver.submit(PROMPT, params)
        advance(1)
        driver.update_weights(newer)
        driver.resume()
        assert_same(unversioned([handle.result()]), unversioned(run(newer, [PROMPT], params)))


def test_only_new_scales_of_the_kv_cache_undo_the_keeping(tmp_path):
    old = with_cache_scales(tiny_checkpoint(tmp_path / "old"))
    new = with_cache_scales(tiny_checkpoint(tmp_path / "new"), seed=1)
    with Stepper(old, tensor_parallel_size=2) as (driver, advance):
        handle = driver.submit(PROMPT, PARAMS)
        for source in old, tensors_of(old), {NORM: tensors_of(old)[NORM]}, new:
            advance(2)
            driver.update_weights(source)
        driver.resume()
        (choice,) = handle.result().outputs
    assert [stale for _, stale in marks(choice)] == [False, True, True, True, False]
    assert_drawn_afresh(choice, new)


def test_an_adapters_requests_keep_their_state_and_others_stay_exact(checkpoint):
    models = {str(seed): peft_model(checkpoint, seed) for seed in range(5)}
    adapted = {"token_ids": PROMPT, "lora": "policy"}
    with Stepper(checkpoint, enable_lora=True, max_loras=1) as (driver, advance):
        load(driver, "policy", models["0"], "0")
        handle, plain = driver.submit(adapted, PARAMS), driver.submit(PROMPT, PARAMS)
        for version in "1234":
            advance(3)
            load(driver, "policy", models[version], version)
        driver.resume()
        (choice,) = handle.result().outputs
        assert_same([plain.result()], run(checkpoint, [PROMPT], PARAMS))
        assert driver.stats().prefill_tokens == 2 * len(PROMPT)
        next_turn = adapted | {"token_ids": PROMPT + choice.token_ids}
        assert driver.generate([next_turn], PARAMS)[0].num_cached_tokens == 0
    assert marks(choice) == [(version, version != "0") for version in models]
    assert_ran_on_one_cache(choice, models)


@pytest.mark.parametrize("slots", [1, 2])
def test_an_adapter_that_shared_its_slot_keeps_its_state_if_there_is_another(checkpoint, slots):
    old, new = peft_model(checkpoint), peft_model(checkpoint, 1)
    with Stepper(checkpoint, enable_lora=True, max_loras=slots) as (driver, advance):
        prompts = [{"token_ids": PROMPT, "lora": name} for name in ("policy", "reference")]
        for prompt in prompts:
            load(driver, prompt["lora"], old, "old")
        policy, reference = (driver.submit(prompt, PARAMS) for prompt in prompts)
        advance(3)
        load(driver, "policy", new, "new")
        driver.resume()
        assert marks(policy.result().outputs[0]) == [("old", False), ("new", slots == 2)]
        assert_ran_on_one_cache(reference.result().outputs[0], {"old": old})


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_in_a_crowded_engine_every_unmarked_token_is_exact(tmp_path, seed):
    make, drafter = MODELS["recurrent" if seed % 2 else "window"]
    bases = [make(tmp_path / str(index), seed=index) for index in range(2)]
    adapters = [peft_model(bases[0], n, target_modules=["up_proj", "o_proj"]) for n in range(2)]
    lora = {"enable_lora": True, "max_loras": 2}
    crowded = {"num_kv_blocks": 14, "max_num_seqs": 5, "max_num_batched_tokens": 30}
    rng, requests, held = random.Random(seed), [], {"base": 0, "a": 0, "b": 0}
    history = {"default": dict(held)}
    with Stepper(bases[0], **lora, **crowded, **drafter) as (driver, advance):
        for name in "ab":
            load(driver, name, adapters[0], "default")
        for version in map(str, range(16)):
            prompt = {
                "token_ids": PROMPT[: rng.choice([20, 48])],
                "lora": rng.choice([None, *"ab"]),
            }
            own = {"n": rng.choice([1, 3]), "priority": rng.randrange(2), "max_tokens": 20}
            requests.append((prompt, driver.submit(prompt, replace(PARAMS, **own))))
            advance(rng.randint(1, 6))
            if rng.random() < 0.15:
                driver.pause("keep")
            name = rng.choice(list(held))
            held[name] ^= 1
            history[version] = dict(held)
            if name == "base":
                driver.update_weights(bases[held[name]], version)
            else:
                load(driver, name, adapters[held[name]], version)
        driver.resume()
        choices = [(prompt, c) for prompt, handle in requests for c in handle.result().outputs]
        assert driver.stats().kv_blocks_in_use == 0

    spans = [(prompt, c, span) for prompt, c in choices for span in c.weight_versions]
    assert {span.stale for *_, span in spans} == {False, True}
    for index, base in enumerate(bases):
        with threaded_driver(base, **lora) as fresh:
            for number, adapter in enumerate(adapters):
                load(fresh, str(number), adapter)
            for prompt, choice, span in spans:
                weights, own = history[span.version], slice(span.start, span.end)
                if weights["base"] == index and not span.stale:
                    same = prompt | {"lora": prompt["lora"] and str(weights[prompt["lora"]])}
                    trace = replace(PARAMS, trace_decode_token_ids=choice.token_ids)
                    expected = fresh.generate([same], trace)[0].outputs[0].sample_logits
                    np.testing.assert_array_equal(choice.sample_logits[own], expected[own])
