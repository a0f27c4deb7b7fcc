"""Gated DeltaNet, the recurrent layer of Qwen3.5, split by value heads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch
from tokenshard.kernels.recurrent import ConvState, DeltaState, DeltaWeights
from tokenshard.layers.attention import head_columns, own_heads
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, RowParallelLinear, projection
from tokenshard.layers.state import Field
from tokenshard.protocol.states import PerSequence
from tokenshard.weights.parameters import TensorSlice, Vector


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

        def vector(tensor: str, shape: tuple[int, ...], *rows: slice) -> Tensor:
            parts = [TensorSlice.of(f"{name}.{tensor}", shape, part) for part in rows]
            return context.add(Vector(parts, context.device)).tensor

        qkv = [Columns(f"{name}.in_proj_qkv", channels, own) for own in own_channels]
        gates = [
            Columns(f"{name}.in_proj_z", values_width, head_columns(values, value_dim)),
            Columns(f"{name}.in_proj_b", value_heads, values),
            Columns(f"{name}.in_proj_a", value_heads, values),
        ]
        self._qkv, self._gates = (projection(context, hidden, each) for each in (qkv, gates))
        # A `Vector` lies with its first axis innermost, so this view is contiguous.
        self._filter = vector("conv1d.weight", (channels, 1, taps), *own_channels)[:, 0].T
        self._weights = DeltaWeights(
            a_log=vector("A_log", (value_heads,), values),
            dt_bias=vector("dt_bias", (value_heads,), values),
            norm=context.vector(f"{name}.norm.weight", value_dim),
            eps=eps,
        )
        self._out = RowParallelLinear(
            context, f"{name}.out_proj", values_width, hidden, bias=False, unit=value_dim
        )

        self._pool = pool = context.pools[state]
        assert isinstance(pool.spec, PerSequence)
        self._rollback, heads = pool.spec.rollback, self._heads.queries
        # The matrices stay float32 in any model. Rounding them between steps would make the result
        # depend on the chunking.
        self._index = pool.add_layer(
            Field((max(1, taps - 1 + self._rollback), self._filter.shape[1]), context.dtype),
            Field((heads, key_dim, value_dim), torch.float32),
            Field((heads,), torch.int32),
            Field((heads, max(1, self._rollback), key_dim + value_dim + 2), torch.float32),
        )

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """The whole recurrence, since every row advances the state."""
        kernels, entries = self._kernels, self._pool.block_tables
        inputs, matrices, lengths, pending = self._pool.layer(self._index)
        qkv = kernels.causal_conv(self._qkv(x), self._filter, batch, ConvState(inputs, entries))
        state = DeltaState(matrices, lengths, pending, entries, self._rollback)
        return [kernels.gated_delta(qkv, self._gates(x), self._weights, self._heads, batch, state)]

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        return self._out(*cached)
