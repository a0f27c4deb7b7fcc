"""The kernels that feed a step and take in its tokens."""

import pytest
import torch

from tokenshard.kernels.interface import Batch
from tokenshard.kernels.tokens import SampledRows, TokenTable
from tokenshard.protocol.records import Status

OK, REJECTED, UNUSED, EMPTY = Status.OK, Status.REJECTED, Status.UNUSED, Status.EMPTY


def splitmix64(bits):
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits %= 2**64
        bits = (bits ^ bits >> shift) * multiplier % 2**64
    return bits ^ bits >> 31


def test_noise_is_splitmix64_of_the_seed_and_the_position(kernels):
    gamma, seeds = 0x9E3779B97F4A7C15, [0, 1, -1, 2**63 - 1, -(2**63)]
    assert splitmix64(gamma) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    slots, positions = torch.randint(5, (150,)), torch.randint(2**20, (150,))
    bits = kernels.noise(torch.tensor(seeds), slots, positions)
    assert [value % 2**64 for value in bits.tolist()] == [
        splitmix64(splitmix64(seeds[slot] + gamma) + position * gamma)
        for slot, position in zip(slots.tolist(), positions.tolist(), strict=True)
    ]


def table_of(cursors, draft_counts=(0, 0, 0)):
    """Slot `s` holds the token `1000 * s + p` at position `p`."""
    tokens = (1000 * torch.arange(3)[:, None] + torch.arange(200)).int()
    return TokenTable(tokens, torch.tensor(cursors), torch.tensor(draft_counts).int(), 3)


def test_rows_start_at_the_cursors_which_move_past_them(kernels):
    table, slots = table_of([5, 6, 7]), torch.tensor([2] * 150 + [0])
    tokens, positions = kernels.next_rows(table, slots, torch.tensor([0, 150, 151]))
    assert positions.tolist() == [*range(7, 157), 5]
    assert tokens.tolist() == [*range(2007, 2157), 5]
    assert table.cursors.tolist() == [6, 6, 157]


@pytest.mark.parametrize("bucket", [4, 6, 128])
def test_padding_rows_are_sequences_of_their_own(kernels, bucket):
    real = [torch.tensor(values) for values in ([2, 2, 2, 0], [7, 8, 9, 5], [0, 3, 4])]
    buffers = torch.full((3, bucket + 2), -1)
    padded = Batch(buffers[0, :bucket], buffers[1, :bucket], buffers[2, :-1], 3, 10)
    tokens, extra = torch.full((bucket,), -1).int(), bucket - 4
    kernels.pad_batch(torch.tensor([1, 2, 3, 4]).int(), Batch(*real, 3, 10), tokens, padded, 99)
    assert tokens.tolist() == [1, 2, 3, 4] + [0] * extra
    assert buffers.tolist() == [
        [2, 2, 2, 0, *[99] * extra, -1, -1],
        [7, 8, 9, 5, *[0] * extra, -1, -1],
        [0, 3, *range(4, bucket + 1), bucket, bucket, -1],
    ]


@pytest.mark.parametrize(
    ("drafts", "rows", "statuses"),
    [
        (0, [(OK, 7)], [OK]),
        (0, [(EMPTY, 7)], [EMPTY]),
        (3, [(OK, 1011), (OK, 1012), (OK, 1013), (OK, 7)], [OK] * 4),
        (3, [(OK, 1011), (OK, 1012)], [OK] * 2),
        (3, [(OK, 1011), (OK, 7), (OK, 1013), (EMPTY, 8)], [OK, OK, REJECTED, REJECTED]),
        (3, [(OK, 1011), (EMPTY, 1012), (OK, 1013)], [OK, EMPTY, REJECTED]),
        (1, [(OK, 1011), (OK, 1012), (OK, 1013), (OK, 7)], [OK, OK, UNUSED, UNUSED]),
        (1, [(OK, 7), (OK, 1012), (OK, 1013)], [OK, REJECTED, UNUSED]),
    ],
)
def test_tokens_count_up_to_the_first_wrong_draft_or_failure(kernels, drafts, rows, statuses):
    """Slot 1 ran these rows from position 10, after a row of slot 2 with a narrower record."""
    table = table_of([0, 99, 99], [0, drafts, 0])
    expected, accepted = table.tokens.clone(), statuses.count(OK)
    records = torch.tensor([OK, 5, *(word for row in rows for word in (*row, -3))]).int()
    positions = torch.tensor([4, *range(10, 10 + len(rows))])
    sampled = SampledRows(*torch.tensor([[2, 1], [0, 1], [1, len(rows)], [0, 2], [2, 3]]))
    cursors, last_rows = kernels.commit_tokens(table, positions, records, sampled)

    marked = [[status, token, -3] for status, (_, token) in zip(statuses, rows, strict=True)]
    assert records[2:].view(-1, 3).tolist() == marked
    assert (cursors.tolist(), last_rows.tolist()) == ([5, 10 + accepted], [0, max(accepted, 1)])
    assert table.cursors.tolist() == [0, 10 + accepted, 5]
    expected[2, 5] = 5
    expected[1, 11 : 11 + accepted] = torch.tensor([token for _, token in rows[:accepted]])
    assert torch.equal(table.tokens, expected)
