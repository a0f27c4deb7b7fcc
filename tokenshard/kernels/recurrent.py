"""The state of recurrent layers, as `causal_conv`, `gated_delta` and `mamba2` take it.

A sequence's state lies in one entry of a pool. A sequence whose rows begin at position 0 starts
from zeros, whatever its entry held. The last `rollback` positions that a sequence has run may be
run again with other inputs, as happens when drafts are rejected, and the bits are then those of a
sequence that never ran them.
"""

from dataclasses import dataclass

from torch import Tensor

QK_NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class ConvState:
    inputs: Tensor  # [entries, taps - 1 + rollback, channels]: a ring, indexed by position
    entries: Tensor  # int32 [slots, 1]


@dataclass(frozen=True, slots=True)
class DeltaState:
    """A matrix takes in a position once it cannot be rolled back. Later positions stay pending."""

    matrices: Tensor  # float32 [entries, heads, key_dim, value_dim]
    lengths: Tensor  # int32 [entries, heads]: the positions that each matrix has taken in
    # float32 [entries, heads, max(1, rollback), key_dim + value_dim + 2]: a ring, indexed by
    # position, of each pending position's key, value, b and a. Mamba-2 keeps its B, x, dt and dt.
    pending: Tensor
    entries: Tensor  # int32 [slots, 1]
    rollback: int


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # float32 [heads]
    norm: Tensor  # float32 [value_dim]
    eps: float


@dataclass(frozen=True, slots=True)
class MambaWeights:
    a_log: Tensor  # float32 [heads], as are the next two
    dt_bias: Tensor
    skip: Tensor  # the paper's D
    dt_limits: tuple[float, float]
