"""The integer operations that feed a step and take in its tokens. See `Kernels`."""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu.jit import inlined, serial
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.tokens import GAMMA, MULTIPLIERS, SampledRows, TokenTable
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD, Status

# Numba's cache knows only this folder's source, so constants from elsewhere are arguments.
HASH = np.array([GAMMA, *MULTIPLIERS]).view(np.uint64)
_CODES = np.array([STATUS_WORD, TOKEN_WORD, Status.OK, Status.REJECTED, Status.UNUSED])


def next_rows(table: TokenTable, slots: Tensor, row_starts: Tensor) -> tuple[Tensor, Tensor]:
    tokens, positions = np.empty(len(slots), np.int32), np.empty(len(slots), np.int64)
    arrays = table.tokens.numpy(), table.cursors.numpy(), slots.numpy(), row_starts.numpy()
    _next_rows(*arrays, tokens, positions)
    return torch.from_numpy(tokens), torch.from_numpy(positions)


@serial
def _next_rows(
    table: np.ndarray,
    cursors: np.ndarray,
    slots: np.ndarray,
    row_starts: np.ndarray,
    tokens: np.ndarray,
    positions: np.ndarray,
) -> None:
    for row in range(row_starts[-1]):
        slot = slots[row]
        tokens[row], positions[row] = table[slot, cursors[slot]], cursors[slot]
        cursors[slot] += 1


def pad_batch(
    tokens: Tensor, batch: Batch, padded_tokens: Tensor, padded: Batch, padding_slot: int
) -> None:
    given = tokens, batch.slots, batch.positions, batch.row_starts
    buffers = padded_tokens, padded.slots, padded.positions, padded.row_starts
    _pad_batch(*[tensor.numpy() for tensor in given + buffers], padding_slot)


@serial
def _pad_batch(
    tokens: np.ndarray,
    slots: np.ndarray,
    positions: np.ndarray,
    starts: np.ndarray,
    padded_tokens: np.ndarray,
    padded_slots: np.ndarray,
    padded_positions: np.ndarray,
    padded_starts: np.ndarray,
    padding_slot: int,
) -> None:
    rows, sequences = len(tokens), len(starts) - 1
    for row in range(len(padded_tokens)):
        padded_tokens[row] = tokens[row] if row < rows else 0
        padded_slots[row] = slots[row] if row < rows else padding_slot
        padded_positions[row] = positions[row] if row < rows else 0
    for i in range(len(padded_starts)):
        after = min(rows + i - sequences, len(padded_tokens))
        padded_starts[i] = starts[i] if i < sequences else after


def noise(seeds: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    out = np.empty(len(slots), np.int64)
    _noise(out, seeds.numpy(), slots.numpy(), positions.numpy(), HASH)
    return torch.from_numpy(out)


@inlined
def _mix(bits: np.uint64, first: np.uint64, second: np.uint64) -> np.uint64:
    bits = (bits ^ bits >> np.uint64(30)) * first
    bits = (bits ^ bits >> np.uint64(27)) * second
    return bits ^ bits >> np.uint64(31)


@serial
def _noise(
    out: np.ndarray, seeds: np.ndarray, slots: np.ndarray, positions: np.ndarray, hash: np.ndarray
) -> None:
    for row in range(len(out)):
        out[row] = hash_position(seeds[slots[row]], positions[row], hash)


@inlined
def hash_position(seed: int, position: int, hash: np.ndarray) -> np.int64:
    """One row's noise, given the constants `HASH`."""
    gamma, first, second = hash[0], hash[1], hash[2]
    mixed = _mix(np.uint64(seed) + gamma, first, second)
    return np.int64(_mix(mixed + np.uint64(position) * gamma, first, second))


def commit_tokens(
    table: TokenTable, positions: Tensor, records: Tensor, sampled: SampledRows
) -> tuple[Tensor, Tensor]:
    out = np.empty((2, len(sampled.slots)), np.int64)
    tensors = table.tokens, table.cursors, table.draft_counts, positions, records, *sampled
    _commit_tokens(*(tensor.numpy() for tensor in tensors), out, _CODES)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


@serial
def _commit_tokens(
    table: np.ndarray,
    cursors: np.ndarray,
    draft_counts: np.ndarray,
    positions: np.ndarray,
    records: np.ndarray,
    slots: np.ndarray,
    first_rows: np.ndarray,
    row_counts: np.ndarray,
    first_words: np.ndarray,
    row_words: np.ndarray,
    out: np.ndarray,
    codes: np.ndarray,
) -> None:
    status_word, token_word, ok, rejected, unused = codes[0], codes[1], codes[2], codes[3], codes[4]
    for sequence, slot in enumerate(slots):
        position, accepted, follows = positions[first_rows[sequence]], 0, True
        for place in range(row_counts[sequence]):
            record = first_words[sequence] + place * row_words[sequence]
            if place > draft_counts[slot]:
                records[record + status_word] = unused
            elif not follows:
                records[record + status_word] = rejected
            elif records[record + status_word] == ok:
                accepted += 1
                follows = table[slot, position + accepted] == records[record + token_word]
                table[slot, position + accepted] = records[record + token_word]
            else:
                follows = False
        cursors[slot] = out[0, sequence] = position + accepted
        out[1, sequence] = first_rows[sequence] + max(accepted - 1, 0)
