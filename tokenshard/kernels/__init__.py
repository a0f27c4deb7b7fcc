"""Internal. One small set of operations, implemented in Numba (cpu) and Triton (cuda)."""

import torch

from tokenshard.kernels.interface import Kernels


def kernels_for(device: torch.device) -> Kernels:
    """The backend for `device`. Each imports its own compiler, so only one is loaded."""
    if device.type == "cuda":
        from tokenshard.kernels import cuda

        return cuda

    from tokenshard.kernels import cpu

    return cpu
