"""The CPU's kernels, made to take an all-gather's blocks just where CUDA's do, and nowhere else."""

from types import SimpleNamespace

import torch

from tokenshard.kernels import cpu


def joined(x, k=1):
    """[blocks, rows, k * width] as [rows, k * blocks * width]."""
    if x.ndim == 2:
        return x
    return x.unflatten(2, (k, -1)).permute(1, 2, 0, 3).flatten(1).contiguous()


class _Product:
    def __init__(self, product):
        self._product, self.fill, self.unpack = product, product.fill, product.unpack

    def __call__(self, x, routes=None):
        if routes is None:
            return self._product(joined(x))
        return self._product(joined(x, routes.experts.shape[1]), routes)

    def silu_mul(self, x):
        return self._product.silu_mul(joined(x))


def reading_blocks():
    """It cannot be recorded."""
    kernels = SimpleNamespace(**{name: getattr(cpu, name) for name in cpu.__all__})
    kernels.reads_blocks, kernels.add = lambda width: width > 0, torch.add
    kernels.rms_norm = lambda x, *rest: cpu.rms_norm(joined(x), *rest)
    kernels.add_rms_norm = lambda x, *rest: cpu.add_rms_norm(joined(x), *rest)
    kernels.prepare_linear = lambda *a, **k: _Product(cpu.prepare_linear(*a, **k))
    kernels.prepare_experts_down = lambda *a, **k: _Product(cpu.prepare_experts_down(*a, **k))
    return kernels
