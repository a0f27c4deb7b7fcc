"""The gated delta rule and Mamba-2, token by token, so that no chunking can change a bit.

Only what must be serial is in the loop over tokens. `_find_factors` first works out the gates and
norms of all rows at once. In `_recur`, one warp keeps a few of a head's value columns in registers
for all of a sequence's rows. Columns never mix, so its loop has no barrier. `_finish` then gates
all rows at once. Pending positions and new ones pass through the same instructions.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.runtime import INTERPRETED, fma
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.kernels.recurrent import QK_NORM_EPS, DeltaState, DeltaWeights, MambaWeights
from tokenshard.utils import cdiv

_QK_NORM_EPS = tl.constexpr(QK_NORM_EPS)
TILE_HEADS = tl.constexpr(8)
COLUMNS = tl.constexpr(32 if INTERPRETED else 8)  # The interpreter's time goes by the program.
# A matrix is held in runs of this many rows. Triton lets each thread load so short a run of a key
# for itself, where it would pass a longer one through shared memory.
RUN = tl.constexpr(16)
# A position has these factors for each head: the matrix's decay, the gain of what is written, and
# what normalises the key and the query.
DECAY, GAIN, KEY_SCALE, QUERY_SCALE, FACTORS = map(tl.constexpr, range(5))


@triton.jit
def _input(fresh: tl.tensor, kept: tl.tensor, wanted: tl.tensor, is_new: tl.tensor) -> tl.tensor:
    """A position's input in float32: from its row if it has one, and else from the ring."""
    new = tl.load(fresh, wanted & is_new, 0.0).to(tl.float32)
    return tl.where(is_new, new, tl.load(kept, wanted & ~is_new, 0.0))


@runtime.kernel()
def _find_factors(
    factors: tl.tensor,  # float32 [rows + sequences * rollback, heads, FACTORS]: rows, then rings
    qkv: tl.tensor,  # [rows, 2 * key_heads * KEY + heads * VALUE]
    gates: tl.tensor,  # [rows, heads * (VALUE + GATES)]
    lengths: tl.tensor,  # This and the next two are as in `DeltaState`.
    pending: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    offset: tl.int32,
    rollback: tl.int32,
    row_starts: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    least_step: tl.float32,  # This and the next are Mamba-2's.
    most_step: tl.float32,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    IS_DELTA: tl.constexpr,
    TILE_KEY: tl.constexpr,
) -> None:
    index, ring_size = tl.program_id(0).to(tl.int64), tl.maximum(rollback, 1)
    is_new, row, place = index < rows, index, tl.maximum(index - rows, 0) % ring_size
    if index >= rows:
        row = tl.load(row_starts + (index - rows) // ring_size)
        if row == tl.load(row_starts + (index - rows) // ring_size + 1):
            return
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    live, slot = head < heads, tl.load(slots + row)
    own = tl.load(entries + slot).to(tl.int64) * heads + head
    if is_new & (tl.load(slots + row - 1, row > 0, -1) != slot):
        # A sequence at position 0 forgets its entry. Otherwise these bounds matter only to rows
        # whose results are dropped, and keep such rows inside the state.
        start = tl.load(positions + row).to(tl.int32)
        taken = tl.maximum(tl.load(lengths + own, live), tl.maximum(start - rollback, 0))
        tl.store(lengths + own, tl.minimum(taken, start), live)

    GATES: tl.constexpr = 2 if IS_DELTA else 1  # b and a, or dt alone
    kept = pending + (own * ring_size + place) * (KEY + VALUE + 2)
    gates += row * heads * (VALUE + GATES) + heads * VALUE + head
    factors += (index * heads + head) * FACTORS
    a = _input(gates + (GATES - 1) * heads, kept + KEY + VALUE + 1, live, is_new)
    a += tl.load(dt_bias + head, live, 0.0)
    step = tl.maximum(a, 0.0, tl.PropagateNan.ALL) + tl.log(1 + tl.exp(-tl.abs(a)))
    if IS_DELTA:
        k = tl.arange(0, TILE_KEY)[None, :]
        qkv += row * (2 * key_heads * KEY + heads * VALUE) + (head + offset) // group * KEY + k
        query = tl.load(qkv, live & (k < KEY), 0.0).to(tl.float32)
        key = _input(qkv + key_heads * KEY, kept + k, live & (k < KEY), is_new)
        query_scale = tl.rsqrt(tl.sum(query * query, 1)[:, None] + _QK_NORM_EPS) * KEY**-0.5
        key_scale = tl.rsqrt(tl.sum(key * key, 1)[:, None] + _QK_NORM_EPS)
        gain = tl.div_rn(key_scale, 1 + tl.exp(-_input(gates, kept + KEY + VALUE, live, is_new)))
        tl.store(factors + KEY_SCALE, key_scale, live)
        tl.store(factors + QUERY_SCALE, query_scale, live)
    else:
        step = tl.clamp(step, least_step, most_step, tl.PropagateNan.ALL)
        gain = step
    tl.store(factors + DECAY, tl.exp(-tl.exp(tl.load(a_log + head, live, 0.0)) * step), live)
    tl.store(factors + GAIN, gain, live)


@triton.jit
def _load_position(
    position: tl.tensor,
    start: tl.tensor,  # the position of the sequence's first row
    ring_size: tl.tensor,
    query: tl.tensor,  # These four point into that row.
    key: tl.tensor,
    value: tl.tensor,
    factors: tl.tensor,
    ring: tl.tensor,  # These two point to the ring's first place.
    ring_factors: tl.tensor,
    row_width: tl.tensor,
    heads: tl.tensor,
    column: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tuple]:
    """The runs of a position's query and of its key, its values, and its factors."""
    is_new, row = position >= start, tl.maximum(position - start, 0).to(tl.int64)
    if is_new:
        factors += row * heads * FACTORS
    else:
        factors = ring_factors + position % ring_size * heads * FACTORS
        ring += position % ring_size * (KEY + VALUE + 2)
    query, key, value = query + row * row_width, key + row * row_width, value + row * row_width
    queries: tl.tuple = ()
    keys: tl.tuple = ()
    for first in tl.static_range(0, KEY, RUN):
        k = first + tl.arange(0, RUN)[:, None]
        queries += (tl.load(query + k, k < KEY, 0.0),)
        keys += (_input(key + k, ring + k, k < KEY, is_new),)
    values = _input(value + column, ring + KEY + column, column < VALUE, is_new)
    own: tl.tuple = ()
    for factor in tl.static_range(FACTORS if IS_DELTA else KEY_SCALE):
        own += (tl.load(factors + factor),)
    return queries, keys, values, own


@triton.jit
def _times(vector: tl.tuple, matrix: tl.tuple) -> tl.tensor:
    """[1, COLUMNS]: the product of a vector and a matrix that are both held in runs."""
    total = vector[0].to(tl.float32) * matrix[0]
    for run in tl.static_range(1, len(matrix)):
        total = fma(vector[run].to(tl.float32), matrix[run], total)
    return tl.sum(total, 0)[None, :]


@runtime.kernel("matrices", "reads")
def _recur(
    reads: tl.tensor,  # float32 [rows, heads, VALUE]: each query's product with its matrix
    matrices: tl.tensor,  # as in `DeltaState`; the rest are as in `_find_factors`
    factors: tl.tensor,
    qkv: tl.tensor,
    lengths: tl.tensor,
    pending: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    offset: tl.int32,
    rollback: tl.int32,
    row_starts: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    sequence, head = tl.program_id(0) // PARTS // heads, tl.program_id(0) // PARTS % heads
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first_row = tl.load(row_starts + sequence)
    count = (tl.load(row_starts + sequence + 1) - first_row).to(tl.int32)
    if count == 0:
        return
    own = tl.load(entries + tl.load(slots + first_row)).to(tl.int64) * heads + head
    taken, start = tl.load(lengths + own), tl.load(positions + first_row).to(tl.int32)
    end, ring_size = start + count, tl.maximum(rollback, 1)

    k = tl.arange(0, RUN)[:, None]
    cells = matrices + own * (KEY * VALUE) + k * VALUE + column
    matrix: tl.tuple = ()
    for first in tl.static_range(0, KEY, RUN):
        wanted = (first + k < tl.where(taken > 0, KEY, 0)) & (column < VALUE)
        matrix += (tl.load(cells + first * VALUE, wanted, 0.0),)

    row_width = 2 * key_heads * KEY + heads * VALUE
    query = qkv + first_row * row_width + (head + offset) // group * KEY
    value = qkv + first_row * row_width + 2 * key_heads * KEY + head * VALUE
    where = (
        start, ring_size, query, query + key_heads * KEY, value,
        factors + (first_row * heads + head) * FACTORS,
        pending + own * ring_size * (KEY + VALUE + 2),
        factors + ((rows + sequence * rollback).to(tl.int64) * heads + head) * FACTORS,
        row_width, heads, column,
    )  # fmt: skip
    ahead = _load_position(taken, *where, KEY, VALUE, IS_DELTA)
    for position in range(taken, end):
        # Each position is loaded while the one before it is computed.
        queries, keys, values, own_factors = ahead
        ahead = _load_position(tl.minimum(position + 1, end - 1), *where, KEY, VALUE, IS_DELTA)
        decay = own_factors[DECAY]
        if IS_DELTA:
            values -= _times(keys, matrix) * (decay * own_factors[KEY_SCALE])
        written = values * own_factors[GAIN]
        changed: tl.tuple = ()
        for run in tl.static_range(len(matrix)):
            changed += (fma(keys[run], written, matrix[run] * decay),)
        matrix = changed

        read = _times(queries, matrix)
        if IS_DELTA:
            read *= own_factors[QUERY_SCALE]
        # As the first row of a run, it is stored by the threads that hold it, with no barrier.
        at = ((first_row + position - start) * heads + head + k) * VALUE + column
        tl.store(reads + at, read, (k < tl.where(position >= start, 1, 0)) & (column < VALUE))
        if position + 1 == end - rollback:  # No later position is sure to be kept.
            for run in tl.static_range(len(matrix)):
                wanted = (run * RUN + k < KEY) & (column < VALUE)
                tl.store(cells + run * RUN * VALUE, matrix[run], wanted)


@runtime.kernel("reads", "out")
def _finish(
    out: tl.tensor,  # [rows, heads, VALUE]
    reads: tl.tensor,  # From here on, they are as in the two kernels above.
    qkv: tl.tensor,
    gates: tl.tensor,
    lengths: tl.tensor,
    pending: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    offset: tl.int32,
    rollback: tl.int32,
    weights: tl.tensor,  # the delta rule's `norm`, or Mamba-2's `skip`
    eps: tl.float32,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    IS_DELTA: tl.constexpr,
    TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr,
) -> None:
    GATES: tl.constexpr = 2 if IS_DELTA else 1
    row, v = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_VALUE)[None, :]
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    live = head < heads
    inside, at = live & (v < VALUE), (row * heads + head) * VALUE + v
    keys = qkv + row * (2 * key_heads * KEY + heads * VALUE) + key_heads * KEY
    values = keys + key_heads * KEY + head * VALUE + v
    gates += row * heads * (VALUE + GATES)

    read = tl.load(reads + at, inside, 0.0)
    if IS_DELTA:
        scale = tl.rsqrt(tl.sum(read * read, 1)[:, None] / VALUE + eps)
        read = read * scale * tl.load(weights + v, v < VALUE, 0.0)
    else:
        read += tl.load(values, inside, 0.0).to(tl.float32) * tl.load(weights + head, live, 0.0)
    z = tl.load(gates + head * VALUE + v, inside, 0.0).to(tl.float32)
    tl.store(out + at, read * tl.div_rn(z, 1 + tl.exp(-z)), inside)

    # The state changes only here, so that no program replaces what another has yet to read.
    slot, position = tl.load(slots + row), tl.load(positions + row).to(tl.int32)
    own = tl.load(entries + slot).to(tl.int64) * heads + head
    if tl.load(slots + row + 1, row + 1 < rows, -1) != slot:
        taken = tl.maximum(tl.load(lengths + own, live), position + 1 - rollback)
        tl.store(lengths + own, taken, live)
    if tl.load(slots + row + rollback, row + rollback < rows, -1) != slot:
        kept = pending + (own * rollback + position % rollback) * (KEY + VALUE + 2)
        k = tl.arange(0, TILE_KEY)[None, :]
        key = tl.load(keys + (head + offset) // group * KEY + k, live & (k < KEY))
        tl.store(kept + k, key, live & (k < KEY))
        tl.store(kept + KEY + v, tl.load(values, inside), inside)
        b = gates + heads * VALUE + head
        tl.store(kept + KEY + VALUE, tl.load(b, live), live)
        tl.store(kept + KEY + VALUE + 1, tl.load(b + (GATES - 1) * heads, live), live)


def gated_delta(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    return _run(qkv, gates, weights, heads, batch, state)


def mamba2(
    cbx: Tensor, gates: Tensor, weights: MambaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    return _run(cbx, gates, weights, heads, batch, state)


def _run(
    qkv: Tensor,
    gates: Tensor,
    weights: DeltaWeights | MambaWeights,
    heads: Heads,
    batch: Batch,
    state: DeltaState,
) -> Tensor:
    if isinstance(weights, DeltaWeights):
        is_delta, limits, finish = True, (0.0, 0.0), (weights.norm, weights.eps)
    else:
        is_delta, limits, finish = False, weights.dt_limits, (weights.skip, 0.0)
    rows, sequences, (key, value) = len(qkv), len(batch.row_starts) - 1, state.matrices.shape[2:]
    factors = state.matrices.new_empty(
        rows + sequences * state.rollback, heads.queries, FACTORS.value
    )
    reads = factors.new_empty(rows, heads.queries * value)
    out, head_tiles = qkv.new_empty(reads.shape), cdiv(heads.queries, TILE_HEADS.value)
    shared = (
        *(state.lengths, state.pending, state.entries, batch.slots, batch.positions),
        *(rows, heads.queries, heads.kv, heads.group, heads.offset, state.rollback),
    )
    sizes: dict[str, Any] = {"KEY": key, "VALUE": value, "IS_DELTA": is_delta}
    runtime.launch(
        _find_factors,
        (len(factors), head_tiles),
        *(factors, qkv, gates, *shared, batch.row_starts, weights.a_log, weights.dt_bias, *limits),
        **sizes,
        TILE_KEY=triton.next_power_of_2(key),
    )
    runtime.launch(
        _recur,
        (sequences * heads.queries * cdiv(value, COLUMNS.value),),
        *(reads, state.matrices, factors, qkv, *shared, batch.row_starts),
        **sizes,
        num_warps=1,
    )
    runtime.launch(
        _finish,
        (rows, head_tiles),
        *(out, reads, qkv, gates, *shared, *finish),
        **sizes,
        TILE_KEY=triton.next_power_of_2(key),
        TILE_VALUE=triton.next_power_of_2(value),
    )
    return out
