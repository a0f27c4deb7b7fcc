"""A GPU that holds no data, and objects to whatever would make the host wait for a real one.

torch's fake tensors already raise when they are read, or are mixed with host tensors. This adds the
quieter waits: blocking copies, copies from pageable memory, and host values in an indexing.
It also lists what is launched, inside graphs and outside them, deals out streams as torch does, and
counts the memory that is allocated and pinned.
"""

import collections
import contextlib
import itertools
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenshard.kernels import transfer
from tokenshard.kernels.cuda import recording, runtime
from tokenshard.weights.checkpoint import DummyCheckpoint
from tokenshard.workers import forward, worker

DEVICE = torch.device("cuda", 0)
MEMORY = 80 << 30
STREAMS = 32  # of each priority
aten = torch.ops.aten


class HiddenWait(AssertionError):
    pass


class StreamClash(AssertionError):
    pass


class StaleGather(AssertionError):
    pass


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...] = ()  # of a Triton kernel


class FakeGPU:
    def __init__(self):
        self.strict = False  # start-up may wait
        self.binaries = set()  # what Triton would have compiled
        self.launches = []  # outside graphs, or of the graph that is being captured
        self.replayed = []  # the launches of each graph that was replayed
        self.capturing = False
        self.generator = _Generator(state="the default")
        self.allocated = self.peak = 0
        self._storages = weakref.WeakSet()
        self.overwritten = weakref.WeakSet()  # the storages of gathers whose buffer is reused
        self.pinned = 0  # bytes, in use or kept for reuse
        self._free_pinned = collections.Counter()  # blocks, by their size
        self.reads = None  # of a flag by the host, if `answering`
        self.stream = self._default_stream = _Stream(self)
        self._pools = {p: itertools.cycle([_Stream(self) for _ in range(STREAMS)]) for p in (0, -1)}

    @contextlib.contextmanager
    def installed(self):
        with (
            _without_kept_streams(),
            mock.patch.multiple(
                torch.cuda,
                Stream=lambda device, priority=0: next(self._pools[priority]),
                current_stream=lambda device: self.stream,
                stream=lambda stream: mock.patch.object(self, "stream", stream),
                CUDAGraph=lambda: _Graph(self),
                default_generators=(self.generator,),
                graph_pool_handle=object,
                synchronize=self._synchronize,
                get_device_capability=lambda device: (9, 0),
                empty_cache=self.forget_peak,
                memory_reserved=lambda device: self.peak,
                mem_get_info=lambda device: (MEMORY - self.peak, MEMORY),
            ),
            mock.patch.object(torch._C, "_host_emptyCache", self._unpin, create=True),
            mock.patch.object(runtime, "launch", self._launch),
            mock.patch.object(runtime, "architecture", lambda: 90),
            FakeTensorMode(allow_non_fake_inputs=True),
            _Operators(self),
            _Methods(self),
        ):
            yield self

    @contextlib.contextmanager
    def never_waiting(self):
        with mock.patch.object(self, "strict", True):
            yield

    @contextlib.contextmanager
    def answering(self):
        """The host may read flags, which are all true. `reads` counts how often it waits so."""
        with mock.patch.object(self, "reads", 0):
            yield

    def use_stream(self, job):
        """torch records events on a download's stream at any time, which breaks a capture."""
        if self.stream is not self._default_stream:
            self.stream.jobs.add(job)
            if len(self.stream.jobs) > 1:
                raise StreamClash("graphs are captured on the stream of downloads")

    def pin(self, tensor):
        """torch rounds a pinned block up to a power of two, and keeps it once it is freed."""
        tensor.pinned, size = True, 1 << (tensor.nbytes - 1).bit_length()
        if self._free_pinned[size]:
            self._free_pinned[size] -= 1
        else:
            self.pinned += size
        weakref.finalize(tensor.untyped_storage(), self._free_pinned.update, [size])
        return tensor

    def forget_peak(self):
        self.peak = self.allocated

    def check(self, waits, what):
        if waits and (self.strict or self.capturing):
            raise HiddenWait(what)

    def note(self, launch, arguments):
        if any(tensor.untyped_storage() in self.overwritten for tensor in _on_device(arguments)):
            raise StaleGather(f"{launch.name} reads a gather that a later one has overwritten")
        self.launches.append(launch)

    def track(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages.add(storage)
            self._allocate(storage.nbytes())
            weakref.finalize(storage, self._allocate, -storage.nbytes())

    def _allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def _unpin(self):
        self.pinned -= sum(self._free_pinned.elements())
        self._free_pinned.clear()

    def _synchronize(self, *_):
        self.check(True, "synchronize")

    def _launch(self, kernel, grid, *arguments, **constants):
        tensors = [argument for argument in arguments if torch.is_tensor(argument)]
        assert all(tensor.is_cuda for tensor in tensors), f"a host tensor reached {kernel}"
        types = tuple(getattr(argument, "dtype", argument is None) for argument in arguments)
        self.binaries.add((kernel.fn.__name__, types, *constants.items()))
        if all(grid):
            self.note(Launch(kernel.fn.__name__, grid), tensors)


@contextlib.contextmanager
def _without_kept_streams():
    kept = transfer._download_stream, recording._capture_stream
    try:
        yield
    finally:
        for stream_of in kept:
            stream_of.cache_clear()


class _Stream:
    """It also stands for its events."""

    def __init__(self, gpu):
        self.synchronize, self.jobs = gpu._synchronize, set()

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self


class _Graph:
    def __init__(self, gpu):
        self._gpu, self._launches = gpu, []

    def capture_begin(self, pool, capture_error_mode):
        gpu = self._gpu
        gpu.use_stream("capture")
        self.generator_state = gpu.generator.state  # torch locks this until the capture ends
        self._outside, gpu.launches, gpu.capturing = gpu.launches, self._launches, True

    def capture_end(self):
        self._gpu.launches, self._gpu.capturing = self._outside, False

    def replay(self):
        self._gpu.replayed.append(self._launches)


class _Generator:
    def __init__(self, state):
        self.state = state

    def clone_state(self):
        return _Generator(object())

    def graphsafe_get_state(self):
        return _Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


class LoneRank:
    """One rank of a group whose other ranks need not exist."""

    def __init__(self, gpu, rank, size):
        self._gpu, self.rank, self.size = gpu, rank, size
        self._gathered = []

    def all_gather(self, block):
        """Like a `SymmetricGroup`, it has two buffers."""
        gathered = block.new_empty(self.size, *block.shape)
        self._gathered.append(weakref.ref(gathered.untyped_storage()))
        if len(self._gathered) > 2 and (earlier := self._gathered.pop(0)()) is not None:
            self._gpu.overwritten.add(earlier)
        return self._collective("all_gather", gathered)

    def all_to_all(self, flat, send, receive):
        return self._collective("all_to_all", flat.new_empty(sum(receive)))

    def all_reduce(self, block):
        return self._collective("all_reduce", block)

    def _collective(self, name, result):
        if self.size > 1:
            self._gpu.launches.append(Launch(name))
        return result


class Blank(DummyCheckpoint):
    """A checkpoint of any shape."""

    def read_stored(self, name, shape, part):
        return torch.empty(shape, dtype=torch.bfloat16)[part]


@contextlib.contextmanager
def fake_worker(setup, rank=0, only_largest_graph=False):
    """A real worker on a fake GPU. Recording only the largest buckets of rows saves time."""

    def buckets(usual):
        return () if only_largest_graph else usual

    with (
        mock.patch.object(worker, "open_checkpoint", lambda *_: contextlib.nullcontext(Blank())),
        mock.patch.object(forward, "DECODE_BUCKETS", buckets(forward.DECODE_BUCKETS)),
        mock.patch.object(forward, "PROMPT_BUCKETS", buckets(forward.PROMPT_BUCKETS)),
        FakeGPU().installed() as gpu,
    ):
        group = LoneRank(gpu, rank, setup.config.tensor_parallel_size)
        yield gpu, worker.Worker(setup, group, DEVICE)


def _on_device(values):
    return [v for v in tree_leaves(values) if isinstance(v, FakeTensor) and not v.is_cpu]


def _launches_something(operator, inputs, result):
    """Whether it writes any element, on the device or from it. Views and `empty` write none."""
    if "empty" in operator.__name__ or not _on_device((inputs, result)):
        return False
    known = {v.untyped_storage() for v in tree_leaves(inputs) if torch.is_tensor(v)}
    return any(
        operator._schema.is_mutable or value.untyped_storage() not in known
        for value in tree_leaves(result)
        if torch.is_tensor(value) and value.numel()
    )


class _Operators(TorchDispatchMode):
    """Watches copies between host and device, and counts the device's memory."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.prim.device.default:
            return result
        if operator.overloadpacket in (aten.to, aten._to_copy):
            flags = [(kwargs or {}).get("non_blocking"), *args[1:]]
            self._check_copy(args[0], result, non_blocking := any(flag is True for flag in flags))
            if non_blocking and result.is_cpu and not args[0].is_cpu:
                self._gpu.use_stream("download")
                self._gpu.pin(result)
        elif operator.overloadpacket is aten.copy_:
            self._check_copy(args[1], args[0], args[2:] == (True,))
        if _launches_something(operator, (args, kwargs), result):
            self._gpu.note(Launch(operator.overloadpacket.__name__), (args, kwargs))
        for tensor in _on_device(result):
            self._gpu.track(tensor)
        return result

    def _check_copy(self, source, target, non_blocking):
        if source.is_cpu != target.is_cpu:
            assert not self._gpu.capturing, "a graph would keep the address of a host buffer"
            self._gpu.check(not non_blocking, "a blocking copy")
            self._gpu.check(source.is_cpu and not hasattr(source, "pinned"), "a pageable source")


class _Methods(TorchFunctionMode):
    """Supplies the tensor methods that a CPU build of torch cannot run on fake CUDA tensors."""

    NEED_A_DEVICE = ("__getitem__", "__setitem__", "__invert__", "copy_", "contiguous", "nonzero")

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is Tensor.pin_memory or kwargs.pop("pin_memory", False):
            like = args[0] if function is Tensor.pin_memory else function(*args, **kwargs)
            return self._gpu.pin(torch.empty(like.shape, dtype=like.dtype))
        if function is Tensor.__bool__ and self._gpu.reads is not None and _on_device(args):
            self._gpu.reads += 1
            return True
        if function is Tensor.numpy and args[0].is_cpu:
            return np.zeros(args[0].shape, str(args[0].dtype).removeprefix("torch."))
        if name not in self.NEED_A_DEVICE or not (tensors := _on_device(args)):
            return function(*args, **kwargs)

        if name.endswith("item__"):
            self._check_indexing(*args)
        _relabel(tensors, torch.device("meta"))
        try:
            result = function(*args, **kwargs)
        finally:
            _relabel(tensors, DEVICE)
        _relabel(_on_device(result), DEVICE)
        return result

    def _check_indexing(self, tensor, index, *value):
        parts = index if isinstance(index, tuple) else [index]
        arrays = [part for part in parts if isinstance(part, Tensor | list | np.ndarray)]
        if arrays:
            uploaded = not all(torch.is_tensor(v) and v.is_cuda for v in (tensor, *arrays, *value))
            self._gpu.check(uploaded, "a host value in an indexing")
            self._gpu.check(any(getattr(a, "dtype", None) is torch.bool for a in arrays), "a mask")


def _relabel(tensors, device):
    for tensor in tensors:
        tensor.fake_device = device
