"""The gated delta rule and Mamba-2, token by token, so that no chunking can change a bit.

A program keeps one head's matrix in registers for all of a sequence's rows. Pending positions and
new ones pass through the same loop body.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.kernels.recurrent import QK_NORM_EPS, DeltaState, DeltaWeights, MambaWeights

_QK_NORM_EPS = tl.constexpr(QK_NORM_EPS)


@triton.jit
def _input(
    fresh: tl.tensor, kept: tl.tensor, i: tl.tensor, size: tl.constexpr, is_new: tl.tensor
) -> tl.tensor:
    """A position's input in float32: from its row if it has one, and else from the ring."""
    new = tl.load(fresh + i, i < tl.where(is_new, size, 0), 0.0).to(tl.float32)
    return new + tl.load(kept + i, i < tl.where(is_new, 0, size), 0.0)


@runtime.kernel("matrices")
def _gated_delta(
    qkv: tl.tensor,  # [rows, 2 * key_heads * KEY + heads * VALUE]
    gates: tl.tensor,  # [rows, heads * (VALUE + GATES)]
    out: tl.tensor,  # [rows, heads * VALUE]
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,  # the delta rule's, or None
    skip: tl.tensor,  # Mamba-2's, or None; likewise the two limits
    matrices: tl.tensor,  # these four are the fields of `DeltaState`
    lengths: tl.tensor,
    pending: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    heads: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    offset: tl.int32,
    rollback: tl.int32,
    eps: tl.float32,
    least_step: tl.float32,
    most_step: tl.float32,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
) -> None:
    first_row, head = tl.load(row_starts + tl.program_id(0)), tl.program_id(1)
    count = (tl.load(row_starts + tl.program_id(0) + 1) - first_row).to(tl.int32)
    if count == 0:
        return
    start = tl.load(positions + first_row).to(tl.int32)
    own = tl.load(entries + tl.load(slots + first_row)).to(tl.int64) * heads + head
    # The bounds change `taken` only for rows whose results are dropped, and keep such rows inside
    # the state.
    taken = tl.minimum(tl.maximum(tl.load(lengths + own), tl.maximum(start - rollback, 0)), start)
    final = tl.maximum(taken, start + count - rollback)

    k, v = tl.arange(0, TILE_KEY), tl.arange(0, TILE_VALUE)
    cells = matrices + own * (KEY * VALUE) + k[:, None] * VALUE + v[None, :]
    in_matrix = (k < KEY)[:, None] & (v < VALUE)[None, :]
    matrix = tl.load(cells, in_matrix & (k[:, None] < tl.where(taken > 0, KEY, 0)), 0.0)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    GATES: tl.constexpr = 2 if skip is None else 1  # b and a, or dt alone
    weight = tl.load(norm + v, v < VALUE, 0.0) if skip is None else tl.load(skip + head)
    ring_size, keys_width, key_at = (
        tl.maximum(rollback, 1),
        key_heads * KEY,
        (head + offset) // group * KEY,
    )

    for position in range(taken, start + count):
        row, is_new = first_row + position - start, position >= start
        inputs = qkv + row * (2 * keys_width + heads * VALUE)
        row_gates = gates + row * (heads * (VALUE + GATES))
        kept = pending + (own * ring_size + position % ring_size) * (KEY + VALUE + 2)
        key = _input(inputs + keys_width + key_at, kept, k, KEY, is_new)
        value = _input(inputs + 2 * keys_width + head * VALUE, kept + KEY, v, VALUE, is_new)
        b = _input(row_gates + heads * VALUE + head, kept + KEY + VALUE, 0, 1, is_new)
        a = _input(
            row_gates + heads * (VALUE + GATES - 1) + head, kept + KEY + VALUE + 1, 0, 1, is_new
        )
        if position >= tl.maximum(start, final):
            tl.debug_barrier()  # Every thread has read what this replaces.
            tl.store(kept + k, key, k < KEY)
            tl.store(kept + KEY + v, value, v < VALUE)
            tl.store(kept + KEY + VALUE, b)
            tl.store(kept + KEY + VALUE + 1, a)

        query = tl.load(inputs + key_at + k, k < tl.where(is_new, KEY, 0), 0.0).to(tl.float32)
        step = tl.maximum(a + bias, 0.0) + tl.log(1 + tl.exp(-tl.abs(a + bias)))
        if skip is None:
            query *= tl.rsqrt(tl.sum(query * query) + _QK_NORM_EPS) * KEY**-0.5
            key *= tl.rsqrt(tl.sum(key * key) + _QK_NORM_EPS)
            matrix *= tl.exp(-rate * step)
            delta = tl.div_rn(value - tl.sum(matrix * key[:, None], 0), 1 + tl.exp(-b))
        else:
            step = tl.clamp(step, least_step, most_step, tl.PropagateNan.ALL)
            matrix *= tl.exp(-rate * step)
            delta = value * step
        matrix += key[:, None] * delta[None, :]
        if position + 1 == final:
            tl.store(cells, matrix, in_matrix)

        read = tl.sum(matrix * query[:, None], 0)
        reported = v < tl.where(is_new, VALUE, 0)
        z = tl.load(row_gates + head * VALUE + v, reported, 0.0).to(tl.float32)
        if skip is None:
            read = read * tl.rsqrt(tl.sum(read * read) / VALUE + eps) * weight
        else:
            read += value * weight
        gated = read * tl.div_rn(z, 1 + tl.exp(-z))
        tl.store(out + (row * heads + head) * VALUE + v, gated, reported)
    tl.debug_barrier()
    tl.store(lengths + own, final)


def gated_delta(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    return _recur(qkv, gates, weights, heads, batch, state)


def mamba2(
    cbx: Tensor, gates: Tensor, weights: MambaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    return _recur(cbx, gates, weights, heads, batch, state)


def _recur(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaWeights | MambaWeights,
    heads: Heads,
    batch: Batch,
    state: DeltaState,
) -> Tensor:
    key_dim, value_dim = state.matrices.shape[2:]
    out = qkv.new_empty(len(qkv), heads.queries * value_dim)
    runtime.launch(
        _gated_delta,
        (len(batch.row_starts) - 1, heads.queries),
        qkv,
        gates,
        out,
        weights.a_log,
        weights.dt_bias,
        *((weights.norm, None) if isinstance(weights, DeltaWeights) else (None, weights.skip)),
        state.matrices,
        state.lengths,
        state.pending,
        state.entries,
        batch.slots,
        batch.positions,
        batch.row_starts,
        heads.queries,
        heads.kv,
        heads.group,
        heads.offset,
        state.rollback,
        *(
            (weights.eps, 0.0, 0.0)
            if isinstance(weights, DeltaWeights)
            else (0.0, *weights.dt_limits)
        ),
        KEY=key_dim,
        VALUE=value_dim,
        TILE_KEY=triton.next_power_of_2(key_dim),
        TILE_VALUE=triton.next_power_of_2(value_dim),
        num_warps=8,
        num_stages=1,
    )
    return out
