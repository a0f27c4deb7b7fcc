"""Which device and arithmetic a rank uses, and how much memory it has to spare."""

import contextlib
import ctypes
import logging
import platform
from pathlib import Path

import psutil
import torch

from tokenshard.api.config import Device, DType, EngineConfig, Numerics
from tokenshard.api.errors import ConfigError
from tokenshard.kernels import has_bfloat16_instructions
from tokenshard.protocol.model import ModelSpec

logger = logging.getLogger(__name__)

_HOST_SHARE = 0.25  # a CPU engine shares the machine's memory with everything else on it
_GPU_MARGIN = 512 << 20  # left free on a crowded GPU, for fragments and for kernels yet to load


def resolve_device(config: EngineConfig, index: int = 0) -> torch.device:
    if config.device is not Device.CPU and torch.cuda.is_available():
        return torch.device("cuda", index)
    if config.device is Device.CUDA:
        raise ConfigError(f"device is cuda, but torch {torch.__version__} finds no CUDA device")
    return torch.device("cpu")


def resolve_dtype(config: EngineConfig, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return getattr(torch, spec.dtype if config.dtype is DType.AUTO else config.dtype)
    if config.dtype is DType.FLOAT16:
        raise ConfigError("dtype is float16, but the CPU computes in float32 or bfloat16 only")
    return torch.bfloat16 if config.dtype is DType.BFLOAT16 else torch.float32


def warn_of_float32(config: EngineConfig, dtype: torch.dtype, device: torch.device) -> None:
    """Warn of an unintended float32: trainers often save it, and it is a config's default."""
    if device.type == "cuda" and config.dtype is DType.AUTO and dtype is torch.float32:
        logger.warning(
            "dtype auto is float32 for this checkpoint, which uses no tensor cores and twice the "
            "memory; set dtype to bfloat16 for speed, or to float32 to keep this without a warning"
        )


def check_compiler(config: EngineConfig, device: torch.device) -> None:
    if device.type != "cuda" or config.numerics is not Numerics.EXACT:
        return
    from tokenshard.kernels.cuda import runtime

    major, minor = torch.cuda.get_device_capability(device)
    if runtime.fuses_unasked(10 * major + minor):
        raise ConfigError(
            f"exact numerics need Triton 3.7 or later on sm_{major}{minor}, since 3.6 rounds a row "
            "differently in different batches; install torch 2.13 or later, which brings it, or "
            "set numerics to fast"
        )


def is_faster_in_bfloat16(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype is torch.float32 and has_bfloat16_instructions()


def platform_name(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    extension = "_BF16" if dtype is torch.bfloat16 and has_bfloat16_instructions() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{extension}"


def return_free_memory(device: torch.device) -> None:
    """Hand back what the allocators keep for reuse, so that another process can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # pinned memory; torch 2.11 has no public name for this
    with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)


def bytes_in_use(device: torch.device) -> int:
    """The GPU memory that this process's tensors hold, such as a trainer's or another engine's."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def unclaimed_bytes(
    config: EngineConfig, device: torch.device, foreign_bytes: int, may_step: bool
) -> int:
    """Free GPU memory, less the rest of the engine's share if its steps may come to need that."""
    free, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.memory_reserved(device) - foreign_bytes
    claimed = max(total * config.gpu_memory_utilization - own, 0) if may_step else 0
    return int(free - claimed - _GPU_MARGIN)


def free_bytes(device: torch.device) -> int:
    """The bytes that the device could still hold."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] - _GPU_MARGIN
    return psutil.virtual_memory().available


def spare_bytes(config: EngineConfig, device: torch.device, foreign_bytes: int) -> int:
    """What this rank may spend on its KV cache. `foreign_bytes` were in use before it began.

    torch keeps the GPU memory that it has once needed, so what it holds is the peak since
    `return_free_memory`.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        own = max(torch.cuda.memory_reserved(device) - foreign_bytes, 0)
        allowed = total * config.gpu_memory_utilization - own
        return int(min(free - _GPU_MARGIN, allowed))
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    ranks = config.tensor_parallel_size * config.data_parallel_size
    return int(available * _HOST_SHARE * config.gpu_memory_utilization / ranks)
