import math
from itertools import product

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_same_bits, assert_same_rows, strided
from tests.kernels.sampling import SHAPES, draw, padded, peaked, rank, tied
from tests.kernels.sweeps import sweep


def check(kernels, scores, ids, k, id_lists=None, temperatures=None):
    kept = id_lists and reference.bitmap(id_lists, scores.shape[1])
    before = scores.clone()
    result = rank(kernels, scores, ids, k, kept, temperatures)
    assert_same_bits(scores, before)
    for r, row in enumerate(scores.tolist()):
        if id_lists:
            allowed = set(id_lists[r])
            row = [x if i in allowed else -math.inf for i, x in enumerate(row)]
        order = reference.best_first(row)
        top = (order + [-1] * k)[:k]
        assert result.top_ids[r].tolist() == top
        assert result.top_scores[r].tolist() == [row[i] if i >= 0 else -math.inf for i in top]
        places = list(zip(result.scores[r].tolist(), result.ranks[r].tolist(), strict=True))
        assert places == [reference.place(row, int(i)) for i in ids[r]]
        assert result.peak[r] == max(row)
        log_mass = reference.log_mass(row, order, temperatures[r] if temperatures else 1.0)
        assert float(result.log_mass[r]) == pytest.approx(log_mass, abs=2e-6)


@sweep(
    "shape, size",
    quick=[(peaked, (1, 1)), (peaked, (45, 0)), (tied, (45, 45)), (peaked, (17_011, 20))],
    slow=product(SHAPES, [(1, 1), (45, 0), (45, 45), (1003, 5), (17_011, 20)]),
)
def test_matches_reference(kernels, shape, size):
    vocab, k = size
    ids = torch.randint(vocab, (2, 3))
    ids[1, 1] = -1
    check(kernels, shape(2, vocab), ids, k, temperatures=[1.0, 0.6])


@sweep("shape, k", quick=[(tied, 2501)], slow=product([peaked, tied], [700, 2501]))
def test_k_may_be_as_large_as_the_vocabulary(kernels, shape, k):
    check(kernels, shape(1, 2501), [[]], k)


def test_many_ids_may_be_placed(kernels):
    check(kernels, tied(2, 301), torch.randint(-1, 301, (2, 70)), 1)


@sweep("vocab", quick=[4_157], slow=[49_157])
def test_a_wide_flat_row_lists_its_lowest_ids(kernels, vocab):
    check(kernels, torch.full((1, vocab), 2.5), [[vocab - 1]], 7)


def test_both_zeros_tie(kernels):
    check(kernels, padded([-1, -0.0, 0.0, -0.0, 0.0], 40), [[1, 2, 0]], 3)


def test_scores_outside_the_bitmap_count_as_minus_infinity(kernels):
    scores = peaked(3, 1003)
    scores[:, 5], scores[0, 6], scores[0, 7] = 99, torch.nan, torch.inf
    id_lists = [[31, 32, 1002], [4], range(0, 1003, 2)]
    check(kernels, scores, [[31, 5, -1]] * 3, 6, id_lists, temperatures=[0.5, 1e-300, 2.0])


def test_log_mass_has_the_bits_of_the_draw(kernels):
    scores, temperatures = peaked(3, 5003), [0.7, 1.0, 3.0]
    filters = [{"top_p": 0.9}, {}, {"top_k": 50}]
    settings = [f | {"temperature": t} for f, t in zip(filters, temperatures, strict=True)]
    drawn = draw(kernels, scores, settings)
    ranked = rank(kernels, scores, drawn.tokens[:, None], 0, drawn.kept, temperatures)
    assert_same_bits(ranked.log_mass, drawn.log_mass)
    assert_same_bits(ranked.peak, drawn.peak)
    assert_same_bits(rank(kernels, scores[1:2], [[0]], 2).log_mass, drawn.log_mass[1:2])


def test_a_bad_row_fails_alone(kernels):
    scores, ids = peaked(5, 300), torch.randint(300, (5, 2))
    clean = rank(kernels, scores[[0, 4]], ids[[0, 4]], 4)
    scores[1], scores[2, 299], scores[3] = torch.nan, torch.inf, -torch.inf
    result = rank(kernels, scores, ids, 4)
    assert_same_rows(clean, result, [0, 4])
    assert result.peak[1:3].isnan().all()
    assert result.peak[3] == -torch.inf


def test_a_row_has_the_same_bits_in_any_batch_and_layout(kernels):
    scores, ids = peaked(5, 1003), torch.randint(1003, (5, 2))
    whole = rank(kernels, scores, ids, 5)
    for rows in ([3], [4, 0, 1]):
        assert_same_rows(rank(kernels, strided(scores[rows]), ids[rows], 5), whole, rows)


def test_zero_rows(kernels):
    result = rank(kernels, torch.zeros(0, 70), torch.zeros(0, 2), 3)
    assert result.scores.shape == result.ranks.shape == (0, 2)
    assert result.top_ids.shape == result.top_scores.shape == (0, 3)
    assert result.ranks.dtype == result.top_ids.dtype == torch.int32
    assert result.scores.dtype == result.top_scores.dtype == torch.float32
