"""A short convolution between two gates, split by channels."""

from collections.abc import Sequence

from torch import Tensor

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch
from tokenshard.layers.attention import head_columns
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, RowParallelLinear, projection
from tokenshard.layers.recurrent import CausalConv, RecurrentState

_PRODUCT = Activation(Curve.IDENTITY)


class ShortConv:
    """`out_proj(C * conv(B * x))`, where `in_proj` gives B, C and x."""

    def __init__(
        self, context: Context, name: str, state: str, hidden: int, taps: int, bias: bool
    ) -> None:
        self._kernels, own = context.kernels, context.own_columns(hidden)
        b, c, x = (
            Columns(f"{name}.in_proj", 3 * hidden, head_columns(own, 1, third * hidden))
            for third in range(3)
        )
        self._bx, self._c = (projection(context, hidden, each, bias=bias) for each in ([b, x], [c]))
        self._conv = CausalConv(context, f"{name}.conv", hidden, taps, [own], bias, Curve.IDENTITY)
        self._state = RecurrentState(context, state, self._conv)
        self._out = RowParallelLinear(context, f"{name}.out_proj", hidden, hidden, bias)

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        gated = self._kernels.activate(self._bx(x), _PRODUCT)
        return x, self._conv(gated, batch, self._state.inputs)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        x, convolved = cached
        return self._out(self._kernels.activate(self._c(x), _PRODUCT, convolved))
