"""Loading, replacing and unloading adapters, and what they share with the rest of the engine."""

import shutil

import pytest
from msgspec.structs import replace

from tests.adapters import load, saved, tensors_of
from tests.checkpoints import oracle, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import PATIENCE, Killer, eventually, freeze_after, in_background
from tests.ranks import executor_of, threaded_driver
from tokenshard import InvalidRequestError, SamplingParams, WeightUpdateError
from tokenshard.kernels.cpu import table
from tokenshard.scheduler import adapters
from tokenshard.workers.maintenance import Maintenance

PROMPT = list(range(10, 50))
PARAMS = SamplingParams(seed=4, max_tokens=6, ignore_eos=True, logprobs=2)
SETTINGS = {"enable_lora": True, "num_kv_blocks": 64, "max_num_seqs": 4}


def prompt(lora, tokens=PROMPT):
    return {"token_ids": tokens, "lora": lora}


def scores(driver, lora, tokens=PROMPT, params=PARAMS):
    (result,) = driver.generate(prompt(lora, tokens), params)
    assert result.outputs[0].error is None
    return result.outputs[0].logprobs


@pytest.fixture(scope="module")
def solo(checkpoint, policies):
    """An engine with adapter `i` under the name `str(i)`."""
    with threaded_driver(checkpoint, **SETTINGS) as driver:
        for name, policy in enumerate(policies):
            load(driver, str(name), policy)
        yield driver


def test_an_engine_with_slots_gives_the_base_its_old_bits(solo, driver):
    assert_same(scores(solo, None), scores(driver, None))


def test_the_cache_is_shared_by_digest_and_not_by_name(checkpoint, policies, solo, tmp_path):
    def cached(lora):
        return driver.generate(prompt(lora), PARAMS)[0].num_cached_tokens

    with threaded_driver(checkpoint, **SETTINGS) as driver:
        load(driver, "a", policies[0])
        driver.load_lora("copy", saved(policies[0], tmp_path))
        assert driver.loras == dict.fromkeys(["a", "copy"], solo.loras["0"])
        assert [cached(name) for name in (None, "a", "copy", None)] == [0, 0, 32, 32]
        load(driver, "a", policies[1])
        assert [cached(name) for name in ("a", "copy", None)] == [0, 32, 32]
        tensors, config = tensors_of(policies[0])
        driver.load_lora("a", tensors, config=config.to_dict() | {"lora_alpha": 7})
        assert cached("a") == 0


@pytest.mark.parametrize("replicas", [1, 2])
def test_more_adapters_than_slots_take_turns(checkpoint, policies, solo, replicas):
    names = ["0", "1", None, "2", "0", "2", "1"]
    settings = SETTINGS | {"max_loras": 2, "data_parallel_size": replicas}
    with threaded_driver(checkpoint, **settings) as driver:
        for name, policy in enumerate(policies):
            load(driver, str(name), policy)
        results = driver.generate([prompt(name) for name in names], replace(PARAMS, n=2))
    for name, result in zip(names, results, strict=True):
        assert_same(result.outputs[0].logprobs, scores(solo, name))


def test_a_busy_adapter_holds_up_neither_the_base_nor_for_ever_another(
    checkpoint, policies, monkeypatch
):
    monkeypatch.setattr(adapters, "PATIENCE", 3)
    joined = []

    def on_launch(plan):
        joined.extend(join.tokens[0] for join in plan.joins)

    with threaded_driver(checkpoint, on_launch, **SETTINGS) as driver:
        load(driver, "busy", policies[0])
        load(driver, "rare", policies[1])
        names = ["busy", "rare", None, *["busy"] * 27]
        # The lengths differ, so that the busy adapter's slot would never be empty by chance.
        params = [replace(PARAMS, max_tokens=3 + i % 4) for i in range(len(names))]
        driver.generate([prompt(name, [i]) for i, name in enumerate(names)], params)
    assert joined[:3] == [0, 2, 3]
    assert joined.index(1) < 12


def test_a_reload_restarts_only_that_adapters_open_requests(checkpoint, policies, solo, tmp_path):
    modules = [f"{name}={saved(policies[i], tmp_path / name)}" for i, name in enumerate("ab")]
    settings = SETTINGS | {"lora_modules": modules, "max_loras": 2, "async_scheduling": False}
    driver, handle = freeze_after(2, checkpoint, prompt("a"), PARAMS, **settings)
    with driver:
        other = driver.submit(prompt("b"), PARAMS)
        assert load(driver, "a", policies[2], "step 1") == "step 1"
        driver.resume()
        (choice,), (untouched,) = handle.result().outputs, other.result().outputs
        assert driver.weight_version == "default"
    spans = [(v.version, v.start, v.end) for v in choice.weight_versions]
    assert spans == [("default", 0, 2), ("step 1", 2, 6)]
    trace = replace(PARAMS, trace_decode_token_ids=choice.token_ids)
    for name, span in ("0", slice(2)), ("2", slice(2, 6)):
        assert_same(choice.logprobs.logprobs[span], scores(solo, name, params=trace).logprobs[span])
    assert_same(untouched.logprobs, scores(solo, "1"))
    assert [v.version for v in untouched.weight_versions] == ["default"]


def test_an_update_of_the_base_keeps_the_adapters(checkpoint, policies, tmp_path):
    newer = tiny_checkpoint(tmp_path, seed=1)
    with (
        threaded_driver(checkpoint, **SETTINGS) as driver,
        threaded_driver(newer, **SETTINGS) as new,
    ):
        for each in driver, new:
            load(each, "a", policies[0], "adapter")
        scores(driver, "a")
        driver.update_weights(oracle(newer).state_dict(), "base")
        (choice,) = driver.generate(prompt("a"), PARAMS)[0].outputs
        assert_same(choice.logprobs, scores(new, "a"))
        assert choice.weight_versions[0].version == "base"


def test_unloading_waits_for_open_requests_and_refuses_new_ones(checkpoint, policies, solo):
    unloading = []

    def on_launch(plan):
        if not unloading:
            unloading.append(in_background(driver.unload_lora, "a"))

    params = replace(PARAMS, max_tokens=200)
    with threaded_driver(checkpoint, on_launch, **SETTINGS) as driver:
        load(driver, "a", policies[0])
        admitted = driver.engine.admission.admit(prompt("a"), PARAMS)
        handle = driver.submit(prompt("a"), params)
        eventually(lambda: not driver.loras)
        with pytest.raises(InvalidRequestError, match="no adapter 'a' is loaded"):
            driver.submit(prompt("a"))
        with pytest.raises(InvalidRequestError, match="has just been unloaded"):
            driver.engine.submit([admitted])
        unloading[0].result(PATIENCE)
        assert_same(handle.result(timeout=0).outputs[0].logprobs, scores(solo, "0", params=params))
        assert executor_of(driver)._workers[0]._adapters.loaded == {}
        with pytest.raises(InvalidRequestError, match="no adapter 'a'"):
            driver.unload_lora("a")


def test_a_frozen_request_keeps_an_adapter_whose_name_is_given_to_another(
    checkpoint, policies, solo, tmp_path
):
    settings = SETTINGS | {"lora_modules": [f"a={saved(policies[0], tmp_path)}"]}
    driver, handle = freeze_after(2, checkpoint, prompt("a"), PARAMS, **settings)
    with driver:
        driver.unload_lora("a")
        load(driver, "a", policies[1])
        driver.resume()
        assert_same(scores(driver, "a"), scores(solo, "1"))
        assert_same(handle.result().outputs[0].logprobs, scores(solo, "0"))


@pytest.mark.parametrize("level", [1, 2])
def test_adapters_outlast_sleep_and_can_be_loaded_during_it(checkpoint, policies, solo, level):
    with threaded_driver(checkpoint, **SETTINGS | {"max_restarts": 0}) as driver:
        load(driver, "before", policies[0])
        scores(driver, "before")
        driver.sleep(level)
        load(driver, "during", policies[1])
        driver.wake_up()
        assert_same(scores(driver, "before"), scores(solo, "0"))
        assert_same(scores(driver, "during"), scores(solo, "1"))


@pytest.mark.parametrize("is_updated", [False, True])
def test_rebuilt_ranks_get_adapters_whose_folders_have_gone(
    checkpoint, policies, solo, tmp_path, is_updated
):
    with threaded_driver(checkpoint, tensor_parallel_size=2, **SETTINGS) as driver:
        driver.load_lora("a", saved(policies[0], tmp_path / "a"))
        shutil.rmtree(tmp_path / "a")
        if is_updated:  # The model then comes from a backup too.
            driver.update_weights(oracle(checkpoint).state_dict())
        Killer(driver).kill(after=5)
        assert_same(scores(driver, "a"), scores(solo, "0"))
        assert driver.stats().restarts == 1


@pytest.mark.parametrize(
    ("fatal", "serving"), [(Maintenance.check_staged, "0"), (Maintenance.commit_adapters, "1")]
)
def test_a_rank_that_dies_in_a_reload_leaves_the_old_adapter_or_the_new(
    checkpoint, policies, solo, fatal, serving
):
    with threaded_driver(checkpoint, **SETTINGS) as driver:
        load(driver, "a", policies[0])
        Killer(driver).fatal_methods.append(fatal)
        error = in_background(load, driver, "a", policies[1]).exception(PATIENCE)
        assert isinstance(error, WeightUpdateError) if serving == "0" else error is None
        assert_same(scores(driver, "a"), scores(solo, serving))
        assert driver.stats().restarts == 1


def test_an_adapter_whose_backup_is_lost_fails_its_requests_until_it_is_loaded_again(
    checkpoint, policies, solo
):
    with threaded_driver(checkpoint, **SETTINGS) as driver:
        load(driver, "a", policies[0])
        executor_of(driver).stage_backups = lambda backups: ["their node has gone"]
        Killer(driver).kill()
        lost, base = driver.generate([prompt("a"), PROMPT], PARAMS)
        assert "load it again" in lost.outputs[0].error
        assert_same(base.outputs[0].logprobs, scores(solo, None))
        load(driver, "a", policies[0])
        assert_same(scores(driver, "a"), scores(solo, "0"))


def test_a_step_without_adapters_launches_what_it_would_without_slots(solo, driver, monkeypatch):

    def operations(engine, lora):
        counts.clear()
        engine.generate(prompt(lora, [5, 6]), PARAMS)
        return sum(counts)

    counts, run = [], table.run
    monkeypatch.setattr(
        table, "run", lambda rows, *rest: (counts.append(len(rows)), run(rows, *rest))
    )
    assert operations(solo, "0") > operations(solo, None) == operations(driver, None)
