"""The RMS norm, the layer norm, and multiplication by a constant."""

import torch
from torch import Tensor

from tokenshard.layers.context import Context


class RMSNorm:
    def __init__(
        self,
        context: Context,
        name: str,
        size: int,
        eps: float,
        *,
        shift: int = 0,
        weight: str = "weight",
        groups: int = 1,
    ) -> None:
        """The norm is multiplied by `shift` plus the tensor `weight` of the module `name`.

        Each of `groups` equal runs of a row has a norm of its own. `of_sum` takes only one.
        """
        self._kernels, self._size, self._eps = context.kernels, size, eps
        self._weight = context.vector(f"{name}.{weight}", size, shift)
        self._groups = groups
        self._bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps, self._bias, self._groups)

    def of_sum(
        self, x: Tensor, residual: Tensor | None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The norm of `residual + scale * x`, and that sum. It may overwrite `residual`."""
        if residual is None:
            size = self._size  # `x` may be in the ranks' blocks, and so be narrower.
            residual = self._kernels.run_torch(lambda x: x.new_zeros(x.shape[-2], size), x, size)
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps, scale, self._bias)


class LayerNorm(RMSNorm):
    """The RMS norm of what is left after taking off the mean, perhaps plus a bias."""

    def __init__(self, context: Context, name: str, size: int, eps: float, bias: bool) -> None:
        super().__init__(context, name, size, eps)
        zeros = torch.zeros(size, dtype=torch.float32, device=context.device)
        self._bias = context.vector(f"{name}.bias", size) if bias else zeros


class Scale:
    def __init__(self, context: Context, factor: float) -> None:
        self._kernels, self._factor = context.kernels, factor

    def __call__(self, x: Tensor) -> Tensor:
        if self._factor == 1:
            return x
        return self._kernels.run_torch(lambda x: x * self._factor, x, x.shape[1])
