"""Split-KV attention: how a batch is dealt to programs, and how their partial results are merged.

Keys are cut into spans at fixed absolute positions. Each span gets a softmax of its own, and a
row's spans are merged in order, so it does not matter to the bits which program took which span.

The work is dealt on the device from the sequences' real lengths, because a CUDA graph fixes the
grid and the buffers before they are known. The `quota` is the most spans that one program takes. A
sequence within the quota needs one program for each tile of its queries and each KV head. A longer
one is split: several programs store a partial result for each span, and `merge` joins them.

Each tiling has a deal of its own, of the sequences whose count of lanes suits it. So decodes keep
their narrow tiles beside a prompt, and one graph serves any mix of the two.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.utils import cdiv

SPAN = tl.constexpr(512)
# The peak of an empty softmax is finite, so that no merge computes inf - inf.
NO_PEAK = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
PARTIAL_BYTES = 64 << 20
ANY_LANES = 2**30
TILE_SEQUENCES = tl.constexpr(256)
TILE_HEADS = tl.constexpr(4)


@dataclass(frozen=True, slots=True)
class Split:
    """How a batch is dealt. Programs are counted for one KV head.

    A partial result covers one span of one row. Those of a split sequence lie in the order
    [spans, KV heads, rows, group].
    """

    programs: int  # at least as many as have work
    quota: Tensor  # int32 [1]
    program_starts: Tensor  # int32 [sequences + 1]: each sequence's first program, then the count
    partial_starts: Tensor  # int32 [sequences + 1]: likewise, for its partial results
    totals: Tensor  # float32 [capacity * KV heads * group, dim]: the sums of weighted values
    peaks: Tensor  # float32 [capacity * KV heads * group]: the best scores
    weights: Tensor  # float32 [capacity * KV heads * group]: the sums of weights


@triton.jit
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The best score and the sum of weights before any span: none, or those of a head's sink."""
    if sinks is None:
        peak, weight = tl.full(head.shape, NO_PEAK, tl.float32), tl.zeros(head.shape, tl.float32)
    else:
        peak, weight = tl.load(sinks + head, live, 0.0) * LOG2_E, tl.full(head.shape, 1, tl.float32)
    return peak, weight


@triton.jit
def merge_softmaxes(
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    span_peak: tl.tensor,
    span_weight: tl.tensor,
    span_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Join two running softmaxes: best score, sum of weights, and sum of weighted values."""
    new_peak = tl.maximum(peak, span_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(span_peak - new_peak)
    return new_peak, weight * old + span_weight * new, total * old + span_total * new


@triton.jit
def find_sequence(starts: tl.tensor, sequences: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The `s` with `starts[s] <= index < starts[s + 1]`, or `sequences` if there is none.

    Counting takes one round of loads, where a bisection would wait for each load in turn.
    """
    found = sequences * 0
    for first in range(0, sequences, TILE_SEQUENCES):
        each = first + tl.arange(0, TILE_SEQUENCES)
        found += tl.sum(
            (tl.load(starts + each + 1, each < sequences, index + 1) <= index).to(tl.int32)
        )
    return found


@triton.jit
def measure_sequence(
    row_starts: tl.tensor,
    positions: tl.tensor,
    sequence: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first row and row count, and the first and the count of the spans they see."""
    first_row = tl.load(row_starts + sequence, sequence < sequences, 0).to(tl.int32)
    rows = tl.load(row_starts + sequence + 1, sequence < sequences, 0).to(tl.int32) - first_row
    position = tl.load(positions + first_row, rows > 0, 0).to(tl.int32)
    first_span = tl.maximum(position - window + 1, 0) // SPAN
    return first_row, rows, first_span, (position + rows + SPAN - 1) // SPAN - first_span


@triton.jit
def _if_suited(rows: tl.tensor, group: tl.tensor, fewest: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.where((rows * group >= fewest) & (rows * group <= most), rows, 0)


@runtime.kernel()
def _deal(
    quota_out: tl.tensor,  # This and the next two are filled in as `Split` describes them.
    program_starts: tl.tensor,
    partial_starts: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    sequences: tl.int32,
    window: tl.int32,
    group: tl.int32,
    lanes: tl.int32,
    fewest: tl.int32,  # Sequences with fewer lanes than this, or more than the next, get nothing.
    most: tl.int32,
    pool: tl.int32,
    capacity: tl.int32,
) -> None:
    each = tl.arange(0, TILE_SEQUENCES)
    work = tl.full((), 0, tl.int64)
    for first in range(0, sequences, TILE_SEQUENCES):
        _, rows, _, spans = measure_sequence(row_starts, positions, first + each, sequences, window)
        rows = _if_suited(rows, group, fewest, most)
        work += tl.sum(tl.cdiv(rows * group, lanes).to(tl.int64) * spans)

    # With an even share of the work as the quota, splitting adds at most `pool` programs. The
    # quota then doubles until the sequences that exceed it have room for their partial results.
    quota = tl.maximum(tl.cdiv(work, pool), 1).to(tl.int32)
    dealing = quota > 0
    while dealing:
        tl.store(quota_out, quota)
        program_count, partial_count = quota * 0, work * 0
        for first in range(0, sequences + 1, TILE_SEQUENCES):
            at = first + each
            _, rows, _, spans = measure_sequence(row_starts, positions, at, sequences, window)
            rows = _if_suited(rows, group, fewest, most)
            programs = tl.cdiv(rows * group, lanes) * tl.cdiv(spans, quota)
            partials = tl.where(spans > quota, rows.to(tl.int64) * spans, 0)
            first_program = program_count + tl.cumsum(programs, 0) - programs
            first_partial = partial_count + tl.cumsum(partials, 0) - partials
            tl.store(program_starts + at, first_program, at <= sequences)
            tl.store(partial_starts + at, first_partial, at <= sequences)
            program_count += tl.sum(programs)
            partial_count += tl.sum(partials)
        dealing = partial_count > capacity
        quota *= 2


@runtime.kernel("totals", "out")
def _merge_spans(
    out: tl.tensor,  # [rows, query_heads, DIM]
    totals: tl.tensor,  # This and the next three are as in `Split`.
    peaks: tl.tensor,
    weights: tl.tensor,
    partial_starts: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    canvas_starts: tl.tensor,  # as in `Canvases`, or None
    sinks: tl.tensor,  # float32 [query_heads], or None
    sequences: tl.int32,
    query_heads: tl.int32,
    kv_heads: tl.int32,
    group: tl.int32,
    head_offset: tl.int32,
    window: tl.int32,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    sequence = find_sequence(row_starts, sequences, row)
    first_row, rows, first_span, spans = measure_sequence(
        row_starts, positions, sequence, sequences, window
    )
    first_partial = tl.load(partial_starts + sequence)
    if tl.load(partial_starts + sequence + 1, sequence < sequences, 0) <= first_partial:
        return
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    i = tl.arange(0, TILE_DIM)[None, :]
    live = head < query_heads
    kv_head, member = (head + head_offset) // group, (head + head_offset) % group
    origin = (first_partial * kv_heads + kv_head * rows + row - first_row) * group + member
    position = tl.load(positions + row).to(tl.int32)

    peak, weight = start_softmax(sinks, head, live)
    total = tl.full((TILE_HEADS, TILE_DIM), 0, tl.float32)
    start, end = tl.maximum(position - window + 1, 0) // SPAN, position // SPAN + 1
    if canvas_starts is not None:
        in_canvas = tl.load(canvas_starts + tl.load(slots + row)) >= 0
        start = tl.where(in_canvas, first_span, start)
        end = tl.where(in_canvas, first_span + spans, end)
    for span in tl.range(start, end, num_stages=4):
        at = origin + (span - first_span) * kv_heads * rows * group
        span_peak, span_weight = tl.load(peaks + at, live, 0.0), tl.load(weights + at, live, 0.0)
        span_total = tl.load(totals + at * DIM + i, live & (i < DIM), 0.0)
        peak, weight, total = merge_softmaxes(
            peak, weight, total, span_peak, span_weight, span_total
        )
    vector = row.to(tl.int64) * query_heads + head
    tl.store(out + vector * DIM + i, total * tl.div_rn(1.0, weight), live & (i < DIM))


def deal(
    heads: Heads,
    batch: Batch,
    window: int,
    lanes: int,
    pool: int,
    fewest: int = 1,
    most: int = ANY_LANES,
) -> Split:
    """Deal sequences to about `pool` programs for each KV head, in tiles of `lanes` queries.

    It takes those that have from `fewest` to `most` lanes in all.
    """
    rows, sequences = len(batch.positions), len(batch.row_starts) - 1
    vectors = PARTIAL_BYTES // ((heads.dim + 2) * torch.float32.itemsize)
    totals = batch.positions.new_empty(vectors, heads.dim, dtype=torch.float32)
    peaks, weights = totals.new_empty(2, vectors)
    terms = window, heads.group, lanes, fewest, most, pool, vectors // (heads.kv * heads.group)
    if terms not in batch.shared:  # Layers that agree on these terms are dealt alike.
        starts = totals.new_empty(2, sequences + 1, dtype=torch.int32)
        batch.shared[terms] = dealt = starts.new_empty(1), *starts
        runtime.launch(_deal, (1,), *dealt, batch.row_starts, batch.positions, sequences, *terms)
    quota, program_starts, partial_starts = batch.shared[terms]
    all_lanes = rows * heads.group
    most_tiles = min(sequences, all_lanes // fewest) + (all_lanes // lanes if most > lanes else 0)
    # The bound on the lengths changes no program's work. It only saves starting idle programs.
    programs = min(most_tiles + pool, most_tiles * cdiv(batch.max_length, SPAN.value))
    return Split(programs, quota, program_starts, partial_starts, totals, peaks, weights)


def merge(
    out: Tensor,
    split: Split,
    heads: Heads,
    batch: Batch,
    window: int,
    canvas_starts: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """Write the rows of `out` whose sequences were split."""
    runtime.launch(
        _merge_spans,
        (len(out) if batch.max_length > SPAN.value else 0, cdiv(heads.queries, TILE_HEADS.value)),
        out,
        split.totals,
        split.peaks,
        split.weights,
        split.partial_starts,
        batch.row_starts,
        batch.positions,
        batch.slots,
        canvas_starts,
        sinks,
        len(batch.row_starts) - 1,
        heads.queries,
        heads.kv,
        heads.group,
        heads.offset,
        window,
        DIM=heads.dim,
        TILE_DIM=triton.next_power_of_2(heads.dim),
        num_warps=1,
    )
