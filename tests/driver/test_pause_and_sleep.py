import psutil
import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import Killer, eventually, freeze_after
from tests.forks import in_new_process
from tests.ranks import run, threaded_driver
from tests.updates import PARAMS, PROMPT, assert_serves, tensors_of
from tokenshard import Driver, EngineConfig, EngineError, InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.weights.parameters import Matrix
from tokenshard.workers.maintenance import Maintenance
from tokenshard.workers.states import States


def test_pause_abort_returns_the_partial_rollout_whole_and_refuses_new_requests(checkpoint):
    driver, handle = freeze_after(3, checkpoint, PROMPT, PARAMS)
    with driver:
        driver.pause("abort")
        assert handle.done()
        expected = run(checkpoint, [PROMPT], replace(PARAMS, max_tokens=3))[0].outputs[0]
        assert_same(handle.result().outputs[0], replace(expected, finish_reason=FinishReason.ABORT))
        with pytest.raises(EngineError, match="is paused"):
            driver.submit(PROMPT)
        driver.resume()
        assert not driver.is_paused
        assert_serves(driver, checkpoint)


def test_pause_wait_lets_open_requests_finish(checkpoint):
    with threaded_driver(checkpoint) as driver:
        handle = driver.submit(PROMPT, replace(PARAMS, max_tokens=100))
        driver.pause("wait")
        assert (handle.done(), driver.is_paused) == (True, True)
        assert handle.result().outputs[0].finish_reason == "length"


@pytest.mark.parametrize("clear_cache", [False, True])
def test_pause_keep_freezes_and_queues(checkpoint, clear_cache):
    driver, running = freeze_after(2, checkpoint, PROMPT, PARAMS)
    with driver:
        driver.pause("keep", clear_cache)
        queued = driver.submit(PROMPT, PARAMS)
        driver.pause("keep", clear_cache=False)  # a round trip through the engine's loop
        assert (driver.stats().steps, driver.stats().running) == (2, 0 if clear_cache else 1)
        driver.resume()
        assert_same([running.result(), queued.result()], run(checkpoint, [PROMPT] * 2, PARAMS))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_request_sleeps_through_with_the_same_bits(checkpoint, level, size):
    driver, handle = freeze_after(2, checkpoint, PROMPT, PARAMS, tensor_parallel_size=size)
    with driver:
        driver.sleep(level, "keep")
        driver.resume()
        with pytest.raises(InvalidRequestError, match="frozen"):
            driver.pause("wait")
        driver.wake_up(["weights"])
        assert driver.is_sleeping == bool(level)  # level 0 released nothing, so it is awake
        driver.wake_up()
        assert_same([handle.result()], run(checkpoint, [PROMPT], PARAMS))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("wake_weights_first", [False, True])
def test_weights_can_be_updated_during_sleep(checkpoint, tmp_path, level, wake_weights_first):
    newer = tiny_checkpoint(tmp_path, seed=1)
    with threaded_driver(checkpoint, tensor_parallel_size=2) as driver:
        driver.sleep(level)
        with pytest.raises(EngineError, match="is asleep"):
            driver.submit(PROMPT)
        if wake_weights_first:
            driver.wake_up(["weights"])
        driver.update_weights(tensors_of(newer))
        driver.wake_up()
        assert_serves(driver, newer)

        driver.sleep(2)  # and now no folder holds them
        driver.wake_up()
        with pytest.raises(EngineError, match="needs its weights again"):
            driver.submit(PROMPT)


@pytest.fixture
def trainer(monkeypatch):
    """Holds the device's memory, against whichever of "weights" and "kv_cache" it contains."""
    blocked, resize, fill = set(), States.resize, Matrix.fill

    def claim(memory):
        if memory in blocked:
            raise torch.OutOfMemoryError("the trainer has it")

    monkeypatch.setattr(States, "resize", lambda s, n: (n and claim("kv_cache")) or resize(s, n))
    monkeypatch.setattr(Matrix, "fill", lambda m, *value: claim("weights") or fill(m, *value))
    return blocked


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("when", ["falling asleep", "asleep", "waking"])
def test_a_rank_that_fails_around_sleep_is_rebuilt_asleep(checkpoint, trainer, level, when):
    driver, handle = freeze_after(2, checkpoint, PROMPT, PARAMS, tensor_parallel_size=2)
    with driver:
        killer = Killer(driver)
        trainer.update(["weights", "kv_cache"])
        fatal = {"falling asleep": [Maintenance.sleep], "waking": [Maintenance.wake_cache]}
        killer.fatal_methods += fatal.get(when, [])
        driver.sleep(level, "keep")
        if when == "asleep":
            killer.kill()
            eventually(lambda: driver.stats().restarts)
        driver.resume()
        driver.check_health()
        assert driver.is_sleeping

        trainer.clear()
        driver.wake_up()
        assert_same([handle.result()], run(checkpoint, [PROMPT], PARAMS))
        assert driver.stats().restarts == 1


@pytest.mark.parametrize("level", [1, 2])
def test_a_wake_up_that_finds_no_memory_can_be_tried_again(checkpoint, trainer, level):
    driver, handle = freeze_after(2, checkpoint, PROMPT, PARAMS, tensor_parallel_size=2)
    with driver:
        driver.sleep(level, "keep")
        driver.resume()
        for memory, name in ("weights", "the weights"), ("kv_cache", "a KV cache"):
            trainer.add(memory)
            with pytest.raises(EngineError, match=f"still asleep: cpu has no memory for {name}"):
                driver.wake_up()
            assert driver.is_sleeping
            trainer.clear()
        driver.wake_up()
        assert_same([handle.result()], run(checkpoint, [PROMPT], PARAMS))
        assert driver.stats().restarts == 0


def test_bad_arguments_change_nothing(driver):
    for call, name in [
        (lambda: driver.pause("halt"), "mode"),
        (lambda: driver.sleep(3), "level"),
        (lambda: driver.wake_up(["cache"]), "tags"),
    ]:
        with pytest.raises(InvalidRequestError, match=name):
            call()
    assert (driver.is_paused, driver.is_sleeping) == (False, False)


def memory_at_each_level_of_sleep():
    config = EngineConfig("HuggingFaceTB/SmolLM2-135M-Instruct", executor="inline", device="cpu")
    resident = []
    with Driver(config) as driver:
        driver.generate([[token] for token in range(128)], {"max_tokens": 1})  # touches 94 MB of KV
        for level in 0, 1, 2:
            driver.sleep(level)
            resident.append(psutil.Process().memory_info().rss)
    return resident


def test_sleep_gives_the_memory_back_to_the_system():
    awake, without_cache, without_weights = in_new_process(memory_at_each_level_of_sleep)
    assert awake - without_cache > 40e6
    assert without_cache - without_weights > 0.9 * 269e6
