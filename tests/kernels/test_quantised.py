"""A product with a quantised weight has the bits of the same product with the dequantised one."""

from functools import partial
from unittest import mock

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.quantised import FORMS, quantised_weight
from tokenshard.kernels import cpu
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cpu.matmul import Precision
from tokenshard.kernels.cuda import matmul, runtime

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


@pytest.mark.parametrize("pairs", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["int4", "nvfp4-modelopt"])
def test_a_large_step_on_the_cpu_widens_once_and_has_the_bits_of_small_ones(form, pairs):
    x, weight = torch.randn(40, 151), quantised_weight(form, 128, 151)
    precision = Precision(rounds=pairs, pairs=pairs)
    linear = cpu.prepare_linear(weight, torch.randn(128), torch.float32, precision)
    room = linear._room_to_widen()
    linear._room_to_widen = lambda: room
    for product in linear, linear.silu_mul:
        room.fill(0)
        in_small_steps = torch.cat([product(rows) for rows in x.split(5)])
        assert not room.any()
        assert_same_bits(product(x), in_small_steps)
        assert room.any()


@pytest.mark.parametrize("form", ["nvfp4-modelopt", "int8-zero-points"])
def test_experts(swept_kernels, form):
    (kernels, dtype), experts, width = swept_kernels, 3, 35
    hidden = 50 if dtype == torch.float32 else 128  # A half type then takes double steps.
    x, routes = (
        torch.randn(5, hidden).to(dtype),
        kernels.route(torch.randn(5, experts), 2, True, None),
    )
    gate_up = partial(kernels.prepare_experts_gate_up, activation=Activation.SILU)
    for prepare, weight in (
        (gate_up, quantised_weight(form, experts * 2 * width, hidden, dtype)),
        (kernels.prepare_experts_down, quantised_weight(form, experts * hidden, width, dtype)),
    ):
        product, expected = (
            prepare(weight, experts),
            prepare(weight.dequantise().to(dtype), experts)(x, routes),
        )
        assert_same_bits(product(x, routes), expected)
        assert_same_weight(product.unpack(), weight)
        x = expected


on_triton = pytest.mark.parametrize("kernels", ["triton"], indirect=True)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@on_triton
@each_half
@pytest.mark.parametrize("form", FORMS)
def test_cuda_rounds_each_weight_to_the_models_dtype(kernels, form, dtype):
    """Times an identity, a product gives its weights back."""
    weight = quantised_weight(form, 9, 128, dtype)
    linear = kernels.prepare_linear(weight, None, torch.float32)
    rounded = weight.dequantise().to(dtype).float()
    assert torch.equal(linear(torch.eye(128, dtype=dtype)[:16]).T, rounded[:, :16])
    assert torch.equal(linear._widened(9).float(), rounded)


@on_triton
@pytest.mark.parametrize(
    ("form", "inputs"),
    [
        ("int4", 1200),  # in double steps, the last of which passes the last column
        *(pytest.param(form, 1100, marks=pytest.mark.slow) for form in FORMS),
        *(pytest.param(form, 1280, marks=pytest.mark.slow) for form in FORMS),
    ],
)
def test_cuda_has_the_same_bits_in_every_tiling_and_if_it_widens_once(
    kernels, form, inputs, monkeypatch
):
    x, weight = torch.randn(3, inputs).bfloat16(), quantised_weight(form, 9, inputs, torch.bfloat16)
    expected = kernels.prepare_linear(weight.dequantise().bfloat16(), None, torch.float32)(x)
    linear = kernels.prepare_linear(weight, None, torch.float32)
    assert linear.segments == 2
    assert_same_bits(linear(x), expected)
    for tiling in matmul.TILINGS:
        monkeypatch.setattr(matmul, "choose_grid", lambda *_, tiling=tiling: (tiling, (1, 1)))
        assert_same_bits(linear(x), expected)
    monkeypatch.setattr(matmul, "WIDEN_ROWS", len(x))
    with mock.patch.object(runtime, "launch", wraps=runtime.launch) as launch:
        assert_same_bits(linear(x), expected)
    assert [call.args[0].fn.__name__ for call in launch.mock_calls] == ["_widen", "_multiply"]


@on_triton
def test_a_double_step_may_cross_from_one_gathered_block_to_the_next(kernels):
    x, weight = torch.randn(3, 384).half(), quantised_weight("int4", 9, 384, torch.float16)
    linear = kernels.prepare_linear(weight, None, torch.float32)
    assert_same_bits(linear(torch.stack(x.split(192, dim=1))), linear(x))


@on_triton
def test_cudas_quick_division_of_scales_rounds_as_a_true_one(kernels):
    """Each row has a divisor of its own, and each group a scale with one of the 8 significands."""
    weight = quantised_weight("nvfp4-compressed-tensors", 4096, 128)
    weight.scales[:], weight.codes[:] = torch.arange(56, 64), 0x22  # Each value is 1.
    weight.global_scales[0] = torch.inf
    linear = kernels.prepare_linear(weight, None, torch.float32)
    assert_same_bits(linear._widened(len(weight)), weight.dequantise())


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
