"""Caches in another format than the activations', above all those of FP8 codes."""

import pytest
import torch

from tests.kernels import reference
from tests.kernels.cache_formats import as_cached, hard_values, library_codes
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import NO_BLOCK, PagedLayer, sequences, unwritten
from tokenshard.kernels import cpu
from tokenshard.kernels.cache_formats import CODES
from tokenshard.kernels.interface import Batch, Heads
from tokenshard.kernels.latent import LatentCache

HEADS = Heads(queries=3, kv=2, dim=24, group=2, offset=1)
STATIC = [[0.004, 0.25], [0.02, 0.005]]  # The smallest of these clip.
FORMATS = {
    "static": (CODES, STATIC),
    "per token": (CODES, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
}
BLOCK, LATENT, DIM = 16, 20, 26

each_format = pytest.mark.parametrize("name", FORMATS)
each_scale = pytest.mark.parametrize("name", ["static", "per token"])


def layer_of(kernels, name, qkvs, **options):
    """Nothing rotates, so the cache rounds exactly what the reference does."""
    dtype, scales = FORMATS[name]
    layer = PagedLayer(kernels, HEADS, qkvs, dtype=dtype, scales=scales, **options)
    layer.rotary = None
    return layer


def inputs(lengths, dtype=torch.float32):
    """Values that every float format holds, since the interpreter truncates to bfloat16."""
    return [qkv.bfloat16().to(dtype) for qkv in sequences(HEADS, lengths)]


def rounded_attention(name, qkv, window=None):
    dtype, scales = FORMATS[name]
    queries, *cached = reference.rope(qkv, None, None, HEADS)
    scales = torch.tensor(scales) if scales else (None, None)
    cached = [as_cached(x, dtype, scale) for x, scale in zip(cached, scales, strict=True)]
    return reference.attention(queries, *cached, HEADS, window)


@each_scale
def test_codes_and_scales_are_those_of_compressed_tensors(kernels, name):
    hard = hard_values().view(-1, 1, HEADS.dim).expand(-1, HEADS.kv, -1) * 0.25
    spread = torch.randn(16, HEADS.kv, HEADS.dim) * torch.logspace(-12, 6, 16)[:, None, None]
    keys = torch.cat([hard, spread, torch.zeros(1, HEADS.kv, HEADS.dim)])
    values, tokens = keys.flip(0, 1), len(keys)
    qkv = torch.cat([torch.zeros(tokens, HEADS.queries, HEADS.dim), keys, values], dim=1)
    layer = layer_of(kernels, name, [qkv.flatten(1)])
    layer.skip([tokens])

    def by_token(blocks):
        return blocks[layer.tables[1].long()].transpose(1, 2).flatten(0, 1)[:tokens]

    cache = layer.cache
    stored = cache.keys.transpose(2, 3) if kernels is cpu else cache.keys, cache.values
    for kind, given in enumerate((keys, values)):
        codes, scales = library_codes(given, cache.scales[kind] if name == "static" else None)
        assert torch.equal(by_token(stored[kind])[..., : HEADS.dim], codes.view(CODES))
        if name == "per token":
            assert torch.equal(by_token(cache.scales[:, kind]), scales)


@each_format
def test_attention_reads_what_the_cache_rounded(typed_kernels, name):
    kernels, dtype = typed_kernels
    qkvs = inputs([37, 2], dtype)
    layer = layer_of(kernels, name, qkvs, window=20, stale=NO_BLOCK)
    for qkv, outputs in zip(qkvs, layer.run([36, 1], [1, 1]), strict=True):
        assert outputs.dtype == dtype
        assert_near(outputs, rounded_attention(name, qkv, window=20))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "per token"])
def test_the_cpu_rounds_only_the_cache_unless_all_is_bfloat16(name):
    [qkv] = sequences(HEADS, [150])
    kernels = cpu if name == "bfloat16" else cpu.in_bfloat16()
    assert_near(layer_of(kernels, name, [qkv]).run()[0], rounded_attention(name, qkv))


@each_scale
def test_no_bit_depends_on_the_batch_the_chunks_or_the_block_size(kernels, name):
    qkvs = sequences(HEADS, [70, 3])
    [whole] = layer_of(kernels, name, qkvs[:1]).run()
    chunked, _ = layer_of(kernels, name, qkvs, block_size=48).run([33, 2], [1, 1], [36, 0])
    assert_same_bits(chunked, whole)


@pytest.mark.parametrize("column", [HEADS.queries, HEADS.queries + HEADS.kv], ids=["key", "value"])
@pytest.mark.parametrize(
    ("name", "bad"), [("static", torch.inf), ("per token", torch.nan), ("float16", -7e4)]
)
def test_what_a_cache_cannot_hold_spoils_only_the_rows_that_see_it(kernels, name, bad, column):
    [qkv] = inputs([6])
    expected = rounded_attention(name, qkv)
    qkv[4, column * HEADS.dim + 5] = bad
    [outputs] = layer_of(kernels, name, [qkv]).run()
    assert_near(outputs[:4], expected[:4])
    assert outputs[4:].isnan().any(1).all()


def latent_caches(name, ranks):
    dtype, static = FORMATS[name]
    table, places = torch.randperm(4).int()[None], BLOCK // ranks
    for rank in range(ranks):
        scales = unwritten((4, 2, 1, places), torch.float32) if dtype == CODES else None
        scales = torch.tensor(static)[:, :1].contiguous() if static else scales
        yield LatentCache(unwritten((4, places, DIM), dtype), table, rank, ranks, scales, LATENT)


def rows_at(positions):
    rows, positions = len(positions), torch.tensor(positions)
    return Batch(positions * 0, positions, torch.arange(rows + 1), 1, int(positions.max()) + 1)


def attend_latents(kernels, queries, keys, caches):
    """The last position's output, once every rank has cached its share of the keys."""
    partials, last = [], rows_at([len(keys) - 1])
    for cache in caches:
        kernels.cache_keys(keys, rows_at(range(len(keys))), cache)
        partial = kernels.attend_latents(queries, LATENT, 0.3, None, last, cache)
        partials.append(kernels.merge_partials(partial, 2, LATENT))
    return kernels.finish_partials(torch.cat(partials, dim=1), 2, LATENT, queries.dtype)


@each_format
def test_a_latent_and_its_rotary_part_each_have_a_scale_on_any_ranks(kernels, name):
    keys, queries = torch.randn(21, DIM).bfloat16().float(), torch.randn(1, 2 * DIM)
    (dtype, static), [whole] = FORMATS[name], latent_caches(name, 1)
    alone = attend_latents(kernels, queries, keys, [whole])
    assert_same_bits(attend_latents(kernels, queries, keys, latent_caches(name, 2)), alone)

    scales = whole.scales if static else (None, None)
    parts = list(zip(keys[:, None].tensor_split([LATENT], dim=2), scales, strict=True))
    rounded = torch.cat([as_cached(part, dtype, scale) for part, scale in parts], dim=2)[:, 0]
    scores = queries.double().view(2, DIM) @ rounded.T * 0.3
    assert_near(alone, (scores.softmax(1) @ rounded[:, :LATENT]).view(1, -1))
    if dtype == CODES:
        codes = torch.cat([library_codes(*part)[0].view(CODES) for part in parts], dim=2)
        stored = whole.keys[whole.block_tables[0].long()].flatten(0, 1)
        assert torch.equal(stored[: len(keys)], codes[:, 0])


@pytest.mark.parametrize(("name", "bad"), [("static", -torch.inf), ("float16", -7e4)])
def test_a_latent_that_the_cache_cannot_hold_is_noticed(kernels, name, bad):
    keys, queries = torch.randn(3, DIM), torch.ones(1, 2 * DIM)
    keys[1, -1] = bad
    assert attend_latents(kernels, queries, keys, latent_caches(name, 1)).isnan().all()
