"""The gated MLP."""

from torch import Tensor

from tokenshard.kernels.interface import Activation
from tokenshard.layers.context import Context
from tokenshard.layers.linear import RowParallelLinear, column_parallel


class GateUp:
    """This rank's columns of `activation(gate_proj(x)) * up_proj(x)`."""

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        width: int,
        activation: Activation,
        bias: bool = False,
    ) -> None:
        self._kernels, self._activation = context.kernels, activation
        outputs = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._product = column_parallel(context, hidden, outputs, bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self._activation is Activation.GELU:
            return self._kernels.gelu_mul(self._product(x))
        return self._product.silu_mul(x)


class GatedMLP:
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        width: int,
        activation: Activation,
        bias: bool = False,
    ) -> None:
        self._gate_up = GateUp(context, name, hidden, width, activation, bias)
        self._down = RowParallelLinear(context, f"{name}.down_proj", width, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x))
