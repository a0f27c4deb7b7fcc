"""What recurrent layers share: a short causal convolution, and a sequence's state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenshard.kernels.activation import Curve
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.kernels.recurrent import ConvState, DeltaState
from tokenshard.layers.context import Context
from tokenshard.layers.state import Field
from tokenshard.protocol.states import PerSequence


class CausalConv:
    """A filter for each channel, over the `own` runs of the `channels`, side by side."""

    def __init__(
        self,
        context: Context,
        name: str,
        channels: int,
        taps: int,
        own: Sequence[slice],
        bias: bool = False,
        curve: Curve = Curve.SILU,
    ) -> None:
        self._kernels, self._curve = context.kernels, curve
        # A `Vector` lies with its first axis innermost, so this view is contiguous.
        self.filter = context.own_vector(f"{name}.weight", (channels, 1, taps), *own)[:, 0].T
        self._bias = context.own_vector(f"{name}.bias", (channels,), *own) if bias else None

    def __call__(self, x: Tensor, batch: Batch, state: ConvState) -> Tensor:
        return self._kernels.causal_conv(x, self.filter, batch, state, self._bias, self._curve)


class RecurrentState:
    """One layer's share of a pool: its convolution's last inputs, and a matrix for any `heads`."""

    def __init__(
        self,
        context: Context,
        kind: str,
        conv: CausalConv,
        heads: Heads | None = None,
        value_dim: int = 0,
    ) -> None:
        self._pool = pool = context.pools[kind]
        assert isinstance(pool.spec, PerSequence)
        self._rollback, (taps, channels) = pool.spec.rollback, conv.filter.shape
        fields = [Field((max(1, taps - 1 + self._rollback), channels), context.dtype)]
        if heads:
            # The matrices stay float32 in any model. Rounding them between steps would make the
            # result depend on the chunking.
            pending = heads.queries, max(1, self._rollback), heads.dim + value_dim + 2
            fields += [
                Field((heads.queries, heads.dim, value_dim), torch.float32),
                Field((heads.queries,), torch.int32),
                Field(pending, torch.float32),
            ]
        self._index = pool.add_layer(*fields)

    @property
    def inputs(self) -> ConvState:
        return ConvState(self._pool.layer(self._index)[0], self._pool.block_tables)

    @property
    def matrices(self) -> DeltaState:
        _, matrices, lengths, pending = self._pool.layer(self._index)
        return DeltaState(matrices, lengths, pending, self._pool.block_tables, self._rollback)
