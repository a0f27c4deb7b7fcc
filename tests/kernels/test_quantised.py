"""A product with a quantised weight has the bits of the same product with the dequantised one."""

from functools import partial

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.quantised import FORMS, quantised_weight
from tokenshard.kernels import cpu
from tokenshard.kernels.cpu.matmul import Precision
from tokenshard.kernels.interface import Activation

RARE = "fp8-fnuz", "fp8-e5m2", "int8-channel", "int4-zero-points", "mxfp4", "fp8-channel"
EACH = [pytest.param(form, marks=[pytest.mark.slow] * (form in RARE)) for form in FORMS]


def assert_same_weight(actual, expected):
    assert actual.layout == expected.layout
    assert_same_bits(actual.dequantise(), expected.dequantise())


@pytest.mark.parametrize("form", EACH)
def test_a_linear_layer(kernels, form):
    """No vector, byte or group divides these widths."""
    x, weight, bias = torch.randn(14, 151), quantised_weight(form, 37, 151), torch.randn(37)
    expected = kernels.prepare_linear(weight.dequantise(), bias, torch.float32)(x)
    assert_near(expected, reference.linear(x, weight.dequantise(), bias))

    linear = kernels.prepare_linear(quantised_weight(form, 37, 151), bias, torch.float32)
    linear.fill(weight)
    assert_same_weight(linear.unpack(), weight)
    assert_same_bits(linear(x), expected)
    assert_same_bits(linear(x[5:6]), expected[5:6])
    for columns in slice(3, 36), slice(9, 9):
        shard = kernels.prepare_linear(weight[columns], bias[columns], torch.float32)
        assert_same_bits(shard(x[:12]), expected[:12, columns])
        assert_same_weight(shard.unpack(), weight[columns])


@pytest.mark.parametrize("outputs", [192, 333])
def test_one_row_on_the_cpu_has_the_bits_that_it_has_in_a_batch(outputs):
    """Alone, it meets two panels at once: adjacent ones, or a gate's and an up projection's."""
    x, weight = torch.randn(2, 300), quantised_weight("int4", 2 * outputs, 300)
    linear = cpu.prepare_linear(weight, torch.randn(2 * outputs), torch.float32)
    assert_same_bits(linear(x[1:]), linear(x)[1:])
    assert_same_bits(linear.silu_mul(x[1:]), cpu.activate(linear(x), Activation.SILU)[1:])


@pytest.mark.parametrize("form", ["nvfp4-modelopt", "int8-zero-points"])
def test_experts(kernels, form):
    experts, width, hidden = 3, 35, 50
    x, routes = torch.randn(5, hidden), kernels.route(torch.randn(5, experts), 2, True, None)
    gate_up = partial(kernels.prepare_experts_gate_up, activation=Activation.SILU)
    for prepare, weight in (
        (gate_up, quantised_weight(form, experts * 2 * width, hidden)),
        (kernels.prepare_experts_down, quantised_weight(form, experts * hidden, width)),
    ):
        product, expected = (
            prepare(weight, experts),
            prepare(weight.dequantise(), experts)(x, routes),
        )
        assert_same_bits(product(x, routes), expected)
        assert_same_weight(product.unpack(), weight)
        x = expected


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_cuda_rounds_each_weight_to_the_models_dtype_in_a_split_product(kernels):
    x, weight = torch.randn(2, 1100).half(), quantised_weight("int4", 9, 1100, torch.float16)
    linear = kernels.prepare_linear(weight, None, torch.float32)
    widened = kernels.prepare_linear(weight.dequantise().half(), None, torch.float32)
    assert linear.segments == 2
    assert_same_bits(linear(x), widened(x))


@pytest.mark.parametrize("pairs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cpu_rounds_each_weight_in_bfloat16(pairs):
    """Many products of a 4-bit value and a bfloat16 scale are ties, which go to the even side."""
    x, weight = torch.randn(14, 151), quantised_weight("int4", 37, 151)
    quantised, widened = (
        cpu.prepare_linear(each, None, torch.float32, Precision(rounds=True, pairs=pairs))(x)
        for each in (weight, weight.dequantise())
    )
    assert_same_bits(quantised, widened)
    assert not torch.equal(quantised, cpu.prepare_linear(weight, None, torch.float32)(x))
