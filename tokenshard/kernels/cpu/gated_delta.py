"""The gated delta rule and Mamba-2, token by token, so that no chunking can change a bit."""

import math

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.activation import sigmoid
from tokenshard.kernels.cpu.attention import adjacent_rows
from tokenshard.kernels.cpu.jit import helper, inlined, threads
from tokenshard.kernels.cpu.norm import normalise
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.cpu.table import Operand
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.kernels.recurrent import QK_NORM_EPS, DeltaState, DeltaWeights, MambaWeights


def gated_delta(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    rule = weights.norm.numpy(), float(weights.eps), optional(None), 0.0, math.inf
    return _recur(qkv, gates, weights, rule, heads, batch, state)


def mamba2(
    cbx: Tensor, gates: Tensor, weights: MambaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    least, most = map(float, weights.dt_limits)
    rule = optional(None), 0.0, weights.skip.numpy(), least, most
    return _recur(cbx, gates, weights, rule, heads, batch, state)


def _recur(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaWeights | MambaWeights,
    rule: tuple[Operand, ...],
    heads: Heads,
    batch: Batch,
    state: DeltaState,
) -> Tensor:
    rows, parts, (key_dim, value_dim) = len(qkv), threads(), state.matrices.shape[2:]
    out, widest = activations(rows, heads.queries * value_dim), max(key_dim, value_dim, LANES)
    launch(
        _recurrence,
        rows,
        out.numpy().reshape(rows, heads.queries, value_dim),
        qkv.numpy(),
        gates.numpy(),
        weights.a_log.numpy(),
        weights.dt_bias.numpy(),
        *rule,
        heads.group,
        heads.offset,
        state.rollback,
        batch.slots.numpy(),
        batch.positions.numpy(),
        state.entries.numpy(),
        state.matrices.numpy(),
        state.lengths.numpy(),
        state.pending.numpy(),
        activations(parts, key_dim * value_dim).numpy().reshape(parts, key_dim, value_dim),
        activations(parts, 4 * widest).numpy().reshape(parts, 4, widest),
    )
    return out


@helper
def _recurrence(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    qkv: np.ndarray,
    gates: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray,
    norm: np.ndarray,  # This and the next are the delta rule's.
    eps: float,
    skip: np.ndarray,  # This and the next two are Mamba-2's. It is empty for the delta rule.
    least_step: float,
    most_step: float,
    group: int,
    offset: int,
    rollback: int,
    slots: np.ndarray,
    positions: np.ndarray,
    entries: np.ndarray,
    matrices: np.ndarray,
    lengths: np.ndarray,
    pending: np.ndarray,
    spares: np.ndarray,  # this and the next are scratch memory, with a share for each part
    vectors: np.ndarray,
) -> None:
    _, heads, key_dim, value_dim = matrices.shape
    keys_width = (qkv.shape[1] - heads * value_dim) // 2
    query, key = vectors[part, 0][:key_dim], vectors[part, 1][:key_dim]
    delta, read = vectors[part, 2][:value_dim], vectors[part, 3][:value_dim]
    first_row = task = 0
    while first_row < rows:
        count = adjacent_rows(slots[first_row:rows], positions[first_row:rows])
        entry, start = entries[slots[first_row], 0], positions[first_row]
        for head in range((part - task) % parts, heads, parts):
            matrix, ring = matrices[entry, head], pending[entry, head]
            if start == 0:
                for i in range(0, matrix.size, LANES):
                    store(matrix, i, first(matrix.size - i), 0.0)
            # The bounds change `taken` only for rows whose results are dropped, and keep such rows
            # inside the state.
            taken = min(max(lengths[entry, head], start - rollback, 0), start)
            lengths[entry, head] = final = max(taken, start + count - rollback)
            key_at = (head + offset) // group * key_dim
            for position in range(taken, start + count):
                row, inputs = first_row + position - start, ring[position % len(ring)]
                if position >= start:
                    _copy(inputs[:key_dim], qkv[row][keys_width + key_at :])
                    _copy(inputs[key_dim:-2], qkv[row][2 * keys_width + head * value_dim :])
                    inputs[-2] = gates[row, heads * value_dim + head]
                    inputs[-1] = gates[row, gates.shape[1] - heads + head]
                step = min(max(_softplus(inputs[-1] + dt_bias[head]), least_step), most_step)
                decay, value = math.exp(-math.exp(a_log[head]) * step), inputs[key_dim:]
                if len(skip):
                    _copy(key, inputs)
                    _copy(query, qkv[max(row, first_row)][key_at:])
                    _scale(delta, value, step)
                else:
                    _unit(key, inputs, 1.0)
                    _unit(query, qkv[max(row, first_row)][key_at:], key_dim**-0.5)
                    _correction(delta, matrix, key, value, decay, inputs[-2])
                target = matrices[entry, head] if position < final else spares[part]
                _update(target, read, matrix, decay, key, delta, query)
                matrix = target
                if position >= start:
                    if len(skip):
                        _add_scaled(read, value, skip[head])
                    else:
                        normalise(read, read, norm, eps)
                    _gate(out[row, head], read, gates[row][head * value_dim :])
        first_row, task = first_row + count, task + heads


@inlined
def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@helper
def _copy(out: np.ndarray, x: np.ndarray) -> None:
    for i in range(0, len(out), LANES):
        store(out, i, first(len(out) - i), load(x, i, first(len(out) - i), 0.0))


@helper
def _unit(out: np.ndarray, x: np.ndarray, length: float) -> None:
    """The first values of `x`, scaled to this length."""
    squares = simd.splat(0.0)
    for i in range(0, len(out), LANES):
        values = load(x, i, first(len(out) - i), 0.0)
        squares = simd.fma(values, values, squares)
    _scale(out, x, length / np.sqrt(simd.lane_sum(squares) + QK_NORM_EPS))


@helper
def _scale(out: np.ndarray, x: np.ndarray, factor: float) -> None:
    for i in range(0, len(out), LANES):
        store(out, i, first(len(out) - i), load(x, i, first(len(out) - i), 0.0) * factor)


@helper
def _add_scaled(out: np.ndarray, x: np.ndarray, factor: float) -> None:
    for i in range(0, len(out), LANES):
        lanes = first(len(out) - i)
        store(out, i, lanes, simd.fma(load(x, i, lanes, 0.0), factor, load(out, i, lanes, 0.0)))


@helper
def _correction(
    delta: np.ndarray,
    matrix: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    decay: float,
    b: float,
) -> None:
    """What the decayed matrix lacks of giving `value` for `key`, times the write strength."""
    key_dim, width = matrix.shape
    strength = sigmoid(simd.splat(b))
    # Two columns of vectors at a time, so that one sum's additions overlap the other's.
    for i in range(0, width, 2 * LANES):
        j = i + LANES
        low, high = first(width - i), first(width - j)
        left = right = simd.splat(0.0)
        for k in range(key_dim):
            left = simd.fma(load(matrix, k * width + i, low, 0.0), key[k], left)
            right = simd.fma(load(matrix, k * width + j, high, 0.0), key[k], right)
        store(delta, i, low, (load(value, i, low, 0.0) - left * decay) * strength)
        store(delta, j, high, (load(value, j, high, 0.0) - right * decay) * strength)


@helper
def _update(
    target: np.ndarray,
    read: np.ndarray,
    matrix: np.ndarray,
    decay: float,
    key: np.ndarray,
    delta: np.ndarray,
    query: np.ndarray,
) -> None:
    """Write the next matrix to `target`, which may be `matrix`, and multiply `query` by it."""
    key_dim, width = matrix.shape
    for i in range(0, width, 2 * LANES):
        j = i + LANES
        low, high = first(width - i), first(width - j)
        left_delta, right_delta = load(delta, i, low, 0.0), load(delta, j, high, 0.0)
        left = right = simd.splat(0.0)
        for k in range(key_dim):
            at = k * width
            new = simd.fma(key[k], left_delta, load(matrix, at + i, low, 0.0) * decay)
            store(target, at + i, low, new)
            left = simd.fma(new, query[k], left)
            new = simd.fma(key[k], right_delta, load(matrix, at + j, high, 0.0) * decay)
            store(target, at + j, high, new)
            right = simd.fma(new, query[k], right)
        store(read, i, low, left)
        store(read, j, high, right)


@helper
def _gate(out: np.ndarray, x: np.ndarray, z: np.ndarray) -> None:
    for i in range(0, len(out), LANES):
        lanes = first(len(out) - i)
        gate = load(z, i, lanes, 0.0)
        store(out, i, lanes, load(x, i, lanes, 0.0) * (gate * sigmoid(gate)))
