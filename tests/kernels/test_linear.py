from itertools import product

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cuda import matmul
from tokenshard.utils import cdiv


def operands(rows, inputs, outputs, dtype):
    weight = torch.randn(outputs, inputs) * inputs**-0.5
    return torch.randn(rows, inputs).to(dtype), weight.to(dtype), torch.randn(outputs)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 1, 1),
        (0, 24, 10),
        (7, 131, 37),
        (33, 64, 144),
        (3, 2311, 70),
        pytest.param(150, 1100, 19, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("biased", [False, True])
def test_matches_reference(swept_kernels, rows, inputs, outputs, biased):
    kernels, dtype = swept_kernels
    x, weight, bias = operands(rows, inputs, outputs, dtype)
    bias = bias if biased else None
    result = kernels.prepare_linear(weight, bias, dtype)(x)
    assert result.dtype == dtype
    assert_near(result, reference.linear(x, weight, bias))


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.bfloat16])
def test_half_weights_give_float32_results_without_loss(kernels, weight_dtype):
    x, weight, bias = operands(5, 203, 41, weight_dtype)
    weight[0] *= 2**-14  # subnormal in float16
    x = x.float() if kernels.__name__.endswith(".cpu") else x
    result = kernels.prepare_linear(weight, None, torch.float32)(x)
    expected = reference.linear(x, weight, None)
    assert result.dtype == torch.float32
    assert_near(result, expected)
    assert_near(result[:, 0] * 2**14, expected[:, 0] * 2**14)
    biased = kernels.prepare_linear(weight, bias, torch.float32)(x)
    assert_near(biased, reference.linear(x, weight, bias))


def test_results_are_rounded_to_the_output_dtype(typed_kernels):
    kernels, dtype = typed_kernels
    x, weight, bias = operands(3, 1100, 19, dtype)
    result = kernels.prepare_linear(weight, bias, dtype)(x)
    assert result.dtype == dtype
    assert_near(result, reference.linear(x, weight, bias))


@pytest.mark.parametrize("inputs", [77, pytest.param(2100, marks=pytest.mark.slow)])
def test_a_row_has_the_same_bits_in_any_batch(swept_kernels, inputs):
    kernels, dtype = swept_kernels
    x, weight, bias = operands(140, inputs, 40, dtype)
    linear = kernels.prepare_linear(weight, bias, torch.float32)
    whole = linear(x)
    for count in (1, 2, 5, 6, 17, 70):
        rows = torch.randperm(len(x))[:count]
        assert_same_bits(linear(x[rows]), whole[rows])
    assert_same_bits(linear(x[3:10]), whole[3:10])


@pytest.mark.parametrize("inputs", [77, pytest.param(2100, marks=pytest.mark.slow)])
def test_a_column_has_the_same_bits_in_any_shard(swept_kernels, inputs):
    kernels, dtype = swept_kernels
    x, weight, bias = operands(6, inputs, 150, dtype)
    whole = kernels.prepare_linear(weight, bias, torch.float32)(x)
    for columns in (slice(0, 75), slice(75, 150), slice(13, 14), slice(31, 98)):
        shard = kernels.prepare_linear(weight[columns], bias[columns], torch.float32)
        assert_same_bits(shard(x), whole[:, columns])


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str
)
def test_every_tiling_has_the_same_bits_split_or_not(kernels, dtype, monkeypatch):
    """Layers as small as these tests' would never choose the larger tilings."""
    x, weight, bias = operands(20, 1030, 70, dtype)
    linear = kernels.prepare_linear(weight, bias, torch.float32)
    expected = linear(x)
    assert_near(expected, reference.linear(x, weight, bias))
    for tiling, splits in product(matmul.TILINGS, [1, linear.segments]):
        chosen = tiling, (cdiv(20, tiling.rows) * cdiv(70, tiling.columns), splits)
        monkeypatch.setattr(matmul, "choose_grid", lambda *_, chosen=chosen: chosen)
        assert_same_bits(linear(x), expected)


@pytest.mark.parametrize(("inputs", "outputs"), [(40, 128), (1030, 22)], ids=["whole", "split"])
def test_a_gated_product_has_the_bits_of_its_two_steps(typed_kernels, inputs, outputs):
    kernels, dtype = typed_kernels
    x, weight, bias = operands(3, inputs, outputs, dtype)
    linear = kernels.prepare_linear(weight, bias, dtype)
    assert_same_bits(linear.silu_mul(x), kernels.activate(linear(x), Activation.SILU))


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
@pytest.mark.parametrize(("blocks", "width"), [(3, 64), (6, 192)], ids=["whole", "split"])
def test_gathered_blocks_give_the_bits_of_the_joined_matrix(kernels, blocks, width):
    assert kernels.reads_blocks(width) and not kernels.reads_blocks(width + 8)
    x, weight, bias = operands(5, blocks * width, 9, torch.float16)
    gathered, scales = torch.stack(x.split(width, dim=1)), torch.randn(blocks * width)
    linear = kernels.prepare_linear(weight, bias, torch.float16)
    assert_same_bits(linear(gathered), linear(x))
    normed = [kernels.add_rms_norm(y, torch.ones_like(x), scales, 1e-5)[0] for y in (gathered, x)]
    assert_same_bits(*normed)
    assert_same_bits(*(kernels.rms_norm(y, scales, 1e-5, scales, groups=2) for y in (gathered, x)))
    assert_same_bits(kernels.add(gathered, gathered), torch.stack((x + x).split(width, dim=1)))


def test_nan_stays_in_its_row_and_column(kernels):
    x, weight, _ = operands(6, 37, 21, torch.float32)
    x[2], weight[5] = torch.nan, torch.nan
    result = kernels.prepare_linear(weight, None, torch.float32)(x)
    assert torch.equal(result.isnan(), reference.linear(x, weight, None).isnan())


def test_rows_that_the_cpu_copies_apart_for_its_cache_keep_their_bits():
    """It does so for a width that is a multiple of 1,024, in a batch of more than a few rows."""
    from tokenshard.kernels import cpu

    x, weight, bias = operands(205, 1024, 330, torch.float32)
    linear = cpu.prepare_linear(weight, bias, torch.float32)
    assert_same_bits(linear(x), torch.cat([linear(few) for few in x.split(5)]))
