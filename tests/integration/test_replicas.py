"""Two replicas as real Ray actors, each with a scheduler process. The tests share one driver."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from msgspec.structs import replace
from safetensors.torch import load_file

from tests.adapters import load, peft_model
from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.integration.clusters import live_actors, live_groups
from tests.integration.processes import assert_ended, eventually
from tests.integration.workload import PARAMS, PROMPTS, config, expected, pids, run
from tokenshard import ConfigError, Driver, Placement, RequestOutput, WeightUpdateError
from tokenshard.training import WeightSender

# tests/driver/test_replicas.py has each of these behaviours on threads, in far less time.
pytestmark = [pytest.mark.usefixtures("_private_connection"), pytest.mark.slow]

STREAMED = [replace(params, max_tokens=24, output_kind=1) for params in PARAMS]


@pytest.fixture(scope="module")
def pool(checkpoint, _private_connection):
    with Driver(config(checkpoint, "cpu", data_parallel_size=2)) as driver:
        assert [worker.replica for worker in driver.workers] == [0, 1]
        assert len(pids(driver) - {os.getpid()}) == 2
        yield driver
    eventually(lambda: not live_actors() and not live_groups())
    assert_ended(pids(driver))


def statuses(driver):
    driver.resume()  # A control call waits until the replicas' statistics are up to date.
    return driver.engine.replicas()


def assert_all_serve(driver, folder):
    eventually(lambda: not any(status.problem for status in driver.engine.replicas()), timeout=240)
    driver.reset_prefix_cache()
    before, results = statuses(driver), run(driver)
    for result in results:
        for choice in result.outputs:
            choice.weight_versions = [replace(choice.weight_versions[0], version="default")]
    assert_same(results, expected(folder, "cpu"))
    assert all(a.stats.steps > b.stats.steps for a, b in zip(statuses(driver), before, strict=True))


def scheduler_pid(driver, replica):
    actor = driver.engine.pool.replicas[replica]._core._process._actor
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def test_two_replicas_have_the_bits_of_one_engine(pool, checkpoint):
    assert_all_serve(pool, checkpoint)


@pytest.mark.parametrize("victim", ["rank", "scheduler"])
def test_a_replica_killed_in_mid_stream_changes_no_reply(pool, checkpoint, victim):
    with Driver(config(checkpoint, "cpu", executor="inline")) as single:
        alone = single.generate(PROMPTS, STREAMED)
    doomed = pool.workers[0].pid if victim == "rank" else scheduler_pid(pool, 0)
    restarts, replica = pool.stats().restarts, pool.engine.pool.replicas[0]
    apply = replica.apply

    def apply_and_kill(outputs):
        changed = apply(outputs)
        if any(request.progress.tokens and not request.finished for request in changed):
            replica.apply = apply
            os.kill(doomed, signal.SIGKILL)
        return changed

    replica.apply = apply_and_kill
    pool.reset_prefix_cache()
    with ThreadPoolExecutor(len(PROMPTS)) as readers:
        streams = list(readers.map(list, map(pool.submit, PROMPTS, STREAMED)))
    assert_same([RequestOutput.join(items) for items in streams], alone)
    eventually(lambda: pool.stats().restarts == restarts + 1)
    assert_all_serve(pool, checkpoint)


def test_an_update_of_each_kind_reaches_both_and_a_bad_one_neither(pool, checkpoint, tmp_path):
    newer = tiny_checkpoint(tmp_path, seed=1)
    old, new = (load_file(f"{folder}/model.safetensors") for folder in (checkpoint, newer))
    pool.update_weights(new)
    assert_all_serve(pool, newer)
    with pytest.raises(WeightUpdateError, match="no tensor 'unknown'"):
        pool.update_weights(old | {"unknown": old["model.norm.weight"]})
    assert_all_serve(pool, newer)

    sender = WeightSender(len(pool.workers))
    pool.update_weights(sender.send(old))
    sender.wait()
    assert_all_serve(pool, checkpoint)
    pool.sleep(level=2)
    pool.update_weights(newer)
    pool.wake_up()
    assert_all_serve(pool, newer)


def test_an_adapter_reaches_both_and_outlasts_their_ranks(checkpoint):
    prompts = [{"token_ids": prompt, "lora": "a"} for prompt in PROMPTS]
    policy, results = peft_model(checkpoint), []
    for settings in {"executor": "inline"}, {"data_parallel_size": 2}:
        with Driver(config(checkpoint, "cpu", enable_lora=True, **settings)) as driver:
            load(driver, "a", policy)
            for pid in pids(driver) - {os.getpid()}:
                os.kill(pid, signal.SIGKILL)
            results.append(driver.generate(prompts, PARAMS))
    assert_same(*results)


def test_a_placement_must_have_bundles_for_every_replica(checkpoint):
    group = ray.util.placement_group([{"CPU": 0.01}] * 2)
    try:
        assert group.wait(30)
        with pytest.raises(ConfigError, match="bundle_indices has 2 entries for 4 ranks"):
            settings = config(checkpoint, "cpu", data_parallel_size=2, tensor_parallel_size=2)
            Driver(settings, placement=Placement(group, [0, 1]))
    finally:
        ray.util.remove_placement_group(group)
