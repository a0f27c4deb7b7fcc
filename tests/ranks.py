"""Real workers on threads of the test's process. They start in milliseconds, where Ray takes
seconds, so that many TP configurations can be tried. tests/integration runs the real thing."""

import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from tokenshard import ConfigError, Driver, EngineConfig, decode, encode
from tokenshard.api.errors import WorkerError
from tokenshard.collectives.local import LocalGroup
from tokenshard.driver.replicas.core_client import RemoteCore
from tokenshard.driver.replicas.host import LoneHost, ReplicaHost
from tokenshard.executors.base import Executor
from tokenshard.kernels import kernels_for
from tokenshard.kernels.cache_formats import CODES, NAN_CODE
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.scheduler.core import EngineCore
from tokenshard.scheduler.process import CoreLoop
from tokenshard.workers import worker as worker_module
from tokenshard.workers.worker import Worker

PLAINEST = {"async_scheduling": False, "enable_prefix_caching": False, "max_num_seqs": 1}
ANYWHERE = {"node": "", "pid": 0, "device": "cpu", "platform": "", "max_kv_blocks": 4096}


class ThreadGroup:
    """Collectives that only Python can call, as strict about shapes as gloo and NCCL."""

    def __init__(self, rank, board, barrier):
        self.rank, self.size = rank, len(board)
        self._board, self.barrier = board, barrier
        self.calls, self._gathered = [], []

    def _swap(self, name, value):
        self.calls.append(name)
        self._board[self.rank] = name, value
        self.barrier.wait()
        names, values = zip(*self._board, strict=True)
        self.barrier.wait()
        assert set(names) == {name}
        return values

    def all_gather(self, block):
        """Spoils the result before the last, as a group that reuses two buffers would."""
        self._gathered.append(torch.stack(self._swap("all_gather", block.clone())))
        if len(self._gathered) > 2:
            self._gathered.pop(0).untyped_storage().fill_(255)
        return self._gathered[-1]

    def all_to_all(self, flat, send, receive):
        parts = [sent[self.rank] for sent in self._swap("all_to_all", flat.clone().split(send))]
        assert [len(part) for part in parts] == list(receive)
        return torch.cat(parts)

    def all_reduce(self, block):
        return sum(self._swap("all_reduce", block.clone()))


class Ranks:
    """Runs a function on every rank of a group at once."""

    def __init__(self, size, local=False):
        board, self._barrier = [None] * size, threading.Barrier(size, timeout=120)
        self.groups = [ThreadGroup(rank, board, self._barrier) for rank in range(size)]
        if local:
            memory = torch.zeros(LocalGroup.nbytes(size, 2), dtype=torch.uint8)
            self.groups = [LocalGroup(memory, rank, size, 2, timeout=120) for rank in range(size)]
        self._pool = ThreadPoolExecutor(size, initializer=torch.set_num_threads, initargs=(1,))

    def run(self, function):
        errors = []

        def guarded(group):
            try:
                return function(group)
            except Exception as error:
                errors.append(error)
                self._barrier.abort()
                if isinstance(group, LocalGroup):
                    group._channels.is_broken[0] = 1

        results = list(self._pool.map(guarded, self.groups))
        if errors:
            raise errors[0]
        return results


def shares_memory(size):
    """Even sizes stand for one machine's CPU ranks, and odd ones for gloo and NCCL.

    So a test that compares sizes compares the transports too.
    """
    return size % 2 == 0 and worker_module.kernels_for is kernels_for


class ThreadExecutor(Executor):
    def __init__(self, setup, on_launch):
        self._setup, self._on_launch = decode(encode(setup), WorkerSetup), on_launch
        self.messages = []  # that a core of several has been sent, as (method's name, arguments)
        self.restart()

    def restart(self, setup=None):
        self._setup = setup or self._setup
        size = self._setup.config.tensor_parallel_size
        self._ranks = Ranks(size, shares_memory(size))
        self._workers = self._ranks.run(lambda g: Worker(self._setup, g, torch.device("cpu")))
        self.workers = [
            WorkerInfo(rank=rank, replica=self._setup.replica, **ANYWHERE)
            for rank in range(len(self._workers))
        ]

    def _each(self, call):
        try:
            return self._ranks.run(lambda group: call(self._workers[group.rank]))
        except ConfigError:
            raise
        except Exception as error:
            raise WorkerError(f"a rank raised {error!r}") from error

    def allocate_cache(self, num_blocks):
        self._each(lambda worker: worker.allocate_cache(num_blocks))
        for worker in self._workers:  # what a block held before must never matter
            for pool in worker._states.pools.values():
                for field in pool.fields:
                    bad = NAN_CODE if field.dtype == CODES else 2**30
                    field.fill_(torch.nan if field.is_floating_point() else bad)

    def launch(self, plan):
        self._on_launch(plan)
        message = encode(plan)
        self._each(lambda worker: worker.launch(decode(message, StepPlan)))

    def collect(self):
        return [decode(encode(worker.collect()), StepResult) for worker in self._workers]

    def call(self, method, *args):
        return self._each(lambda worker: method(worker.maintenance, *args))

    def check_health(self):
        pass

    def close(self):
        self._workers = []


class ThreadCoreProcess:
    """A replica's core on a thread. Messages are pickled, as they are between processes."""

    def __init__(self):
        self._loop = None

    def start(self, setup, executor, num_blocks):
        self._executor = executor
        self._loop = CoreLoop(EngineCore(setup, executor, num_blocks))

    def send(self, messages):
        self._loop.send(pickle.loads(pickle.dumps(messages)))
        self._executor.messages += [(method.__name__, args) for method, args in messages]

    def next_outputs(self):
        return self._loop.next_outputs()

    def close(self):
        if self._loop:
            self._loop.close()


class ThreadHost(ReplicaHost):
    def __init__(self, config, on_launch):
        self._config, self._on_launch = config, on_launch

    def start_executor(self, setup):
        return ThreadExecutor(setup, self._on_launch)

    def open_core(self, replica, wake):
        return RemoteCore(ThreadCoreProcess(), self._config.step_timeout, wake)


@contextlib.contextmanager
def ranks_on_threads(on_launch=lambda plan: None):
    def open_host(config, placement):
        host = ThreadHost(config, on_launch)
        if config.data_parallel_size > 1:
            return host
        lone = LoneHost(placement)
        lone.start_executor = host.start_executor
        return lone

    with mock.patch("tokenshard.driver.engine.open_host", open_host):
        yield


def workers_of(driver, replica=0):
    """A replica's `WorkerGroup`. Tests that must reach below the driver do so through here."""
    engine = driver.engine if isinstance(driver, Driver) else driver
    return engine.pool.replicas[replica].workers


def executor_of(driver, replica=0):
    return workers_of(driver, replica).executor


def threaded_driver(model, on_launch=lambda plan: None, **settings):
    """`on_launch` runs before each step, on the thread that plans it, so timing is repeatable."""
    threads = torch.get_num_threads()
    with ranks_on_threads(on_launch):
        driver = Driver(EngineConfig(model, **settings))
    torch.set_num_threads(threads)
    return driver


def run(model, prompts, params, **settings):
    with threaded_driver(model, **settings) as driver:
        return driver.generate(prompts, params)
