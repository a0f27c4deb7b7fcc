"""Rope and attention are tested together, since each backend lays out its cache its own way."""

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import NO_BLOCK, PagedLayer, expected, rotary_table, sequences
from tests.kernels.sweeps import sweep
from tokenshard.kernels import kernels_for
from tokenshard.kernels.interface import Batch, HeadNorm, Heads

SMALL = Heads(queries=2, kv=1, dim=24, group=2, offset=0)


def head_norm(dim):
    return HeadNorm(torch.rand(dim) + 0.5, torch.rand(dim) + 0.5, eps=0.01)


@pytest.mark.parametrize(
    ("heads", "normed"),
    [
        (Heads(queries=2, kv=2, dim=4, group=1, offset=0), False),
        (Heads(queries=4, kv=2, dim=24, group=3, offset=2), True),
        (Heads(queries=9, kv=3, dim=64, group=3, offset=0), False),
        (Heads(queries=7, kv=1, dim=80, group=7, offset=0), True),
        (Heads(queries=20, kv=1, dim=6, group=24, offset=3), False),
        (Heads(queries=1, kv=1, dim=128, group=4, offset=1), True),
    ],
    ids=lambda value: f"dim{value.dim}" if isinstance(value, Heads) else f"norm{value:d}",
)
def test_matches_reference(swept_kernels, heads, normed):
    check(*swept_kernels, heads, normed)


def test_every_dtype_matches_reference(typed_kernels):
    check(*typed_kernels, SMALL, normed=True)


@pytest.mark.parametrize("rotates", [True, False], ids=["rotated", "not rotated"])
def test_scores_take_the_given_scale_with_or_without_a_rotation(kernels, rotates):
    [qkv] = sequences(SMALL, [19])
    layer = PagedLayer(kernels, SMALL, [qkv], norm=head_norm(SMALL.dim))
    layer.scale, layer.rotary = 0.07, layer.rotary if rotates else None
    parts = reference.rope(qkv, layer.rotary, layer.norm, SMALL)
    assert_near(layer.run([12], [7])[0], reference.attention(*parts, SMALL, None, scale=0.07))


@pytest.mark.parametrize("soft_cap", [None, 1.5])
def test_sinks_and_capped_scores_match_reference_under_any_chunking(swept_kernels, soft_cap):
    (kernels, dtype), heads = swept_kernels, Heads(queries=4, kv=2, dim=24, group=3, offset=2)
    [qkv], sinks = sequences(heads, [23], dtype), torch.tensor([-200, 0.5, 3, 200])
    whole, chunked = (
        PagedLayer(kernels, heads, [qkv], window=5, sinks=sinks, soft_cap=soft_cap) for _ in "ab"
    )
    [outputs] = whole.run()
    assert_near(outputs, expected(whole, qkv)[1])
    assert_same_bits(chunked.run([3], [19], [1])[0], outputs)


def test_a_norm_may_span_the_heads_of_all_ranks_and_queries_scale_by_position(typed_kernels):
    (kernels, dtype), rows, dim = typed_kernels, 5, 24
    qkv, weights = torch.randn(rows, 10, dim).to(dtype), torch.rand(8, dim) + 0.5
    rotary, scales, positions = rotary_table(rows, dim), torch.rand(rows) + 1, torch.arange(rows)
    batch = Batch(positions * 0, positions, torch.tensor([0, rows]), rows, rows)
    squares = kernels.head_squares(qkv.flatten(1), Heads(6, 2, dim, group=3, offset=0))

    def attend(queries, keys):
        heads = Heads(len(queries), len(keys), dim, group=3, offset=queries[0] % 3)
        own = qkv[:, [*queries, *keys, *(key + 2 for key in keys)]].flatten(1)
        assert_same_bits(kernels.head_squares(own, heads), squares[:, queries + keys])
        norm = HeadNorm(weights[queries].flatten(), weights[keys].flatten(), 0.01, spans_heads=True)
        cache = PagedLayer(kernels, heads, [own]).cache
        rotated = kernels.rope_and_cache(own, rotary, norm, heads, batch, cache, squares, scales)
        return kernels.attention(rotated, heads, dim**-0.5, batch, cache, None)

    def turned(heads):
        normed = reference.rms_norm(qkv[:, heads].flatten(1), weights[heads].flatten(), 0.01)
        return reference.rotate(normed.view(rows, -1, dim), rotary)

    parts = turned(slice(6)) * scales[:, None, None], turned(slice(6, 8)), qkv[:, 8:].double()
    whole = attend([0, 1, 2, 3, 4, 5], [6, 7])
    assert_near(whole, reference.attention(*parts, Heads(6, 2, dim, 3, 0), None))
    assert_same_bits(attend([2, 3], [6, 7]), whole[:, 2 * dim : 4 * dim])
    assert_same_bits(attend([4, 5], [7]), whole[:, 4 * dim :])


def check(kernels, dtype, heads, normed):
    qkvs = sequences(heads, [19, 1, 5], dtype)
    layer = PagedLayer(kernels, heads, qkvs, norm=head_norm(heads.dim) if normed else None)
    for qkv, queries, outputs in zip(qkvs, *layer.step([19, 1, 5]), strict=True):
        expected_queries, expected_outputs = expected(layer, qkv)
        assert queries.dtype == outputs.dtype == dtype
        assert_near(queries, expected_queries)
        assert_near(outputs, expected_outputs)


@sweep("window", quick=[1, 70], slow=[5, 16, 1000])
def test_sliding_window_matches_reference(kernels, window):
    [qkv] = sequences(SMALL, [150])
    layer = PagedLayer(kernels, SMALL, [qkv], window=window)
    assert_near(layer.run([100], [49], [1])[0], expected(layer, qkv)[1])


@sweep("window", quick=[], slow=[None, 530])
def test_long_context_matches_reference_and_decodes_to_the_same_bits(kernels, window):
    heads = Heads(queries=1, kv=1, dim=8, group=1, offset=0)
    [qkv] = sequences(heads, [1100])
    layer = PagedLayer(kernels, heads, [qkv], window=window)
    [whole] = layer.run()
    assert_near(whole, expected(layer, qkv)[1])
    for position in (511, 512, 1023, 1024, 1042, 1099):
        layer.fed = [position]
        assert_same_bits(layer.step([1])[1][0], whole[position : position + 1])


def test_large_scores_do_not_overflow(kernels):
    [qkv] = sequences(SMALL, [70])
    qkv[:, : 3 * SMALL.dim] *= 100
    layer = PagedLayer(kernels, SMALL, [qkv])
    # Scores near 1e4 carry errors near 1e-3, which the softmax passes on.
    torch.testing.assert_close(layer.run()[0].double(), expected(layer, qkv)[1], rtol=0, atol=0.02)


def test_zero_rows(kernels):
    [queries], [outputs] = PagedLayer(kernels, SMALL, sequences(SMALL, [3])).step([0])
    assert queries.shape == outputs.shape == (0, SMALL.queries * SMALL.dim)


@pytest.mark.parametrize("window", [None, 21])
def test_any_chunking_gives_the_same_bits(swept_kernels, window):
    kernels, dtype = swept_kernels
    qkvs, norm = sequences(SMALL, [83], dtype), head_norm(SMALL.dim)
    [whole] = PagedLayer(kernels, SMALL, qkvs, norm=norm, window=window).run()
    for chunks in ([16, 48, 19], [1, 62, 1, 1, 18]):
        layer = PagedLayer(kernels, SMALL, qkvs, norm=norm, window=window)
        assert_same_bits(layer.run(*([n] for n in chunks))[0], whole)


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_wide_heads_are_right_and_decode_to_the_bits_of_prefill(kernels):
    heads = Heads(queries=2, kv=1, dim=256, group=2, offset=0)
    [qkv] = sequences(heads, [35], torch.bfloat16)
    layer = PagedLayer(kernels, heads, [qkv])
    [whole] = layer.run()
    assert_near(whole, expected(layer, qkv)[1])
    layer.fed = [31]
    assert_same_bits(layer.run([1], [3])[0], whole[31:])


def test_a_sequence_has_the_same_bits_in_any_batch(swept_kernels):
    kernels, dtype = swept_kernels
    qkvs = sequences(SMALL, [35, 4, 18], dtype)
    mixed = PagedLayer(kernels, SMALL, qkvs).run([33, 0, 1], [1, 3, 16], [1, 1, 1])
    for qkv, outputs in zip(qkvs, mixed, strict=True):
        assert_same_bits(outputs, PagedLayer(kernels, SMALL, [qkv]).run()[0])


@sweep("block_size", quick=[48], slow=[32, 256])
def test_any_block_size_gives_the_same_bits(kernels, block_size):
    qkvs = sequences(SMALL, [101])
    [whole] = PagedLayer(kernels, SMALL, qkvs, block_size=16).run()
    layer = PagedLayer(kernels, SMALL, qkvs, block_size=block_size)
    assert_same_bits(layer.run([100], [1])[0], whole)


def test_a_loose_length_bound_changes_no_bits(kernels):
    qkvs = sequences(SMALL, [20])
    [whole] = PagedLayer(kernels, SMALL, qkvs).run()
    layer = PagedLayer(kernels, SMALL, qkvs)
    assert_same_bits(layer.step([19], slack=600)[1][0], whole[:19])
    assert_same_bits(layer.step([1], slack=600)[1][0], whole[19:])


@pytest.mark.parametrize(
    ("first", "end"),
    [(2, 4), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(0, 5), (5, 9), (4, 5), (3, 6)])],
)
def test_a_head_has_the_same_bits_in_any_shard(swept_kernels, first, end):
    kernels, dtype = swept_kernels
    heads = Heads(queries=9, kv=3, dim=24, group=3, offset=0)
    [qkv], norm = sequences(heads, [18], dtype), head_norm(24)
    [whole] = PagedLayer(kernels, heads, [qkv], norm=norm).run()

    kv = range(first // 3, (end - 1) // 3 + 1)
    shard = Heads(queries=end - first, kv=len(kv), dim=24, group=3, offset=first % 3)
    held = [*range(first, end), *(9 + h for h in kv), *(12 + h for h in kv)]
    layer = PagedLayer(kernels, shard, [qkv.view(18, -1, 24)[:, held].flatten(1)], norm=norm)
    assert_same_bits(layer.run([17], [1])[0], whole[:, first * 24 : end * 24])


def test_nan_in_one_sequence_reaches_no_other(kernels):
    qkvs = sequences(SMALL, [7, 20, 7])
    qkvs[1][:] = torch.nan
    layer = PagedLayer(kernels, SMALL, qkvs)
    outputs = layer.run([6, 19, 6], [1, 1, 1])
    assert outputs[1].isnan().all()
    for i in (0, 2):
        assert_near(outputs[i], expected(layer, qkvs[i])[1])


@pytest.mark.parametrize("window", [None, 5])
def test_a_bad_key_or_value_reaches_exactly_the_rows_that_attend_to_it(swept_kernels, window):
    """Rows that stay finite may enter the prefix cache, so they must keep their bits too."""
    kernels, dtype = swept_kernels
    [qkv], at = sequences(SMALL, [30], dtype), 18
    [clean] = PagedLayer(kernels, SMALL, [qkv], window=window).run()
    key, value = 2 * SMALL.dim + 3, 3 * SMALL.dim + 17
    faults = [(key, torch.nan), (value, torch.nan), (value, -torch.inf), (key, torch.inf)]
    spoilt = [qkv.clone() for _ in faults]
    for copy, (column, fault) in zip(spoilt, faults, strict=True):
        copy[at, column] = fault

    attends = torch.zeros(30, dtype=torch.bool)
    attends[at : at + (window or 30)] = True
    layer = PagedLayer(kernels, SMALL, spoilt, window=window)
    for outputs in layer.run([29] * len(faults), [1] * len(faults)):
        assert_same_bits(outputs[~attends], clean[~attends])
        finite_heads = outputs.unflatten(1, (-1, SMALL.dim)).isfinite().all(2)
        assert not finite_heads[attends].any()


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_a_key_that_overflows_float16_when_rotated_is_bad_too(kernels):
    [qkv] = sequences(SMALL, [9], torch.float16)
    qkv[4, 2 * SMALL.dim : 3 * SMALL.dim] = 6e4
    [outputs] = PagedLayer(kernels, SMALL, [qkv]).run()
    assert outputs[:4].isfinite().all()
    assert outputs[4:].isnan().all()


@sweep("window, block_size", quick=[(21, 16)], slow=[(1, 16), (33, 32), (70, 48), (None, 16)])
def test_stale_block_table_entries_are_never_followed(kernels, window, block_size):
    """Here they point terabytes past the cache, so following one would crash the test."""
    [qkv] = sequences(SMALL, [120])
    layer = PagedLayer(kernels, SMALL, [qkv], block_size=block_size, window=window, stale=NO_BLOCK)
    assert_near(layer.run([51], [1], [1], [67])[0], expected(layer, qkv)[1])


def test_rewritten_positions_forget_what_they_held(kernels):
    """Rejected draft tokens leave keys and values behind, past the sequence's end."""
    [qkv] = sequences(SMALL, [22])
    layer = PagedLayer(kernels, SMALL, [torch.cat([qkv[:14], qkv[14:] * torch.nan])])
    layer.run([14], [8])
    layer.sequences, layer.fed = [qkv], [14]
    assert_near(layer.run([1], [3], [4])[0], expected(layer, qkv)[1][14:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("window", [None, 70])
def test_sequences_that_share_their_first_blocks_keep_their_bits_on_the_cpu(dtype, window):
    """Such rows read the shared blocks together. The last sequences share fewer, or none."""
    lengths, shared = [60, 49, 81, 53, 40, 60] * 8, [3, 3, 3, 3, 1, 0] * 8
    qkvs = sequences(SMALL, lengths)
    for qkv, blocks in zip(qkvs, shared, strict=True):
        qkv[: 16 * blocks] = qkvs[0][: 16 * blocks]
    apart, together = (
        PagedLayer(kernels_for(torch.device("cpu"), dtype), SMALL, qkvs, window=window, dtype=dtype)
        for _ in range(2)
    )
    for slot, blocks in enumerate(shared, 1):
        together.tables[slot, :blocks] = together.tables[1, :blocks]
    steps = [length - 1 for length in lengths], [1] * len(lengths)
    assert_same_bits(torch.cat(together.run(*steps)), torch.cat(apart.run(*steps)))
