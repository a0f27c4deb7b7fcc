"""Control calls that race, that get bad arguments, or that meet an engine which hangs."""

import threading

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.driver.faults import PATIENCE, Killer, eventually, in_background
from tests.ranks import threaded_driver
from tests.updates import NORM, PARAMS, PROMPT, assert_serves
from tokenshard import ConfigError, Driver, EngineError, InvalidRequestError, WeightUpdateError
from tokenshard.driver.control import inbox
from tokenshard.training import WeightSender

LONG = replace(PARAMS, max_tokens=400)


@pytest.fixture
def draining(checkpoint):
    """Starts a call in mode "wait" behind requests that would run for 80,000 steps."""
    with threaded_driver(checkpoint, max_num_seqs=1) as driver:
        handle = driver.submit(PROMPT, replace(LONG, n=200))

        def start(call):
            waiting = in_background(call, driver)
            eventually(lambda: driver.is_paused or driver.is_sleeping)
            with pytest.raises(EngineError, match="the engine is"):
                driver.submit(PROMPT)
            return driver, handle, waiting

        yield start


@pytest.mark.parametrize(
    ("call", "cancel"),
    [
        (lambda driver: driver.sleep(1, "wait"), Driver.wake_up),
        (lambda driver: driver.sleep(2, "wait"), lambda driver: driver.wake_up("kv_cache")),
        (lambda driver: driver.pause("wait"), Driver.resume),
    ],
)
def test_a_wait_that_is_cancelled_says_so_and_has_no_effect(draining, checkpoint, call, cancel):
    driver, handle, waiting = draining(call)
    cancel(driver)
    with pytest.raises(EngineError, match=r"was cancelled by (wake_up|resume)"):
        waiting.result(PATIENCE)
    assert (driver.is_paused, driver.is_sleeping, handle.done()) == (False, False, False)
    driver.abort()
    assert_serves(driver, checkpoint)


def test_a_wait_does_not_wait_for_requests_that_another_call_freezes(draining):
    driver, handle, waiting = draining(lambda driver: driver.sleep(1, "wait"))
    driver.pause("keep")
    with pytest.raises(EngineError, match=r'cancelled by pause\(mode="keep"\)'):
        waiting.result(PATIENCE)
    assert (driver.is_paused, driver.is_sleeping, handle.done()) == (True, False, False)


def test_a_wait_ends_when_another_call_aborts_its_requests(draining, checkpoint):
    driver, _, waiting = draining(lambda driver: driver.sleep(1, "wait"))
    driver.pause("abort")
    waiting.result(PATIENCE)
    driver.resume()
    assert driver.is_sleeping
    driver.wake_up()
    assert_serves(driver, checkpoint)


def test_closing_releases_a_wait_and_refuses_later_calls(draining):
    driver, handle, waiting = draining(lambda driver: driver.pause("wait"))
    driver.close()
    for call in lambda: waiting.result(PATIENCE), driver.sleep, driver.resume:
        with pytest.raises(EngineError, match="is closed"):
            call()
    assert handle.done()


def test_abort_takes_handles_and_iterates_its_argument_outside_any_lock(checkpoint):
    with threaded_driver(checkpoint) as driver:
        driver.pause("keep")
        handles = [driver.submit(PROMPT, LONG) for _ in range(3)]

        def late_ids():
            yield in_background(driver.submit, PROMPT).result(PATIENCE).request_id

        assert driver.abort(handles[0]) == 1
        assert driver.abort([handles[1], handles[2].request_id, "unknown"]) == 2
        assert driver.abort(late_ids()) == 1
        assert {h.result(PATIENCE).outputs[0].finish_reason for h in handles} == {"abort"}


NONSENSE = {
    "int": 5,
    "huge": 10**5000,
    "nan": float("nan"),
    "bytes": b"weights",
    "text": "false",
    "nested": [["weights"]],
    "array": np.arange(3),
    "scalar": np.array(7),
    "object": object(),
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_raises_a_documented_exception_and_changes_nothing(driver, kind):
    value, version = NONSENSE[kind], driver.weight_version
    for name, call in [
        ("mode", lambda: driver.pause(value)),
        ("clear_cache", lambda: driver.pause("keep", value)),
        ("level", lambda: driver.sleep(value)),
        ("mode", lambda: driver.sleep(1, value)),
        ("tags", lambda: driver.wake_up(value)),
        ("request_ids", lambda: driver.abort([[value]])),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            call()
        assert refusal.value.param == name
    for call in [
        lambda: driver.update_weights(value),
        lambda: driver.update_weights({NORM: value}),
        lambda: driver.update_weights({NORM: torch.ones(72)}, [value]),
        lambda: WeightSender(1).send(value),
        lambda: WeightSender([value]),
        lambda: WeightSender(1, device=[value]),
    ]:
        with pytest.raises(WeightUpdateError):
            call()
    with pytest.raises(ConfigError, match="placement must be"):
        Driver(driver.config, placement=value)
    assert (driver.is_paused, driver.is_sleeping, driver.weight_version) == (False, False, version)


def test_a_call_from_the_engines_own_thread_is_refused(checkpoint):
    refusals = []

    def on_launch(plan):
        with pytest.raises(EngineError, match="own thread") as refusal:
            driver.pause()
        refusals.append(refusal)

    with threaded_driver(checkpoint, on_launch) as driver:
        assert_serves(driver, checkpoint)
    assert refusals


def test_a_step_that_hangs_fails_health_and_holds_up_no_caller(checkpoint, monkeypatch):
    monkeypatch.setattr(inbox, "GRACE", 0)
    entered, released = threading.Event(), threading.Event()
    driver = threaded_driver(
        checkpoint, lambda plan: (entered.set(), released.wait(PATIENCE)), step_timeout=0.05
    )
    try:
        handle = driver.submit(PROMPT)
        entered.wait(PATIENCE)
        for call in driver.sleep, lambda: driver.update_weights(checkpoint), driver.check_health:
            with pytest.raises(EngineError, match="held up by a step"):
                call()
        driver.close()
        assert "held up by a step" in handle.result(0).outputs[0].error
    finally:
        released.set()
    assert not driver.is_sleeping


def test_an_update_does_not_wait_for_ever_behind_another(checkpoint):
    with threaded_driver(checkpoint, step_timeout=0.05) as driver:

        def stalled():
            with pytest.raises(WeightUpdateError, match="another update is still under way"):
                in_background(driver.update_weights, checkpoint).result(PATIENCE)
            yield NORM, torch.ones(72)

        assert driver.update_weights(stalled()) == "1"


def test_a_dead_idle_rank_is_found_although_calls_keep_coming(checkpoint):
    with threaded_driver(checkpoint) as driver:
        Killer(driver).kill()
        eventually(lambda: driver.abort() or driver.stats().restarts)
        assert_serves(driver, checkpoint)
