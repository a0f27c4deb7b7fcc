"""How the Triton backend deals attention to programs, and that no way of dealing changes a bit."""

import dataclasses
import importlib
from itertools import accumulate

import pytest
import torch

from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import NO_BLOCK, PagedLayer, expected, sequences
from tokenshard.kernels.cuda import attention_split
from tokenshard.kernels.interface import Batch, Heads

attention = importlib.import_module("tokenshard.kernels.cuda.attention")

pytestmark = pytest.mark.parametrize("kernels", ["triton"], indirect=True)

LLAMA = Heads(queries=32, kv=8, dim=128, group=4, offset=0)
DECODE = attention.tilings_for(128, torch.bfloat16, False)[0]


def deal_decode(lengths, window=attention.NO_WINDOW):
    """The split of one row for each length. A length of zero is a sequence without rows."""
    positions = torch.tensor([length - 1 for length in lengths if length])
    row_starts = torch.tensor([0, *accumulate(int(length > 0) for length in lengths)])
    batch = Batch(positions, positions, row_starts, max_rows=1, max_length=131_072)
    split = attention_split.deal(LLAMA, batch, window, DECODE.lanes, DECODE.pool // LLAMA.kv)
    assert split.program_starts[-1] <= split.programs
    assert split.partial_starts[-1] * LLAMA.queries <= len(split.totals)
    return int(split.quota), split.program_starts.diff().tolist()


def test_one_long_sequence_is_split_and_its_short_neighbours_are_not(kernels):
    quota, programs = deal_decode([*[1000] * 299, 32_768, 0, 1])
    assert quota == 6
    assert programs == [*[1] * 299, 11, 0, 1]


def test_a_lone_sequence_gets_a_program_for_each_span_in_its_window(kernels):
    assert deal_decode([32_768]) == (1, [64])
    assert deal_decode([32_768], window=4096) == (1, [8])


def test_fewer_sequences_are_split_when_their_partial_results_would_not_fit(kernels):
    quota, programs = deal_decode([131_072, *[32_768] * 60])
    assert (quota, programs) == (64, [4, *[1] * 60])


def test_each_tiling_gets_the_sequences_that_suit_it(kernels):
    rows = torch.tensor([1, 17, 16, 0, 100])
    positions = torch.cat([torch.arange(count) for count in rows])
    row_starts = torch.tensor([0, *rows.cumsum(0)])
    batch = Batch(positions, positions, row_starts, max_rows=100, max_length=512)
    narrow = attention_split.deal(LLAMA, batch, attention.NO_WINDOW, 64, 128, most=64)
    wide = attention_split.deal(LLAMA, batch, attention.NO_WINDOW, 128, 32, fewest=65)
    assert narrow.program_starts.diff().tolist() == [1, 0, 1, 0, 0] and narrow.programs == 5
    assert wide.program_starts.diff().tolist() == [0, 1, 0, 0, 4] and wide.programs == 9


@pytest.mark.parametrize(
    ("window", "sinks", "dtype"),
    [
        (530, None, torch.bfloat16),
        (530, [4.0, 7.0], torch.float32),
        pytest.param(None, None, torch.float16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_split_and_whole_sequences_have_the_same_bits_in_both_tilings(
    kernels, monkeypatch, window, sinks, dtype
):
    heads = Heads(queries=2, kv=2, dim=8, group=3, offset=2)
    qkvs = sequences(heads, [3, 1060], dtype)
    layer = PagedLayer(
        kernels, heads, qkvs, window=window, stale=NO_BLOCK, sinks=sinks and torch.tensor(sinks)
    )
    layer.skip([2, 1015])
    tilings = attention.tilings_for(16, dtype, False)

    def attend(first, end, pool):
        pooled = tuple(dataclasses.replace(tiling, pool=pool) for tiling in tilings)
        monkeypatch.setattr(attention, "tilings_for", lambda *_: pooled)
        layer.fed = [2, first]
        short, long = layer.step([1, end - first])[1]
        assert_near(short, expected(layer, qkvs[0])[1][2:])
        return long

    whole = attend(1015, 1060, pool=1)
    assert_near(whole, expected(layer, qkvs[1])[1][1015:])
    assert_same_bits(attend(1015, 1060, pool=14), whole)  # Programs take one span each.
    assert_same_bits(attend(1022, 1026, pool=4), whole[7:11])  # They take two.
    assert_same_bits(attend(1059, 1060, pool=1), whole[-1:])


@pytest.mark.slow
def test_programs_find_their_sequence_among_hundreds(kernels):
    heads = Heads(queries=1, kv=1, dim=8, group=1, offset=0)
    qkvs = sequences(heads, [2] * (attention_split.TILE_SEQUENCES.value + 3))
    layer = PagedLayer(kernels, heads, qkvs)
    for qkv, outputs in zip(qkvs, layer.run(), strict=True):
        assert_near(outputs, expected(layer, qkv)[1])
