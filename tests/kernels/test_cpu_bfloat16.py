"""The CPU's kernels in bfloat16. Pairs run on every processor: most emulate one instruction."""

import subprocess
import sys

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import NO_BLOCK, PagedLayer
from tokenshard.kernels import cpu
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cpu.matmul import BFLOAT16, Precision
from tokenshard.kernels.interface import Heads

SMALL = Heads(queries=3, kv=1, dim=26, group=3, offset=0)
OTHER_FORM = Precision(rounds=True, pairs=not BFLOAT16.pairs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[BFLOAT16, pytest.param(OTHER_FORM, marks=pytest.mark.slow)],
    ids=lambda precision: "pairs" if precision.pairs else "floats",
)
def products(request):
    return cpu.in_bfloat16(request.param)


def test_rounding_is_to_the_nearest_with_ties_to_even_and_keeps_nan(products):
    largest_nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)
    edges = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, 3.4e38, -torch.inf, torch.nan])
    x = torch.cat([torch.randn(44), edges, largest_nan])
    # Each row holds one of the values, in any place of a vector or a pair, and the depth is odd.
    result = products.prepare_linear(torch.ones(1, len(x)), None, torch.float32)(x.diag())
    torch.testing.assert_close(result[:, 0], x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 131, 37), (40, 2048, 70), (409, 2047, 70)]
)
def test_a_product_sums_rounded_operands_in_float32_in_any_batch_or_shard(
    products, rows, inputs, outputs
):
    x, bias = torch.randn(rows, inputs), torch.randn(outputs)
    weight = torch.randn(outputs, inputs) * inputs**-0.5
    linear = products.prepare_linear(weight, bias, torch.float32)
    whole = linear(x)
    assert_near(whole, reference.linear(x.bfloat16(), weight.bfloat16(), bias))
    assert_same_bits(torch.cat([linear(few) for few in x.split(3)]), whole)
    own = slice(outputs // 2, None)
    shard = products.prepare_linear(weight[own], bias[own], torch.float32)
    assert_same_bits(shard(x), whole[:, own])

    linear.fill(2 * weight)
    assert_same_bits(linear.unpack(), 2 * weight.bfloat16())


def test_a_shard_without_inputs_gives_its_bias(products):
    bias = torch.randn(5)
    linear = products.prepare_linear(torch.empty(5, 0), bias, torch.float32)
    assert_same_bits(linear(torch.empty(2, 0)), bias.expand(2, 5))


def test_experts_sum_rounded_operands_in_float32(products):
    rows, experts, k, hidden, width = 9, 4, 3, 75, 19
    x, routes = torch.randn(rows, hidden), cpu.route(torch.randn(rows, experts), k, True, None)
    first = torch.randn(experts, 2 * width, hidden) * hidden**-0.5
    second = torch.randn(experts, hidden, width) * width**-0.5
    inner = products.prepare_experts_gate_up(first.flatten(0, 1), experts, Activation.SILU)(
        x, routes
    )
    assert_near(inner, reference.experts_gate_up(x.bfloat16(), first.bfloat16(), routes.experts))
    down = products.prepare_experts_down(second.flatten(0, 1), experts)
    rounded = inner.bfloat16(), second.bfloat16()
    assert_near(
        down(inner, routes), reference.experts_down(*rounded, routes.experts, routes.weights)
    )
    assert_same_bits(down.unpack(), second.flatten(0, 1).bfloat16())


def attention_layer(heads, sequences, **options):
    return PagedLayer(cpu.in_bfloat16(), heads, sequences, dtype=torch.bfloat16, **options)


@pytest.mark.parametrize(
    ("heads", "window"),
    [
        (SMALL, None),
        (SMALL, 1),
        (SMALL, 20),
        (Heads(queries=4, kv=2, dim=80, group=3, offset=2), 75),
    ],
)
def test_attention_is_near_the_reference_with_the_same_bits_in_any_chunks_and_blocks(heads, window):
    qkv = torch.randn(151, (heads.queries + 2 * heads.kv) * heads.dim)
    layer = attention_layer(heads, [qkv], window=window)
    [whole] = layer.run()
    rounded = [part.bfloat16().double() for part in reference.rope(qkv, layer.rotary, None, heads)]
    # What is left is the rounding of the weights, and of a rotated value that lay near a tie.
    expected = reference.attention(*rounded, heads, window)
    torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2**-7)

    layer = attention_layer(heads, [qkv], window=window, block_size=48, stale=NO_BLOCK)
    assert_same_bits(layer.run([1], [62], [1], [1], [85], [1])[0], whole)


@pytest.mark.parametrize("at", [18, 19])
@pytest.mark.parametrize("column", [3 * 26 + 3, 4 * 26 + 17], ids=["key", "value"])
def test_a_bad_key_or_value_does_not_reach_the_other_half_of_its_pair(at, column):
    qkv = torch.randn(30, 5 * SMALL.dim)
    [clean] = attention_layer(SMALL, [qkv], window=5).run()
    qkv[at, column] = torch.inf
    [outputs] = attention_layer(SMALL, [qkv], window=5).run()
    attends = (at <= torch.arange(30)) & (torch.arange(30) < at + 5)
    assert_same_bits(outputs[~attends], clean[~attends])
    assert not outputs[attends].isfinite().all(1).any()


@pytest.mark.slow
def test_products_compile_to_the_bfloat16_instructions_of_zen_4():
    script = """
import numba, numpy as np
numba.config.CPU_NAME, numba.config.CPU_FEATURES = "znver4", "+avx512f,+avx512bw,+avx512bf16"
from tokenshard.kernels.cpu import bfloat16, tiles

@numba.njit("void(f4[:, ::1], f4[::1], u4[:, ::1], u4[:, ::1])")
def product(out, x, pairs, panel):
    bfloat16.to_words(pairs[0], x)
    tiles.panel_tile(out, pairs, panel, len(pairs), (0, 1, panel))

print(product.inspect_asm(product.signatures[0]))
"""
    code = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "vdpbf16ps" in code and "vcvtne2ps2bf16" in code and "vfmadd" not in code
