"""The integer operations that feed a step and take in its tokens. See `Kernels`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.tokens import GAMMA, MULTIPLIERS, SampledRows, TokenTable
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD, Status
from tokenshard.utils import cdiv

TILE = tl.constexpr(128)
_GAMMA, _FIRST, _SECOND = map(tl.constexpr, (GAMMA, *MULTIPLIERS))
_STATUS_WORD, _TOKEN_WORD = tl.constexpr(STATUS_WORD), tl.constexpr(TOKEN_WORD)
_OK, _REJECTED, _UNUSED = (
    tl.constexpr(s.value) for s in (Status.OK, Status.REJECTED, Status.UNUSED)
)


@runtime.kernel()
def _next_rows(
    table: tl.tensor,
    cursors: tl.tensor,
    slots: tl.tensor,
    row_starts: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    stride: tl.int64,
) -> None:
    first = tl.load(row_starts + tl.program_id(0))
    rows, slot = tl.load(row_starts + tl.program_id(0) + 1) - first, tl.load(slots + first)
    # One thread moves the cursor and tells the others where it was, so none can see it moved.
    cursor = tl.atomic_add(cursors + slot, rows, sem="relaxed")
    for start in range(0, rows, TILE):
        at = start + tl.arange(0, TILE)
        token = tl.load(table + slot * stride + cursor + at, at < rows)
        tl.store(tokens + first + at, token, at < rows)
        tl.store(positions + first + at, cursor + at, at < rows)


def next_rows(table: TokenTable, slots: Tensor, row_starts: Tensor) -> tuple[Tensor, Tensor]:
    tokens, positions = table.tokens.new_empty(len(slots)), torch.empty_like(slots)
    arguments = table.tokens, table.cursors, slots, row_starts, tokens, positions
    runtime.launch(_next_rows, (len(row_starts) - 1,), *arguments, table.tokens.stride(0))
    return tokens, positions


@runtime.kernel()
def _pad_batch(
    tokens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    padded_tokens: tl.tensor,
    padded_slots: tl.tensor,
    padded_positions: tl.tensor,
    padded_row_starts: tl.tensor,
    rows: tl.int32,
    sequences: tl.int32,
    bucket: tl.int32,
    padding_slot: tl.int32,
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real, inside = at < rows, at < bucket
    tl.store(padded_tokens + at, tl.load(tokens + at, real, 0), inside)
    tl.store(padded_slots + at, tl.where(real, tl.load(slots + at, real), padding_slot), inside)
    tl.store(padded_positions + at, tl.load(positions + at, real, 0), inside)
    start = tl.load(row_starts + at, at < sequences)
    start = tl.where(at < sequences, start, tl.minimum(rows + at - sequences, bucket))
    tl.store(padded_row_starts + at, start, at <= bucket)


def pad_batch(
    tokens: Tensor, batch: Batch, padded_tokens: Tensor, padded: Batch, padding_slot: int
) -> None:
    bucket = len(padded_tokens)
    runtime.launch(
        _pad_batch,
        (cdiv(bucket + 1, TILE.value),),
        *(tokens, batch.slots, batch.positions, batch.row_starts),
        *(padded_tokens, padded.slots, padded.positions, padded.row_starts),
        len(tokens),
        len(batch.row_starts) - 1,
        bucket,
        padding_slot,
    )


@triton.jit
def _xor_shift(bits: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return bits ^ (bits.to(tl.uint64, bitcast=True) >> SHIFT).to(tl.int64, bitcast=True)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    return _xor_shift(_xor_shift(_xor_shift(bits, 30) * _FIRST, 27) * _SECOND, 31)


@runtime.kernel()
def _noise(
    seeds: tl.tensor, slots: tl.tensor, positions: tl.tensor, out: tl.tensor, rows: tl.int32
) -> None:
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    seed = tl.load(seeds + tl.load(slots + at, at < rows, 0), at < rows, 0)
    position = tl.load(positions + at, at < rows, 0)
    tl.store(out + at, _mix(_mix(seed + _GAMMA) + position * _GAMMA), at < rows)


def noise(seeds: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    out = torch.empty_like(positions)
    runtime.launch(_noise, (cdiv(len(out), TILE.value),), seeds, slots, positions, out, len(out))
    return out


@runtime.kernel()
def _commit_tokens(
    table: tl.tensor,
    cursors: tl.tensor,
    draft_counts: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    slots: tl.tensor,  # This and the next four are as in `SampledRows`.
    first_rows: tl.tensor,
    row_counts: tl.tensor,
    first_words: tl.tensor,
    row_words: tl.tensor,
    new_cursors: tl.tensor,
    last_rows: tl.tensor,
    stride: tl.int64,
    PLACES: tl.constexpr,
) -> None:
    sequence, place = tl.program_id(0), tl.arange(0, PLACES)
    slot, first_row = tl.load(slots + sequence), tl.load(first_rows + sequence)
    position, live = tl.load(positions + first_row), place < tl.load(row_counts + sequence)
    record = records + tl.load(first_words + sequence) + place * tl.load(row_words + sequence)
    status, drawn = tl.load(record + _STATUS_WORD, live, 0), tl.load(record + _TOKEN_WORD, live, 0)
    table += slot * stride + position

    # The rows after the first that fails, or that draws another token than its draft, are void.
    draft = tl.load(table + place + 1, place + 1 < tl.load(row_counts + sequence), -1)
    last = tl.min(tl.where((status == _OK) & (drawn == draft), PLACES, place))
    status = tl.where(place > last, _REJECTED, status)
    status = tl.where(place > tl.load(draft_counts + slot), _UNUSED, status)
    accepted = tl.sum((live & (status == _OK)).to(tl.int32))

    # The stores depend on both reductions, so every thread has loaded before any stores.
    tl.store(record + _STATUS_WORD, status, live & (place >= accepted))
    tl.store(table + place + 1, drawn, place + 1 == accepted)
    tl.store(cursors + slot, position + accepted)
    tl.store(new_cursors + sequence, position + accepted)
    tl.store(last_rows + sequence, first_row + tl.maximum(accepted - 1, 0))


def commit_tokens(
    table: TokenTable, positions: Tensor, records: Tensor, sampled: SampledRows
) -> tuple[Tensor, Tensor]:
    cursors, last_rows = positions.new_empty(2, len(sampled.slots))
    runtime.launch(
        _commit_tokens,
        (len(cursors),),
        *(table.tokens, table.cursors, table.draft_counts, positions, records),
        *sampled,
        cursors,
        last_rows,
        table.tokens.stride(0),
        PLACES=triton.next_power_of_2(1 + table.max_drafts),
        num_warps=1,
    )
    return cursors, last_rows
