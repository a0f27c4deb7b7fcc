"""Ways to stop an engine at a known point, and to kill ranks that run on threads."""

import threading
import time
from concurrent.futures import Future

from tests.ranks import executor_of, threaded_driver
from tokenshard.api.errors import WorkerError
from tokenshard.driver.control.pause import PauseCause, PauseMode

PATIENCE = 120  # seconds after which a test counts a call as hung


def in_background(function, *args):
    """On a daemon thread, so that a call which hangs fails its test and no more."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function(*args))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def freeze(driver):
    """What `pause("keep")` does, for a hook on the engine's thread, which cannot call that."""
    controls = driver.engine.controls
    controls._in_effect[PauseCause.PAUSE] = PauseMode.KEEP
    controls._update_modes()


def freeze_after(steps, model, prompt, params, **settings):
    """A driver that is paused, and a request that it has run for exactly `steps` steps."""
    plans, frozen = [], threading.Event()

    def on_launch(plan):
        plans.append(plan)
        if len(plans) == steps:
            freeze(driver)
            frozen.set()

    driver = threaded_driver(model, on_launch, **settings)
    handle = driver.submit(prompt, params)
    frozen.wait()
    return driver, handle


class Stepper:
    """A driver that is paused with its state kept, except while it runs a given count of steps."""

    def __init__(self, model, **settings):
        self._left, self._frozen = 0, threading.Event()
        self.driver = threaded_driver(model, self._on_launch, **settings)
        self.driver.pause("keep", clear_cache=False)

    def __enter__(self):
        return self.driver, self._advance

    def __exit__(self, *_):
        self.driver.close()

    def _advance(self, steps):
        self._left = steps
        self._frozen.clear()
        self.driver.resume()
        assert self._frozen.wait(PATIENCE)
        self.driver.pause("keep", clear_cache=False)

    def _on_launch(self, plan):
        self._left -= 1
        if not self._left:
            freeze(self.driver)
            self._frozen.set()


def settle(driver):
    """Wait until every replica has reported all that it has done."""
    driver.pause("keep", clear_cache=False)
    driver.resume()


class Killer:
    """Makes a driver's executor behave as Ray's does once a rank is dead, until it restarts."""

    def __init__(self, driver, replica=0):
        self.dead, self._countdown = False, None
        self.fatal_methods = []  # of Maintenance, in order: the rank dies just after running each
        self.may_restart = threading.Event()
        self.may_restart.set()
        executor = executor_of(driver, replica)
        for name in "allocate_cache", "launch", "collect", "check_health", "call":
            setattr(executor, name, self._mortal(getattr(executor, name)))
        restart = executor.restart

        def revive(setup):
            assert self.may_restart.wait(PATIENCE)
            restart(setup)
            self.dead = False

        executor.restart = revive

    def kill(self, after=0):
        """Now, or at the end of so many more calls to the executor."""
        self.dead, self._countdown = self.dead or not after, after or None

    def disarm(self):
        self._countdown = None

    def _mortal(self, method):
        def call(*args):
            result = None if self.dead else method(*args)
            if countdown := self._countdown:
                self.kill(countdown - 1)
            if not self.dead and args and args[0] in self.fatal_methods[:1]:
                self.dead = bool(self.fatal_methods.pop(0))
            if self.dead:
                raise WorkerError("rank 1 died")
            return result

        return call
