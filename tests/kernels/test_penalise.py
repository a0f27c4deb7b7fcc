import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_same_bits, strided
from tokenshard.kernels.sampling import History, Penalties


def check(kernels, scores, tokens, rows):
    """Each of `rows` is (slot, prompt length, length, repetition, frequency, presence)."""
    columns = torch.tensor(rows, dtype=torch.float32).view(-1, 6).T.contiguous()
    slots, prompt_lengths, lengths = columns[:3].long()
    expected = scores.clone()
    for r, (slot, prompt, length, *_) in enumerate(rows):
        seen, settings = tokens[slot].tolist(), columns[3:, r].tolist()
        row = reference.penalise(scores[r].tolist(), seen[:prompt], seen[prompt:length], *settings)
        expected[r] = torch.tensor(row)
    history = History(tokens, slots, lengths, prompt_lengths)
    kernels.penalise(scores, history, Penalties(*columns[3:]))
    assert_same_bits(scores, expected)


@pytest.mark.parametrize(("vocab", "length"), [(7, 40), (1001, 300), (5003, 2500)])
@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_matches_reference_bit_for_bit(kernels, vocab, length, layout):
    rows = [
        (2, length // 3, length, 1.3, 0.7, 0.1),
        (2, length // 3, length - 9, 1.3, 0.7, 0.1),  # rows of one sequence share a slot
        (0, 11, 11, 1.1, 2.0, 2.0),
        (1, 0, 30, 1.0, -0.3, 0.0),
        (3, 5, 30, 0.6, 0.0, -1.7),
        (3, 5, 30, 1.0, 0.0, 0.0),
        (0, 0, 0, 2.0, 1.0, 1.0),
    ]
    tokens = torch.randint(vocab, (4, length), dtype=torch.int32)
    check(kernels, layout(torch.randn(len(rows), vocab) * 5), tokens, rows)


def test_zeros_and_banned_tokens(kernels):
    scores = torch.tensor([[0.0, -0.0, -torch.inf, 0.0, -0.0, -torch.inf]])
    check(kernels, scores, torch.arange(6, dtype=torch.int32)[None], [(0, 3, 6, 1.5, 0.5, 0.25)])


def test_a_token_repeated_many_times_is_counted_exactly(kernels):
    tokens = torch.ones(1, 70_000, dtype=torch.int32)
    check(kernels, torch.randn(1, 3), tokens, [(0, 1000, 70_000, 1.2, 0.01, 0.5)])


def test_tokens_past_the_length_are_not_read(kernels):
    tokens = torch.tensor([[1, 2, -1, 2**31 - 1]], dtype=torch.int32)
    check(kernels, torch.randn(1, 5), tokens, [(0, 1, 2, 1.5, 1.0, 1.0)])


def test_zero_rows(kernels):
    check(kernels, torch.randn(0, 5), torch.zeros(1, 4, dtype=torch.int32), [])
