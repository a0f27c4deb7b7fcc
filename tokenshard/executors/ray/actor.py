"""The process of one rank: a `Worker` on a step thread, and two more threads beside it.

One collects a step's results from a GPU while the next step is being launched. The other reports
on both.
"""

import functools
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import msgspec
import psutil
import ray
import torch

from tokenshard.api.codec import decode, encode
from tokenshard.api.config import Device
from tokenshard.api.errors import ConfigError
from tokenshard.collectives.group import Group, SoloGroup
from tokenshard.collectives.symmetric import with_symmetric_memory
from tokenshard.collectives.torch_group import CollectiveError, Rendezvous, TorchGroup
from tokenshard.executors.base import Backups
from tokenshard.executors.ray.beside import GPU_VARIABLE
from tokenshard.executors.ray.cores import take_own_cores
from tokenshard.executors.ray.messages import (
    CoreShare,
    Fault,
    FaultKind,
    Location,
    RankStatus,
    Ready,
)
from tokenshard.protocol.plan import StepPlan, StepResult
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.workers.devices import resolve_device
from tokenshard.workers.maintenance import Maintenance
from tokenshard.workers.worker import Worker

if TYPE_CHECKING:
    from tokenshard.collectives.local import LocalGroup

COLLECT_THREAD, STATUS_THREAD = "collect", "status"
# The driver's deadlines must pass first: it can name the culprit, and a collective cannot.
COLLECTIVE_GRACE = 60.0

P = ParamSpec("P")


def guarded(
    method: Callable[Concatenate["RankActor", P], object],
) -> Callable[Concatenate["RankActor", P], bytes | None]:
    """Reply with the method's result, encoded, or with None from the first failure on.

    The failure is kept for `status`. Raised, it would reach the driver wrapped by Ray, and the
    calls that are already queued would run on a broken worker.
    """

    @functools.wraps(method)
    def call(self: "RankActor", /, *args: P.args, **kwargs: P.kwargs) -> bytes | None:
        if self._fault is not None:
            return None
        self._busy_threads.append(threading.get_ident())
        try:
            return encode(method(self, *args, **kwargs))
        except Exception as error:
            self._fault = self._fault or _describe(error)
            return None
        finally:
            self._busy_threads.remove(threading.get_ident())

    return call


class RankActor:
    """The driver calls `locate`, `open_rendezvous` (on rank 0), `start`, and then the rest.

    Ray runs the constructor on another thread than these, and the current CUDA device and
    thread counts belong to a thread, so the constructor leaves torch alone.
    """

    def __init__(self, setup: bytes, rank: int, log_level: int) -> None:
        gc.freeze()  # The imports' objects are no garbage, and searching them is slow.
        # Ray repeats a worker's standard output on the driver's, which is for results.
        sys.stdout.flush()
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._setup = decode(setup, WorkerSetup)
        self._rank = rank
        if rank == self._setup.replica == 0:  # The other ranks would only repeat its progress.
            show_log(log_level)
        self._joined: TorchGroup | None = None
        self._local: LocalGroup | None = None
        self._fault: Fault | None = None
        self._busy_threads: list[int] = []
        self._launches = threading.Semaphore(0)  # that have ended and are not yet collected

    @guarded
    def locate(self) -> Location:
        config = self._setup.config
        if gpu_ids := ray.get_gpu_ids() or os.environ.get(GPU_VARIABLE, "").split():
            self._device = resolve_device(config, gpu_index(str(gpu_ids[0])))
        else:
            self._device = resolve_device(msgspec.structs.replace(config, device=Device.CPU))
        node_id = ray.get_runtime_context().get_node_id()
        return Location(
            node_id=node_id,
            host=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            device=str(self._device),
            cores=_cores(node_id),
        )

    @guarded
    def open_rendezvous(self) -> str:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.url

    @guarded
    def start(self, rendezvous_url: str | None, share: CoreShare) -> Ready:
        config, host = self._setup.config, ray.util.get_node_ip_address()
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        else:
            take_own_cores(share.index, share.ranks)
        torch.set_num_threads(share.threads)
        group: Group = SoloGroup()
        if rendezvous_url is not None:
            timeout = max(config.startup_timeout, config.step_timeout) + COLLECTIVE_GRACE
            joined = TorchGroup(
                rendezvous_url,
                rank=self._rank,
                size=config.tensor_parallel_size,
                host=host,
                device=self._device,
                timeout=timeout,
            )
            self._joined = joined
            group = self._fastest_group(joined, host, timeout)
        self._worker = self.build_worker(self._setup, group, self._device)
        info = WorkerInfo(
            rank=self._rank,
            replica=self._setup.replica,
            node=host,
            pid=os.getpid(),
            device=str(self._device),
            platform=self._worker.platform,
            is_faster_in_bfloat16=self._worker.is_faster_in_bfloat16,
            max_kv_blocks=self._worker.max_kv_blocks(),
        )
        return Ready(info=info, runs_ahead=self._worker.runs_ahead)

    def _fastest_group(self, joined: TorchGroup, host: str, timeout: float) -> Group:
        if self._device.type == "cuda":
            return with_symmetric_memory(joined, host, self._device)
        # This loads Numba, which a rank on a GPU does not need.
        from tokenshard.collectives.local import LocalGroup, with_shared_memory

        group = with_shared_memory(joined, ray.get_runtime_context().get_node_id(), timeout)
        self._local = group if isinstance(group, LocalGroup) else None
        return group

    def build_worker(self, setup: WorkerSetup, group: Group, device: torch.device) -> Worker:
        return Worker(setup, group, device)

    @guarded
    def allocate_cache(self, num_blocks: int) -> None:
        self._worker.allocate_cache(num_blocks)

    def launch(self, plan: bytes) -> None:
        self._launch(plan)
        self._launches.release()

    @ray.method(concurrency_group=COLLECT_THREAD)
    def collect(self) -> bytes | None:
        """The call may arrive before its `launch` has ended, or even begun."""
        self._launches.acquire()
        return self._collect()

    @guarded
    def _launch(self, plan: bytes) -> None:
        self._worker.launch(decode(plan, StepPlan))

    @guarded
    def _collect(self) -> StepResult:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        return self._worker.collect()

    @guarded
    def step(self, plan: bytes) -> StepResult:
        """Both halves in one call, for a worker that does not run ahead."""
        self._worker.launch(decode(plan, StepPlan))
        return self._worker.collect()

    @guarded
    def maintenance(self, method: Callable[..., object], arguments: tuple[Any, Any]) -> object:
        args, kwargs = arguments
        return method(self._worker.maintenance, *args, **kwargs)

    def export_staged(self, names: list[str]) -> object:
        """Not encoded, so that Ray stores the arrays as they are. The next call shows a fault."""
        try:
            return self._worker.maintenance.export_staged(names)
        except Exception as error:
            self._fault = self._fault or _describe(error)
            return None

    @guarded
    def leave_group(self) -> None:
        self._worker.close()
        if self._joined:
            self._joined.close()

    @ray.method(concurrency_group=STATUS_THREAD)
    def status(self) -> bytes:
        threads = self._busy_threads[:1]  # the one that has been busy for longest
        frame = sys._current_frames().get(threads[0]) if threads else None
        stack = [] if frame is None else traceback.extract_stack(frame)
        status = RankStatus(
            collectives=sum(group.collectives for group in (self._joined, self._local) if group),
            stack=[f"{entry.name} ({entry.filename}:{entry.lineno})" for entry in stack],
            fault=self._fault,
        )
        return encode(status)


def stage_from_object_store(maintenance: Maintenance, backups: Backups) -> str | None:
    """Each backup has a reference for each rank."""
    try:
        own = ((ray.get(refs[maintenance.rank]), names) for refs, names in backups)
        return maintenance.stage_exported(own)
    except ray.exceptions.RayError as error:  # their node has gone
        return f"Ray has lost the backup of an update ({type(error).__name__})"


def show_log(level: int) -> None:
    """Print the package's records from `level` on, unless the job has set up its workers' logs."""
    package = logging.getLogger("tokenshard")
    package.setLevel(level)
    if not package.hasHandlers():
        package.addHandler(logging.StreamHandler())


def gpu_index(gpu_id: str) -> int:
    """Ray names a GPU as the node's CUDA_VISIBLE_DEVICES does; torch counts along that list."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(gpu_id) if visible else int(gpu_id)


def _cores(node_id: str) -> int:
    """Ray's count knows a container's quota and the operator's wish, but not CPU affinity."""
    node: dict[str, Any] = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return int(min(node["Resources"].get("CPU", 1), usable or 1))


def _describe(error: Exception) -> Fault:
    kind, message = FaultKind.OWN, f"{type(error).__name__}: {error}"
    if isinstance(error, ConfigError):
        kind, message = FaultKind.CONFIG, str(error)
    elif isinstance(error, CollectiveError):
        kind = FaultKind.COLLECTIVE
    return Fault(kind=kind, message=message, traceback="".join(traceback.format_exception(error)))
