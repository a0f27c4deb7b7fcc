"""The Ray executor by itself, over ranks that fail on cue."""

import contextlib
import os
import signal
import time

import pytest
import ray
import torch

from tests.integration.clusters import live_groups
from tests.integration.processes import assert_ended, eventually
from tests.integration.scripted import (
    Act,
    InOrderActor,
    RunAheadActor,
    calls_seen,
    nap,
    plan,
    worker_setup,
)
from tokenshard.api.errors import ConfigError, WorkerError
from tokenshard.executors.ray import RayExecutor, ranks

pytestmark = pytest.mark.usefixtures("private_ray")

STEP_TIMEOUT = 2
NEVER = 1e6  # a test that waited for this deadline would time out


@pytest.fixture
def start(monkeypatch, device):
    with contextlib.ExitStack() as stack:

        def start(actor, size, **config):
            if device == "cuda" and torch.cuda.device_count() < size:
                pytest.skip(f"needs {size} GPUs")
            monkeypatch.setattr(ranks, "RankActor", actor)
            executor = RayExecutor(worker_setup(tensor_parallel_size=size, device=device, **config))
            stack.callback(executor.close)
            executor.allocate_cache(1)
            return executor

        yield start


def run_three_steps(executor):
    """As the engine does, with one step in flight. The second plan is too large to go inline."""
    executor.launch(plan(1))
    executor.launch(plan(2, padding=200_000))
    results = [executor.collect()]
    executor.launch(plan(3))
    results += [executor.collect(), executor.collect()]
    size = len(executor.workers)
    for number, by_rank in enumerate(results, start=1):
        everyone = bytes(value for rank in range(size) for value in (number, rank))
        assert [bytes(result.gathered) for result in by_rank] == [everyone] * size
    return {calls_seen(result) for result in results[-1]}


def failure_of(executor, act, rank):
    """The error from a step in which `rank` does `act`."""
    executor.launch(plan(8, act, rank))
    executor.launch(plan(9))
    with pytest.raises(WorkerError) as raised:
        executor.collect()
    return raised.value


def name(executor, rank):
    return f"rank {rank} (pid {executor.workers[rank].pid} on 127.0.0.1)"


def restart(executor):
    old = [worker.pid for worker in executor.workers]
    executor.restart()
    executor.allocate_cache(1)
    assert_ended(old)


def test_a_rank_that_raises_or_dies_is_named_at_once_and_replaced_in_place(start, monkeypatch):
    executor = start(InOrderActor, 2, step_timeout=NEVER)
    [group] = live_groups()
    cores = min(ray.cluster_resources()["CPU"], len(os.sched_getaffinity(0)))
    assert {w.platform for w in executor.workers} == {f"{max(1, int(cores // 2))} threads"}
    assert run_three_steps(executor) == {"launch1 collect1 launch2 collect2 launch3 collect3"}

    error = failure_of(executor, Act.RAISE, rank=1)
    assert str(error) == f"{name(executor, 1)} raised ZeroDivisionError: as scripted"
    assert "in perform" in error.__notes__[0]

    monkeypatch.setattr(ranks, "RankActor", RunAheadActor)
    restart(executor)
    assert [g["placement_group_id"] for g in live_groups()] == [group["placement_group_id"]]
    run_three_steps(executor)
    # A step is collected during the next one's launch, and before the driver waits for it.
    executor.launch(plan(4))
    executor.launch(plan(5, Act.AWAIT_COLLECT))
    assert executor.call(nap, 0) == ["rested"] * 2
    assert [bytes(executor.collect()[0].gathered)[0] for _ in range(2)] == [4, 5]

    # Over gloo rank 0 fails too, and is the first to say so.
    error = failure_of(executor, Act.DIE, rank=1)
    assert str(error).startswith(f"{name(executor, 1)} died: its process crashed or was killed")
    assert "rank 0" not in str(error)

    executor.close()
    executor.close()
    assert_ended(worker.pid for worker in executor.workers)


@pytest.mark.slow
@pytest.mark.parametrize("actor", [InOrderActor, RunAheadActor])
def test_of_three_ranks_the_one_that_raises_is_named(start, actor):
    executor = start(actor, 3, step_timeout=NEVER)
    error = failure_of(executor, Act.RAISE, rank=2)
    assert str(error) == f"{name(executor, 2)} raised ZeroDivisionError: as scripted"


def health_error(executor):
    try:
        executor.check_health()
    except WorkerError as error:
        return str(error)
    return None


@pytest.mark.slow
def test_a_slow_rank_is_told_from_a_hung_a_stopped_and_a_dead_one(start):
    """One pair of ranks goes from bad to worse, which saves starting a pair for each state."""
    executor = start(InOrderActor, 2, step_timeout=STEP_TIMEOUT, startup_timeout=NEVER)
    assert [health_error(executor) for _ in range(3)] == [None] * 3
    assert executor.call(nap, STEP_TIMEOUT + 0.5) == ["rested"] * 2

    missed = f", and missed step_timeout ({STEP_TIMEOUT} s)"
    started = time.monotonic()
    error = failure_of(executor, Act.DAWDLE, rank=1)
    assert time.monotonic() - started > STEP_TIMEOUT
    assert str(error).startswith(f"{name(executor, 1)} got stuck in perform (")
    assert str(error).endswith(missed)

    os.kill(executor.workers[0].pid, signal.SIGSTOP)
    with pytest.raises(WorkerError) as raised:
        executor.call(nap, 0)  # as in an update, or in sleep
    assert str(raised.value) == f"{name(executor, 0)} stopped answering{missed}"
    assert health_error(executor) == str(raised.value)

    os.kill(executor.workers[1].pid, signal.SIGKILL)
    eventually(lambda: health_error(executor).startswith(f"{name(executor, 1)} died"))
    executor.close()
    assert_ended(worker.pid for worker in executor.workers)


def test_a_start_that_misses_its_deadline_leaves_nothing(start):
    with pytest.raises(WorkerError, match=r"missed startup_timeout \(0.1 s\)"):
        start(InOrderActor, 1, startup_timeout=0.1)


def test_a_machine_with_too_few_gpus_is_refused_without_waiting():
    gpus = int(ray.cluster_resources().get("GPU", 0))
    setup = worker_setup(device="cuda", tensor_parallel_size=gpus + 1, placement_timeout=600)
    complaint = f"they need {gpus + 1} GPU, and Ray has {gpus},.* with --device cpu"
    with pytest.raises(ConfigError, match=complaint):
        RayExecutor(setup)
