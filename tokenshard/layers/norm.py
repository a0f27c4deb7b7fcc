"""The RMS norms."""

from torch import Tensor

from tokenshard.layers.context import Context


class RMSNorm:
    def __init__(
        self,
        context: Context,
        name: str,
        size: int,
        eps: float,
        input_scale: float = 1.0,
        shift: int = 0,
    ) -> None:
        """`input_scale` multiplies whatever this adds to the residual stream.

        The norm is multiplied by the weight plus `shift`.
        """
        self._kernels, self._eps, self._input_scale = context.kernels, eps, input_scale
        self._weight = context.vector(f"{name}.weight", size, shift)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream, or start one with it. Returns its norm and itself."""
        if residual is None:
            size = len(self._weight)  # `x` may be in the ranks' blocks.
            residual = self._kernels.run_torch(lambda x: x.new_zeros(x.shape[-2], size), x, size)
        normed = self._kernels.add_rms_norm(x, residual, self._weight, self._eps, self._input_scale)
        return normed, residual


class PlainRMSNorm:
    """A norm that touches no residual stream. `weight` is its tensor's whole name."""

    def __init__(self, context: Context, weight: str, size: int, eps: float) -> None:
        self._kernels, self._weight, self._eps = context.kernels, context.vector(weight, size), eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)
