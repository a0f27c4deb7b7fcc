"""Gated DeltaNet, the recurrent layer of Qwen3.5, split by value heads."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tokenshard.kernels.interface import Batch
from tokenshard.kernels.recurrent import DeltaWeights
from tokenshard.layers.attention import head_columns, own_heads
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, RowParallelLinear, projection
from tokenshard.layers.recurrent import CausalConv, RecurrentState


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int


class GatedDeltaNet:
    """A key head whose value heads lie on several ranks is computed on each of them."""

    def __init__(
        self, context: Context, name: str, state: str, hidden: int, shape: DeltaShape, eps: float
    ) -> None:
        key_heads, value_heads, key_dim, value_dim, taps = shape
        self._kernels = context.kernels
        self._heads, values, keys = own_heads(context, value_heads, key_heads, key_dim)
        keys_width, values_width = key_heads * key_dim, value_heads * value_dim
        channels = 2 * keys_width + values_width
        own_channels = [
            head_columns(keys, key_dim),
            head_columns(keys, key_dim, keys_width),
            head_columns(values, value_dim, 2 * keys_width),
        ]

        qkv = [Columns(f"{name}.in_proj_qkv", channels, own) for own in own_channels]
        gates = [
            Columns(f"{name}.in_proj_z", values_width, head_columns(values, value_dim)),
            Columns(f"{name}.in_proj_b", value_heads, values),
            Columns(f"{name}.in_proj_a", value_heads, values),
        ]
        self._qkv, self._gates = (projection(context, hidden, each) for each in (qkv, gates))
        self._conv = CausalConv(context, f"{name}.conv1d", channels, taps, own_channels)
        self._weights = DeltaWeights(
            a_log=context.own_vector(f"{name}.A_log", (value_heads,), values),
            dt_bias=context.own_vector(f"{name}.dt_bias", (value_heads,), values),
            norm=context.vector(f"{name}.norm.weight", value_dim),
            eps=eps,
        )
        self._out = RowParallelLinear(
            context, f"{name}.out_proj", values_width, hidden, bias=False, unit=value_dim
        )
        self._state = RecurrentState(context, state, self._conv, self._heads, value_dim)

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """The whole recurrence, since every row advances the state."""
        qkv, state = self._conv(self._qkv(x), batch, self._state.inputs), self._state.matrices
        gates = self._gates(x)
        return [self._kernels.gated_delta(qkv, gates, self._weights, self._heads, batch, state)]

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        return self._out(*cached)
