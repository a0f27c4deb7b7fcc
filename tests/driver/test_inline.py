"""The inline executor's recovery and its choice of GPU, checked without a GPU."""

import contextlib
import threading
import weakref
from unittest import mock

import torch

from tests.compare import assert_same
from tests.driver.faults import PATIENCE, in_background
from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.collectives import broadcast
from tokenshard.executors import inline
from tokenshard.training import WeightSender
from tokenshard.workers.worker import Worker


def test_a_failed_worker_is_freed_before_its_successor_is_built(checkpoint, driver, monkeypatch):
    built, survivors, failures = [], [], []

    class Fragile(Worker):
        def __init__(self, *args):
            survivors.extend(worker for worker in built if worker())
            built.append(weakref.ref(self))
            self.cycle = self
            super().__init__(*args)

        def launch(self, plan):
            if failures and failures.pop():
                raise torch.OutOfMemoryError("as scripted")
            super().launch(plan)

    monkeypatch.setattr(inline, "Worker", Fragile)
    params = SamplingParams(seed=1, logprobs=1)
    with Driver(EngineConfig(checkpoint, executor="inline", num_kv_blocks=8)) as failing:
        failures.append(True)
        assert_same(failing.generate([5, 6], params), driver.generate([5, 6], params))
    assert (len(built), survivors) == (2, [])


class CurrentDevice(threading.local):
    """As in CUDA, each thread has its own, and starts at 0."""

    index = 0

    def set(self, device):
        self.index = device.index

    @contextlib.contextmanager
    def using(self, device):
        before, self.index = self.index, device.index
        yield
        self.index = before

    def installed(self):
        return mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: self.index,
            set_device=self.set,
            device=self.using,
            synchronize=mock.DEFAULT,
        )


def test_an_inline_rank_runs_on_the_callers_gpu_from_any_thread(driver, monkeypatch):
    current, worker = CurrentDevice(), mock.Mock()
    worker.return_value.collect = lambda: current.index
    monkeypatch.setattr(inline, "Worker", worker)
    with current.installed():
        current.index = 3
        executor = inline.InlineExecutor(driver.engine.model.setup)
        assert in_background(executor.collect).result(PATIENCE) == [3]
    assert worker.call_args.args[2] == torch.device(executor.workers[0].device)
    assert executor.workers[0].device == "cuda:3"


def test_a_sender_sends_from_the_callers_gpu(monkeypatch):
    current, seen = CurrentDevice(), []
    monkeypatch.setattr(broadcast, "send", lambda *args: seen.append((args[3], current.index)))
    with current.installed():
        current.index = 7
        sender = WeightSender(1, device="cuda")
        sender.send({"a": torch.ones(1)})
        sender.wait()
    assert seen == [(torch.device("cuda:7"), 7)]
