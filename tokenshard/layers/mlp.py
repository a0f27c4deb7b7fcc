"""The gated MLP."""

from torch import Tensor

from tokenshard.layers.context import Context
from tokenshard.layers.linear import ColumnParallelLinear, RowParallelLinear


class GatedMLP:
    """`down(silu(gate(x)) * up(x))`, or the same with GELU."""

    def __init__(
        self, context: Context, name: str, hidden: int, width: int, bias: bool, gelu: bool = False
    ) -> None:
        self._kernels, self._gelu = context.kernels, gelu
        outputs = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = ColumnParallelLinear(context, hidden, outputs, bias)
        self._down = RowParallelLinear(context, f"{name}.down_proj", width, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self._gelu:
            return self._down(self._kernels.gelu_mul(self._gate_up(x)))
        return self._down(self._gate_up.silu_mul(x))
