"""One rank in the driver's own process, with no Ray."""

import contextlib
import gc
import os
import socket
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tokenshard.api.errors import ConfigError, WorkerError
from tokenshard.collectives.group import SoloGroup
from tokenshard.executors.base import Executor
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.workers.devices import resolve_device, return_free_memory
from tokenshard.workers.worker import Worker

T = TypeVar("T")


class InlineExecutor(Executor):
    """Steps run on the calling thread, so nothing can interrupt one at `step_timeout`."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup, self._device = setup, resolve_device(setup.config)
        if self._device.type == "cuda":  # under torchrun, each process has chosen its own GPU
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._run(self._start)

    def allocate_cache(self, num_blocks: int) -> None:
        self._run(lambda: self._worker.allocate_cache(num_blocks))

    def launch(self, plan: StepPlan) -> None:
        self._run(lambda: self._worker.launch(plan))

    def collect(self) -> list[StepResult]:
        return [self._run(lambda: self._worker.collect())]

    def check_health(self) -> None:
        """A rank in this process cannot die alone."""

    def call(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> list[T]:
        return [self._run(lambda: method(self._worker.maintenance, *args, **kwargs))]

    def restart(self, setup: WorkerSetup | None = None) -> None:
        self._setup = setup or self._setup
        vars(self).pop("_worker", None)
        gc.collect()  # the successor needs the memory, even if the worker is part of a cycle
        self.close()
        self._run(self._start)

    def close(self) -> None:
        if "_worker" in vars(self):
            vars(self).pop("_worker").close()
        # A GPU that has faulted refuses every call.
        with contextlib.suppress(RuntimeError), self._on_device():
            return_free_memory(self._device)

    def _start(self) -> None:
        self._worker = Worker(self._setup, SoloGroup(), self._device)
        info = WorkerInfo(
            rank=0,
            node=socket.gethostname(),
            pid=os.getpid(),
            device=str(self._device),
            platform=self._worker.platform,
            is_faster_in_bfloat16=self._worker.is_faster_in_bfloat16,
            max_kv_blocks=self._worker.max_kv_blocks(),
        )
        self.workers = [info]

    def _run(self, work: Callable[[], T]) -> T:
        try:
            with self._on_device():
                return work()
        except ConfigError:
            raise
        except Exception as error:
            failure = WorkerError(f"rank 0 raised {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc().rstrip())
        # Raised out here, it has no link to the frames that failed, which hold the worker's memory.
        raise failure

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """The current CUDA device belongs to a thread, and the engine's starts at device 0."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.device(self._device) if is_cuda else contextlib.nullcontext()
