"""A buffer that several processes map: by CUDA IPC on a GPU, and as shared memory on the CPU.

Neither kind has a name in any file system, so the buffer goes when its last process does, however
that ends. torch's own sharing keeps its counts in /dev/shm, where a killed process leaves them.
"""

import contextlib
import ctypes
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

HANDLE_BYTES = 64

# CUDA does not let a process open its own handles, as an engine in the trainer's process would.
_OWN = weakref.WeakValueDictionary[bytes, Tensor]()
_LAZY_PEER_ACCESS = 1  # the only flag that cuIpcOpenMemHandle takes
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def domain(device: torch.device) -> str:
    """Processes can share a buffer on their devices if this is equal for them."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        processes = f"{machine} {os.readlink('/proc/self/ns/pid')} {os.getuid()}:{os.getgid()}"
    except OSError:  # Only Linux has these.
        return uuid.uuid4().hex
    if device.type != "cuda":
        return processes
    return f"{processes} {torch.cuda.get_device_properties(device).uuid}"


@contextlib.contextmanager
def create(nbytes: int, device: torch.device) -> Iterator[tuple[Tensor, bytes]]:
    """A buffer of bytes, and the handle by which `attach` finds it during this context."""
    if device.type == "cuda":
        yield _create_on_gpu(nbytes, device)
        return
    with open(_memory_file(), "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, nbytes)  # A lack of memory is an error, not SIGBUS.
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        yield _mapped(file.fileno(), nbytes), path.encode().ljust(HANDLE_BYTES)


@contextlib.contextmanager
def attach(handle: bytes, nbytes: int, device: torch.device) -> Iterator[Tensor]:
    """The buffer that `create` made. On a GPU, it must not be read after this context."""
    if device.type != "cuda":
        with open(handle.rstrip(), "r+b") as file:
            yield _mapped(file.fileno(), nbytes)
    elif (own := _OWN.get(handle)) is not None:
        yield own
    else:
        address, given = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
        _cuda(device, "cuIpcOpenMemHandle_v2", ctypes.byref(address), given, _LAZY_PEER_ACCESS)
        try:
            yield torch.as_tensor(_GpuBytes(address.value, nbytes), device=device)
        finally:
            _cuda(device, "cuIpcCloseMemHandle", address)


def settle(data: Tensor) -> None:
    """Wait until this thread's reads and writes of the buffer have happened."""
    if data.is_cuda:
        torch.cuda.current_stream(data.device).synchronize()


def _memory_file() -> int:
    """The descriptor of a new file in memory. conda's builds of Python lack `os.memfd_create`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := int(libc.memfd_create(b"tokenshard", _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mapped(descriptor: int, nbytes: int) -> Tensor:
    # Mapping all the pages at once is far quicker than a fault for each.
    memory = mmap.mmap(descriptor, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


class _GpuBytes:
    """Memory that torch did not allocate. A tensor that is made of this object keeps it alive."""

    def __init__(self, address: int, nbytes: int) -> None:
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
        self.__cuda_array_interface__ = {**layout, "version": 2}


def _create_on_gpu(nbytes: int, device: torch.device) -> tuple[Tensor, bytes]:
    """CUDA cannot export torch's own memory if the trainer uses expandable segments."""
    torch.cuda.empty_cache()
    address, handle = ctypes.c_uint64(), _IpcHandle()
    _cuda(device, "cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
    memory = _GpuBytes(address.value, nbytes)
    weakref.finalize(memory, _cuda, device, "cuMemFree_v2", address)
    _cuda(device, "cuIpcGetMemHandle", ctypes.byref(handle), address)
    data = _OWN[bytes(handle)] = torch.as_tensor(memory, device=device)
    return data, bytes(handle)


def _cuda(device: torch.device, function: str, *arguments: object) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # This also makes the device's context current on this thread.
        status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    if status:
        cause = "it is out of memory" if status == 2 else f"CUDA error {status}"
        raise RuntimeError(f"{function} failed on {device}: {cause}")
