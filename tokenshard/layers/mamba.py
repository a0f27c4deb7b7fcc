"""Mamba-2, split by heads."""

import math
from collections.abc import Sequence

import msgspec
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.recurrent import MambaWeights
from tokenshard.layers.attention import head_columns, own_heads
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, GatheredLinear, projection
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.recurrent import CausalConv, RecurrentState


class MambaSpec(msgspec.Struct, frozen=True, kw_only=True):
    heads: Positive
    head_dim: Positive
    groups: Positive  # The heads of a group share B, C and a norm.
    state_dim: Positive
    taps: Positive
    conv_bias: bool
    projection_bias: bool
    step_limits: tuple[float, float | None]  # None if a step may be any size

    @property
    def state_bytes(self) -> int:
        return self.heads * self.head_dim * self.state_dim * 4


class Mamba2:
    """A group whose heads lie on several ranks has its B and C computed on each of them."""

    def __init__(
        self, context: Context, name: str, state: str, hidden: int, spec: MambaSpec, eps: float
    ) -> None:
        self._context, bias = context, spec.projection_bias
        self._heads, own, groups = own_heads(context, spec.heads, spec.groups, spec.state_dim)
        inner, shared = spec.heads * spec.head_dim, spec.groups * spec.state_dim
        channels = inner + 2 * shared

        def cbx(origin: int) -> list[slice]:
            """This rank's C, B and x, where the checkpoint has all x, B and C from `origin` on."""
            return [
                head_columns(groups, spec.state_dim, origin + inner + shared),
                head_columns(groups, spec.state_dim, origin + inner),
                head_columns(own, spec.head_dim, origin),
            ]

        def in_proj(*runs: slice) -> list[Columns]:
            """The projection gives z, the convolution's channels, and dt."""
            return [Columns(f"{name}.in_proj", inner + channels + spec.heads, run) for run in runs]

        gates = in_proj(head_columns(own, spec.head_dim), head_columns(own, 1, inner + channels))
        self._cbx = projection(context, hidden, in_proj(*cbx(inner)), bias=bias)
        self._gates = projection(context, hidden, gates, bias=bias)
        conv = f"{name}.conv1d"
        self._conv = CausalConv(context, conv, channels, spec.taps, cbx(0), spec.conv_bias)
        a_log, dt_bias, skip = (
            context.own_vector(f"{name}.{part}", (spec.heads,), own)
            for part in ("A_log", "dt_bias", "D")
        )
        least, most = spec.step_limits
        limits = least, math.inf if most is None else most
        self._weights = MambaWeights(a_log, dt_bias, skip, limits)
        self._state = RecurrentState(context, state, self._conv, self._heads, spec.head_dim)
        self._widths = context.widths(inner, spec.head_dim)
        self._norm = RMSNorm(context, f"{name}.norm", inner, eps, groups=spec.groups)
        self._out = GatheredLinear(context, f"{name}.out_proj", inner, hidden, bias)

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """The whole recurrence, since every row advances the state."""
        cbx, state = self._conv(self._cbx(x), batch, self._state.inputs), self._state.matrices
        kernels = self._context.kernels
        return [kernels.mamba2(cbx, self._gates(x), self._weights, self._heads, batch, state)]

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        """A group's norm may span ranks, so it follows the gather that `out_proj` needs anyway."""
        return self._out(self._norm(self._context.all_gather_blocks(cached[0], self._widths)))
