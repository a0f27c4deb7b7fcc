"""The MLP, with a gate or without."""

from torch import Tensor

from tokenshard.kernels.activation import Activation
from tokenshard.layers.context import Context
from tokenshard.layers.linear import RowParallelLinear, column_parallel


def first_projections(activation: Activation) -> tuple[str, ...]:
    return ("gate_proj", "up_proj") if activation.gated else ("up_proj",)


class GateUp:
    """This rank's columns of `f(gate_proj(x)) * up_proj(x)`, or without a gate, `f(up_proj(x))`."""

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
        outputs = {f"{name}.{part}": width for part in first_projections(activation)}
        self._product = column_parallel(context, hidden, outputs, bias)

    def __call__(self, x: Tensor) -> Tensor:
        if self._activation == Activation.SILU:
            return self._product.silu_mul(x)
        return self._kernels.activate(self._product(x), self._activation)


class MLP:
    """`down_proj` of what `GateUp` gives."""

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
