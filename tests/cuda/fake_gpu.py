"""A GPU that holds no data, and objects to whatever would make the host wait for a real one.

torch's fake tensors already raise when they are read, or are mixed with host tensors. This adds the
quieter waits: blocking copies, copies from pageable memory, and host values in an indexing.
"""

import contextlib
import weakref
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenshard.kernels import transfer
from tokenshard.kernels.cuda import runtime

DEVICE = torch.device("cuda", 0)
MEMORY = 80 << 30
aten = torch.ops.aten


class HiddenWait(AssertionError):
    pass


class FakeGPU:
    def __init__(self):
        self.strict = False  # start-up may wait
        self.binaries = set()  # what Triton would have compiled
        self.replays = 0
        self.allocated = self.peak = 0
        self._storages = weakref.WeakSet()

    @contextlib.contextmanager
    def installed(self):
        stream = mock.create_autospec(torch.cuda.Stream, instance=True)
        stream.synchronize.side_effect = self._synchronize
        stream.record_event.return_value.synchronize = self._synchronize
        graph = mock.Mock(["replay"], replay=self._replay)
        with (
            mock.patch.multiple(
                torch.cuda,
                Stream=lambda device: stream,
                current_stream=lambda device: stream,
                stream=contextlib.nullcontext,
                CUDAGraph=lambda: graph,
                graph=mock.create_autospec(torch.cuda.graph),
                graph_pool_handle=object,
                synchronize=self._synchronize,
                get_device_capability=lambda device: (9, 0),
                empty_cache=self.forget_peak,
                memory_reserved=lambda device: self.peak,
                mem_get_info=lambda device: (MEMORY - self.peak, MEMORY),
            ),
            mock.patch.object(torch._C, "_host_emptyCache", create=True),
            mock.patch.object(transfer, "_download_stream", lambda device: stream),
            mock.patch.object(runtime, "launch", self._launch),
            FakeTensorMode(allow_non_fake_inputs=True),
            _Operators(self),
            _Methods(self),
        ):
            yield self

    @contextlib.contextmanager
    def never_waiting(self):
        with mock.patch.object(self, "strict", True):
            yield

    def forget_peak(self):
        self.peak = self.allocated

    def check(self, waits, what):
        if waits and self.strict:
            raise HiddenWait(what)

    def track(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages.add(storage)
            self._allocate(storage.nbytes())
            weakref.finalize(storage, self._allocate, -storage.nbytes())

    def _allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def _synchronize(self, *_):
        self.check(True, "synchronize")

    def _replay(self):
        self.replays += 1

    def _launch(self, kernel, grid, *arguments, **constants):
        tensors = [argument for argument in arguments if torch.is_tensor(argument)]
        assert all(tensor.is_cuda for tensor in tensors), f"a host tensor reached {kernel}"
        types = tuple(getattr(argument, "dtype", argument is None) for argument in arguments)
        self.binaries.add((kernel.fn.__name__, types, *constants.items()))


def _on_device(values):
    return [v for v in tree_leaves(values) if isinstance(v, FakeTensor) and not v.is_cpu]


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
            self._check_copy(args[0], result, any(flag is True for flag in flags))
        elif operator.overloadpacket is aten.copy_:
            self._check_copy(args[1], args[0], args[2:] == (True,))
        for tensor in _on_device(result):
            self._gpu.track(tensor)
        return result

    def _check_copy(self, source, target, non_blocking):
        if source.is_cpu != target.is_cpu:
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
        if function is Tensor.pin_memory:
            pinned = torch.empty(args[0].shape, dtype=args[0].dtype)
            pinned.pinned = True
            return pinned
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
