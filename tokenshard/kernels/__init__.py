"""Internal. One small set of operations, implemented in Numba (cpu) and Triton (cuda)."""

import torch

from tokenshard.kernels.interface import Kernels


def kernels_for(device: torch.device, dtype: torch.dtype = torch.float32) -> Kernels:
    """The backend for a model in `dtype`. Each imports its own compiler, so only one is loaded."""
    if device.type == "cuda":
        from tokenshard.kernels import cuda

        return cuda

    from tokenshard.kernels import cpu

    return cpu.in_bfloat16() if dtype == torch.bfloat16 else cpu


def activation_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Between its products and caches, the CPU keeps float32 for a model of any dtype."""
    return dtype if device.type == "cuda" else torch.float32


def has_bfloat16_instructions() -> bool:
    """Whether this processor has the dot products that make bfloat16 faster than float32."""
    from tokenshard.kernels.cpu import jit

    return jit.HAS_BFLOAT16
