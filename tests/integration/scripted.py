"""Ranks with a real process group and no model, that fail when a plan tells them to."""

import collections
import enum
import os
import signal
import threading
import time

import msgspec
import torch

from tokenshard.api.config import DType, EngineConfig
from tokenshard.executors.ray.actor import RankActor
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerSetup


class Act(enum.IntEnum):
    NOTHING = 0
    RAISE = 1
    DIE = 2
    FREEZE = 3
    DAWDLE = 4
    AWAIT_COLLECT = 5  # of the step before


def plan(number, act=Act.NOTHING, rank=0, padding=0):
    """Step `number`, in which `rank` does `act` while the others wait in a collective."""
    script = [act, rank, *[0] * padding]
    empty = {field.name: [] for field in msgspec.structs.fields(StepPlan) if field.required}
    return StepPlan(**empty | {"left": script, "max_length": number})


def calls_seen(result):
    return bytes(result.direct).decode()


def worker_setup(**config):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "max_positions"], 1)
    unused = {"family": "none", "head_weight": "none", "states": {}, "details": {}}
    spec = sizes | unused | {"max_tensor_parallel_size": 8, "dtype": DType.FLOAT32}
    return WorkerSetup(
        config=msgspec.convert({"model": "none"} | config, EngineConfig),
        spec=ModelSpec(**spec),
        checkpoint="none",
        revision=None,
        max_model_len=1,
        undrawable_ids=[],
    )


class ScriptedWorker:
    def __init__(self, group, device, runs_ahead):
        print("a worker's chatter", flush=True)
        self.runs_ahead, self.maintenance = runs_ahead, None
        self.platform = f"{torch.get_num_threads()} threads"
        self.is_faster_in_bfloat16 = False
        self._group, self._device = group, device
        self._calls, self._gathered = [], collections.deque()
        self._collected = collections.defaultdict(threading.Event)  # by step

    def max_kv_blocks(self):
        return 1

    def allocate_cache(self, num_blocks):
        pass

    def close(self):
        pass

    def launch(self, plan):
        self._calls.append(f"launch{plan.max_length}")
        act, rank = plan.left[:2]
        if act == Act.AWAIT_COLLECT:
            assert self._collected[plan.max_length - 1].wait(60), "collecting waits for this launch"
        if rank == self._group.rank:
            perform(act)
        block = torch.tensor([plan.max_length, self._group.rank], device=self._device)
        self._gathered.append((plan.max_length, self._group.all_gather(block)))

    def collect(self):
        number, gathered = self._gathered.popleft()
        self._calls.append(f"collect{number}")
        self._collected[number].set()
        return StepResult(
            gathered=memoryview(bytes(gathered.flatten().tolist())),
            direct=memoryview(" ".join(self._calls).encode()),
            faults=[],
        )


def perform(act):
    match act:
        case Act.RAISE:
            raise ZeroDivisionError("as scripted")
        case Act.DIE:
            os.kill(os.getpid(), signal.SIGKILL)
        case Act.FREEZE:
            os.kill(os.getpid(), signal.SIGSTOP)
        case Act.DAWDLE:
            time.sleep(600)


def nap(maintenance, seconds):
    """For `Executor.call`: work that is slow, on a rank that is well."""
    time.sleep(seconds)
    return "rested"


class InOrderActor(RankActor):
    def build_worker(self, setup, group, device):
        return ScriptedWorker(group, device, runs_ahead=False)


class RunAheadActor(RankActor):
    def build_worker(self, setup, group, device):
        return ScriptedWorker(group, device, runs_ahead=True)


class RunAheadModelActor(RankActor):
    """The real worker, called in the order that it is on CUDA."""

    def build_worker(self, setup, group, device):
        worker = super().build_worker(setup, group, device)
        worker.runs_ahead = True
        return worker
