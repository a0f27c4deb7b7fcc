import math
from itertools import product

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_same_rows, strided
from tests.kernels.sampling import ALL_ONES, SHAPES, draw, padded, peaked, random_noise, tied
from tests.kernels.sweeps import sweep
from tokenshard.utils import cdiv

# A backend takes `exp` in float32, so its masses are this close to the reference's.
MASS_ERROR = 2e-6

SETTINGS = [
    {},
    {"temperature": 0.0, "top_k": 5, "top_p": 0.9, "min_p": 0.1},
    {"top_k": 50},
    {"top_k": 700, "temperature": 2.5},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.9999},
    {"top_p": 0.8, "min_p": 0.01},
    {"top_p": 0.5, "temperature": 1e-30},
    {"top_p": 1e-9, "temperature": 300.0},
    {"min_p": 0.02, "temperature": 1.3},
    {"top_k": 50, "top_p": 0.95},
    {"min_p": 0.001, "top_k": 300, "top_p": 0.6, "temperature": 1.7},
]


def kept_ids(result):
    return [reference.bitmap_ids(words) for words in result.kept]


def check(kernels, scores, settings):
    """Only a top-p cut or a draw that lies within MASS_ERROR of an edge may go either way."""
    noise, before = random_noise(len(settings)), scores.clone()
    result = draw(kernels, scores, settings, noise)
    assert torch.equal(scores, before)
    assert result.kept.shape == (len(scores), cdiv(scores.shape[1], 32))
    for r, (row, ids) in enumerate(zip(scores.tolist(), kept_ids(result), strict=True)):
        filters = settings[r]
        temperature, top_p = filters.get("temperature", 1.0), filters.get("top_p", 1.0)
        if ids != reference.kept(row, **filters):
            assert top_p < 1, filters
            fewest = reference.kept(row, **filters | {"top_p": top_p * (1 - MASS_ERROR)})
            most = reference.kept(row, **filters | {"top_p": top_p * (1 + MASS_ERROR)})
            assert len(fewest) <= len(ids) <= len(most), filters
            assert ids == sorted(reference.best_first(row)[: len(ids)]), filters
        slack = int(MASS_ERROR * 2**64)
        lowest = reference.token(row, ids, temperature, max(noise[r] - slack, 0))
        highest = reference.token(row, ids, temperature, min(noise[r] + slack, ALL_ONES))
        assert int(result.tokens[r]) in ids
        assert lowest <= result.tokens[r] <= highest
        assert result.counts[r] == len(ids)
        assert result.peak[r] == max(row)
        log_mass = reference.log_mass(row, ids, temperature)
        assert float(result.log_mass[r]) == pytest.approx(log_mass, abs=MASS_ERROR)


@sweep("shape, vocab", quick=[(peaked, 1003), (tied, 45)], slow=product(SHAPES, [45, 1003]))
def test_matches_reference(kernels, shape, vocab):
    check(kernels, shape(len(SETTINGS), vocab), SETTINGS)


@sweep("shape", quick=[peaked], slow=SHAPES)
def test_wide_rows_match_reference(kernels, shape):
    settings = [{"top_k": 50, "top_p": 0.95}, {"top_p": 0.9}, {"top_k": 9000, "min_p": 1e-9}]
    check(kernels, shape(3, 17_011), settings)


@sweep("vocab", quick=[33], slow=[1, 32])
def test_top_k_may_reach_or_pass_the_vocabulary(kernels, vocab):
    ks = (max(vocab - 1, 1), vocab, vocab + 1, 2**40 + 1)
    check(kernels, peaked(4, vocab), [{"top_k": k} for k in ks])


@sweep("vocab, k", quick=[(4_157, 4_100)], slow=[(49_157, 40_000)])
def test_a_wide_flat_row_is_cut_and_drawn_exactly(kernels, vocab, k):
    settings = [{}, {"top_k": k + 1}, {"top_p": 0.5}, {"top_k": k, "top_p": 0.25}]
    counts, noise = [vocab, k + 1, cdiv(vocab, 2), k // 4], random_noise(4)
    result = draw(kernels, torch.full((4, vocab), -3.25), settings, noise)
    assert kept_ids(result) == [list(range(count)) for count in counts]
    assert result.counts.tolist() == counts
    assert result.tokens.tolist() == [n * c >> 64 for n, c in zip(noise, counts, strict=True)]
    assert result.log_mass.tolist() == [reference.float32(math.log(c)) for c in counts]


def test_noise_is_unsigned_and_every_bit_of_it_counts(kernels):
    third = cdiv(2**64, 3)
    noise = [0, third - 1, third, 2**63, ALL_ONES]
    result = draw(kernels, padded([1, 1, 1], 40, copies=5), [{}] * 5, noise)
    assert result.tokens.tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("row", "filters", "ids"),
    [
        ([3, 2, 2, 2, 1], {"top_k": 2}, [0, 1]),
        ([3, 2, 2, 2, 1], {"top_k": 3, "top_p": 0.7}, [0, 1]),
        ([1, 2, 2, 2], {"temperature": 0.0}, [1]),
        ([0, 1, 5], {"top_p": 1e-8}, [2]),
        ([5, 1, 5], {"top_p": 1e-300}, [0]),
        ([2, 2, 2, 2], {"top_p": 0.5}, [0, 1]),
        ([2, 2, 2, 2], {"top_p": 0.5 + 1e-12}, [0, 1, 2]),
        ([0, -100, -200], {"top_p": 1 - 1e-16}, [0]),
        ([0, -100, -200], {}, [0, 1, 2]),
        ([0, -100, -200], {"top_k": 2}, [0, 1]),
        ([4, 3, 4], {"min_p": 1.0}, [0, 2]),
        ([0, math.log(0.5), -0.6932], {"min_p": 0.5}, [0, 1]),
        ([0, -3e38], {"min_p": 1e-300, "temperature": 1e300}, [0, 1]),
        ([-1, -0.0, 0.0, -0.0], {"top_k": 2}, [1, 2]),
        ([-1, -0.0, 0.0], {"temperature": 0.0}, [1]),
        ([-1, -0.0, 0.0], {"min_p": 1.0}, [1, 2]),
        ([-3e38, 3e38, 0], {"top_k": 2}, [1, 2]),
    ],
)
def test_keeps_exactly(kernels, row, filters, ids):
    assert kept_ids(draw(kernels, padded(row, 70), [filters])) == [ids]


@sweep("temperature", quick=[1e-300], slow=[1e-4, 1e-40])
def test_a_tiny_temperature_picks_the_best(kernels, temperature):
    settings = [{"temperature": temperature}] * 2
    result = draw(kernels, padded([10, 12, 11], 40, copies=2), settings, [0, ALL_ONES])
    assert result.tokens.tolist() == [1, 1]
    assert result.log_mass.tolist() == [0, 0]


def test_extreme_noise_never_picks_a_banned_token(kernels):
    scores = padded([-torch.inf] * 7 + [1.5], 100, copies=2)
    assert draw(kernels, scores, [{}] * 2, [0, ALL_ONES]).tokens.tolist() == [7, 7]


def test_tokens_as_rare_as_one_in_a_billion_can_be_drawn(kernels):
    row = [0.0] + [-20.0] * 49_151
    tail = round(math.exp(-20) * 2**40)
    total = 2**40 + 49_151 * tail
    tokens = [0, 1, 30_000, 49_151]
    noise = [((2**40 + (token - 1) * tail + tail // 2) << 64) // total for token in tokens]
    result = draw(kernels, torch.tensor([row] * 4), [{}] * 4, noise)
    assert result.tokens.tolist() == tokens


@sweep("filters", quick=[{"top_k": 5, "top_p": 0.9}], slow=[{}, {"temperature": 0.0}])
def test_a_bad_row_fails_alone(kernels, filters):
    scores, noise = peaked(6, 300), random_noise(6)
    clean = draw(kernels, scores[[0, 5]], [filters] * 2, [noise[0], noise[5]])
    scores[1], scores[2, 299], scores[4] = torch.nan, torch.inf, -torch.inf
    scores.view(torch.int32)[3, 17] = -1  # a NaN with its sign bit set
    result = draw(kernels, scores, [filters] * 6, noise)
    assert_same_rows(clean, result, [0, 5])
    assert result.peak[1:4].isnan().all()
    assert result.peak[4] == -torch.inf
    for field in (result.tokens, result.kept, result.counts, result.log_mass):
        assert not field[1:5].any()


@sweep("shape", quick=[peaked], slow=[tied])
def test_a_row_has_the_same_bits_in_any_batch_and_layout(kernels, shape):
    scores, noise = shape(len(SETTINGS), 1003), random_noise(len(SETTINGS))
    whole = draw(kernels, scores, SETTINGS, noise)
    for rows in ([7], [4], [8, 0, 2, 1]):
        settings, their_noise = [SETTINGS[r] for r in rows], [noise[r] for r in rows]
        assert_same_rows(draw(kernels, strided(scores[rows]), settings, their_noise), whole, rows)


def test_zero_rows(kernels):
    result = draw(kernels, torch.zeros(0, 70), [])
    assert result.kept.shape == (0, 3)
    assert result.tokens.shape == result.counts.shape == result.log_mass.shape == (0,)
    assert result.tokens.dtype == result.kept.dtype == result.counts.dtype == torch.int32
    assert result.peak.dtype == result.log_mass.dtype == torch.float32


@pytest.mark.parametrize("width", [0, 1, 3, 64, 9001, 9100])
def test_bitmap_ids_lists_the_first_set_bits(kernels, width):
    vocab = 9001
    some = sorted(torch.randperm(vocab)[:200].tolist())
    id_lists = [[], [31], [0, 31, 32, 63, vocab - 1], some, list(range(vocab))]
    result = kernels.bitmap_ids(reference.bitmap(id_lists, vocab), width)
    assert result.dtype == torch.int32
    assert result.tolist() == [(ids + [-1] * width)[:width] for ids in id_lists]


def test_bitmap_ids_of_zero_rows(kernels):
    assert kernels.bitmap_ids(torch.zeros(0, 3, dtype=torch.int32), 5).shape == (0, 5)
