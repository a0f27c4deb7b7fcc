"""An engine whose ranks are plain processes, over a backend of choice. It needs no Ray."""

from unittest import mock

import torch

from tests.forks import new_process
from tokenshard import Driver, EngineConfig, decode, encode
from tokenshard.collectives.symmetric import with_symmetric_memory
from tokenshard.collectives.torch_group import Rendezvous, TorchGroup
from tokenshard.executors.base import Executor
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.workers.devices import resolve_device
from tokenshard.workers.worker import Worker

LOOPBACK = "127.0.0.1"
TIMEOUT = 240.0


class Rank:
    """The one rank of a child process."""

    @classmethod
    def start(cls, rank, encoded, url, backend):
        setup = decode(encoded, WorkerSetup)
        device = resolve_device(setup.config, rank if backend == "nccl" else 0)
        size = setup.config.tensor_parallel_size
        torch.set_num_threads(1)
        cls.group = TorchGroup(
            url,
            rank=rank,
            size=size,
            host=LOOPBACK,
            device=device,
            timeout=TIMEOUT,
            backend=backend,
        )
        cls.worker = Worker(setup, with_symmetric_memory(cls.group, LOOPBACK, device), device)
        facts = {"platform": cls.worker.platform, "max_kv_blocks": cls.worker.max_kv_blocks()}
        return WorkerInfo(rank=rank, node=LOOPBACK, pid=0, device=str(device), **facts)

    @classmethod
    def allocate_cache(cls, num_blocks):
        cls.worker.allocate_cache(num_blocks)

    @classmethod
    def launch(cls, plan):
        cls.worker.launch(decode(plan, StepPlan))

    @classmethod
    def collect(cls):
        return encode(cls.worker.collect())

    @classmethod
    def call(cls, method, args):
        return method(cls.worker.maintenance, *args)

    @classmethod
    def close(cls):
        cls.worker.close()
        cls.group.close()


class ProcessExecutor(Executor):
    def __init__(self, setup, backend):
        ranks = range(setup.config.tensor_parallel_size)
        self._pools = [new_process() for _ in ranks]
        self._rendezvous = Rendezvous(LOOPBACK)
        arguments = encode(setup), self._rendezvous.url, backend
        self.workers = _results([self._pools[r].submit(Rank.start, r, *arguments) for r in ranks])

    def _each(self, method, *args):
        return _results([pool.submit(method, *args) for pool in self._pools])

    def allocate_cache(self, num_blocks):
        self._each(Rank.allocate_cache, num_blocks)

    def launch(self, plan):
        self._each(Rank.launch, encode(plan))

    def collect(self):
        return [decode(result, StepResult) for result in self._each(Rank.collect)]

    def call(self, method, *args):
        return self._each(Rank.call, method, args)

    def check_health(self):
        pass

    def close(self):
        self._each(Rank.close)
        while self._pools:
            self._pools.pop().shutdown()


def _results(futures):
    return [future.result(TIMEOUT) for future in futures]


def process_driver(model, backend, **settings):
    with mock.patch(
        "tokenshard.driver.replicas.host.start_executor",
        lambda setup, placement: ProcessExecutor(setup, backend),
    ):
        return Driver(EngineConfig(model, **settings))
