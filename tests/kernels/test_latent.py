"""Latent attention, its indexer and the sigmoid router, against float64 and across ranks."""

import pytest
import torch

from tests.kernels.checks import assert_near, assert_same_bits
from tokenshard.kernels import cpu
from tokenshard.kernels.cuda import indexer
from tokenshard.kernels.interface import Batch, SigmoidRouter
from tokenshard.kernels.latent import NO_CANDIDATE, LatentCache, PairRope, PrefixNorm

BLOCK, VALUE, DIM = 16, 20, 26


def batch_at(*positions):
    """Each row is a sequence of its own, and all share one block table."""
    rows = len(positions)
    slots, starts = torch.zeros(rows, dtype=torch.int64), torch.arange(rows + 1)
    return Batch(slots, torch.tensor(positions), starts, 1, max(positions) + 1)


def shares(keys, ranks):
    """Each rank's cache of one sequence, in shuffled blocks, with NaN wherever it has no key."""
    blocks = len(keys) // BLOCK + 2
    table = torch.randperm(blocks).int()
    padded = torch.full((blocks * BLOCK, keys.shape[1]), torch.nan, dtype=keys.dtype)
    padded[: len(keys)] = keys
    paged = padded.view(blocks, BLOCK, -1)[table.argsort()]
    return [
        LatentCache(paged[:, r::ranks].contiguous(), table[None], r, ranks) for r in range(ranks)
    ]


def select(kernels, queries, weights, k, batch, caches):
    own = [kernels.index_candidates(queries, weights, k, batch, cache) for cache in caches]
    if len(caches) == 1:
        return own
    return [kernels.keep_best(torch.cat(own, dim=1), k, cache.rank) for cache in caches]


def positions_in(selected, row):
    candidates = torch.cat([each[row] for each in selected])
    return sorted((2**31 - 1 - candidates[candidates != NO_CANDIDATE] % 2**32).tolist())


def attend(kernels, queries, selected, batch, caches):
    heads = queries.shape[1] // DIM
    partials = [
        kernels.attend_latents(queries, VALUE, 0.3, own, batch, cache)
        for own, cache in zip(selected, caches, strict=True)
    ]
    if len(caches) > 1:
        partials = [kernels.merge_partials(each, heads, VALUE) for each in partials]
    return kernels.finish_partials(torch.cat(partials, dim=1), heads, VALUE, queries.dtype)


def reference_attention(queries, keys):
    scores = queries.double().view(-1, DIM) @ keys.double().T * 0.3
    return (scores.softmax(1) @ keys.double()[:, :VALUE]).flatten()


@pytest.mark.parametrize("normed", [None, "rms", "layer"])
def test_heads_are_normed_and_rotated_in_adjacent_pairs(typed_kernels, normed):
    kernels, dtype = typed_kernels
    x, table, batch = torch.randn(2, 2, 21).to(dtype), torch.randn(9, 6), batch_at(8, 3)
    weight, bias = torch.randn(14), torch.randn(14) if normed == "layer" else None
    norm = normed and PrefixNorm(weight, bias, 0.1)
    got = kernels.norm_and_rotate(x.flatten(1), 21, norm, PairRope(table, 11), batch)

    expected = x.double()
    if normed:
        part = expected[..., :14]
        part -= part.mean(2, keepdim=True) if normed == "layer" else 0
        part *= (part.square().mean(2, keepdim=True) + 0.1).rsqrt() * weight
        part += bias if normed == "layer" else 0
    turns = torch.complex(*table.double()[batch.positions, None].chunk(2, dim=2))
    pairs = torch.complex(expected[..., 11:17:2], expected[..., 12:17:2])
    expected[..., 11:17] = torch.view_as_real(pairs * turns).flatten(2)
    assert_near(got, expected.flatten(1))


def test_each_head_meets_its_own_matrix(typed_kernels):
    kernels, dtype = typed_kernels
    x, weight = torch.randn(34, 2, 73).to(dtype), (torch.randn(2, 70, 67) / 8).to(dtype)
    got = kernels.multiply_heads(x.flatten(1), weight)
    products = torch.einsum("rhi,hio->rho", x[..., :70].double(), weight.double())
    assert_near(got, torch.cat([products, x[..., 70:]], dim=2).flatten(1))
    assert_same_bits(kernels.multiply_heads(x[33:, 1], weight[1:]), got[33:, 70:])


def test_a_rank_caches_its_own_positions_and_turns_infinity_into_nan(kernels):
    keys, positions = torch.randn(40, DIM), [2, 3, 18, 39]
    keys[18, 1] = torch.inf
    expected = shares(keys.where(keys.isfinite(), torch.nan), 4)[2]
    cache = LatentCache(torch.zeros_like(expected.keys), expected.block_tables, 2, 4)
    kernels.cache_keys(keys[positions], batch_at(*positions), cache)
    written = cache.keys.ne(0).any(2)
    assert written.sum() == 2
    torch.testing.assert_close(cache.keys[written], expected.keys[written], equal_nan=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_indexer_keeps_the_best_positions_and_of_equals_the_earliest(
    kernels, ranks, monkeypatch
):
    """Small integers make the scores exact, and many of them equal. Some are minus zero."""
    monkeypatch.setattr(indexer, "CANDIDATE_BYTES", 10_000 // ranks)  # room for two rows
    monkeypatch.setattr(indexer, "ENOUGH_PROGRAMS", 4)
    keys, queries, weights = (torch.randint(-1, 2, s).float() for s in ((600, 5), (3, 15), (3, 3)))
    weights[1], batch = -1, batch_at(599, 70, 6)
    selected = select(kernels, queries, weights, 11, batch, shares(keys, ranks))
    for row, position in enumerate(batch.positions):
        scores = weights[row] @ (queries[row].view(3, 5) @ keys[: position + 1].T).relu()
        best = scores.sort(descending=True, stable=True).indices[:11]
        assert positions_in(selected, row) == sorted(best.tolist())


def test_attention_is_right_and_has_the_same_bits_on_any_number_of_ranks(swept_kernels):
    kernels, dtype = swept_kernels
    keys, queries = torch.randn(530, DIM).to(dtype), torch.randn(2, 2 * DIM).to(dtype)
    batch = batch_at(529, 2)  # more than a tile in each stripe, and stripes that are empty
    whole = attend(kernels, queries, [None], batch, shares(keys, 1))
    for row, position in enumerate(batch.positions):
        assert_near(whole[row], reference_attention(queries[row], keys[: position + 1]))
    for ranks in (2, 4, 8) if kernels is cpu else (8,):  # The interpreter is slow.
        one_head = queries[:, DIM:].contiguous()
        split = attend(kernels, one_head, [None] * ranks, batch, shares(keys, ranks))
        assert_same_bits(split, whole[:, VALUE:].contiguous())


def test_attention_reads_only_what_is_selected(typed_kernels):
    kernels, dtype = typed_kernels
    keys, queries = torch.randn(50, DIM).to(dtype), torch.randn(1, 17 * DIM).to(dtype)
    batch, weights, results = batch_at(49), torch.randn(1, 17), []
    for ranks in 1, 2:
        selected = select(kernels, queries, weights, 9, batch, shares(keys, ranks))
        seen, poisoned = positions_in(selected, 0), torch.full_like(keys, torch.nan)
        poisoned[seen] = keys[seen]
        results.append(attend(kernels, queries, selected, batch, shares(poisoned, ranks)))
    assert_near(results[0][0], reference_attention(queries[0], keys[seen]))
    assert_same_bits(*results)


@pytest.mark.slow
def test_the_cpu_rounds_keys_into_a_bfloat16_cache_and_widens_them_again():
    keys, queries, batch = torch.randn(40, DIM), torch.randn(1, 3 * DIM), batch_at(39)
    (narrow,), results = shares(torch.zeros_like(keys).bfloat16(), 1), []
    cpu.cache_keys(keys, batch_at(*range(40)), narrow)
    for caches in [narrow], shares(keys.bfloat16().float(), 1):
        selected = select(cpu, queries, torch.ones(1, 3), 9, batch, caches)
        results.append(attend(cpu, queries, selected, batch, caches))
    assert_same_bits(*results)


@pytest.mark.parametrize(("groups", "top_groups", "renormalise"), [(1, 1, True), (5, 2, False)])
def test_the_sigmoid_router_chooses_by_bias_and_group(kernels, groups, top_groups, renormalise):
    logits, bias = torch.randn(7, 20), torch.randn(4).repeat(5)
    logits[0] = 0  # Here all groups tie, and so do their experts.
    log = torch.zeros(7, 3, dtype=torch.int32)
    routes = kernels.route(
        logits, 3, renormalise, log, SigmoidRouter(bias, groups, top_groups, 2.5)
    )

    def best_first(scores):
        return scores.sort(descending=True, stable=True).indices

    scores = (logits.double().sigmoid() + bias).view(7, groups, -1)
    dropped = best_first(scores.topk(2).values.sum(2))[:, top_groups:]
    scores[torch.arange(7)[:, None], dropped] = -torch.inf
    ids = best_first(scores.flatten(1))[:, :3]
    weights = logits.double().sigmoid().gather(1, ids)
    assert routes.experts.tolist() == log.tolist() == ids.tolist()
    assert_near(
        routes.weights, 2.5 * weights / (weights.sum(1, keepdim=True) if renormalise else 1)
    )
