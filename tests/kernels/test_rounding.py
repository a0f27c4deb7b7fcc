"""A product's inputs are rounded to the bits that compressed-tensors gives them."""

import dataclasses

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

from tokenshard.kernels.interface import Routes
from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Rounding

INT8, E4M3 = Encoding.INT8, Encoding.E4M3
BY_TOKEN, FP8 = {"strategy": "token", "dynamic": True}, {"type": "float"}
NVFP4 = FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}
SCHEMES = {
    "int8 by token": (Rounding(INT8), BY_TOKEN),
    "int8 by token, asymmetric": (Rounding(INT8, symmetric=False), BY_TOKEN | {"symmetric": False}),
    "int4 by group": (
        Rounding(Encoding.INT4, group=24),
        {"num_bits": 4, "strategy": "group", "group_size": 24, "dynamic": True},
    ),
    "int8 static": (Rounding(INT8, is_static=True, scale=0.03125), {"strategy": "tensor"}),
    "int8 static, asymmetric": (
        Rounding(INT8, is_static=True, symmetric=False, scale=0.021, zero_point=-37),
        {"strategy": "tensor", "symmetric": False},
    ),
    "fp8 by token": (Rounding(E4M3), FP8 | BY_TOKEN),
    "fp8 by group": (
        Rounding(E4M3, group=128),
        FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "fp8 static": (Rounding(E4M3, is_static=True, scale=0.0078125), FP8 | {"strategy": "tensor"}),
    "nvfp4": (
        Rounding(Encoding.E2M1, group=16, scale=137.3),
        NVFP4 | {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn},
    ),
}
WIDTH = 1152  # This is more than one tile of either backend.


def inputs(rows=6, width=WIDTH):
    """Values of many sizes, with outliers, ties, a row of zeros and a row of one sign."""
    x = torch.randn(rows, width) * torch.randn(rows, width).mul(2).exp()
    x[0], x[1], x[2] = 0, x[1].abs(), (torch.arange(width) - width // 2) / 64
    x[3, :256] *= 1e-7
    return x


def as_the_library(x, name):
    rounding, arguments = SCHEMES[name]
    layer = torch.nn.Module()
    layer.quantization_status = QuantizationStatus.FROZEN
    if rounding.encoding is Encoding.E2M1:
        layer.input_global_scale = torch.tensor([rounding.scale], device="cpu")
    elif rounding.is_static:
        layer.input_scale = torch.tensor([rounding.scale], device="cpu")
        layer.input_zero_point = torch.tensor([rounding.zero_point], device="cpu")
    with torch.device("cpu"), torch.compiler.set_stance("force_eager"):
        rounded = forward_quantize(layer, x.cpu()[None], "input", QuantizationArgs(**arguments))
    return rounded[0].to(x.device)


def rounded(kernels, x, rounding, width=None):
    scales = torch.tensor([[rounding.scale, rounding.zero_point]], dtype=torch.float32)
    return kernels.round_inputs(x, rounding, scales, width or x.shape[-1])


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_has_the_bits_of_compressed_tensors(kernels, name):
    x = inputs()
    expected = as_the_library(x, name)
    assert torch.equal(rounded(kernels, x, SCHEMES[name][0]), expected)
    assert not torch.equal(expected, x)


def test_half_precision_inputs_are_rounded_in_float32(typed_kernels):
    kernels, dtype = typed_kernels
    x = inputs().clamp(-1e4, 1e4).to(dtype)
    expected = as_the_library(x.float(), "fp8 by token")
    # The interpreter truncates to bfloat16, where a GPU takes the nearest.
    tolerance = torch.finfo(dtype).eps * (dtype == torch.bfloat16)
    found = rounded(kernels, x, Rounding(E4M3))
    torch.testing.assert_close(found, expected.to(dtype), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("changes", "scale_of"),
    [
        ({"max_magnitude": 5.0}, lambda largest: largest.clamp(max=5) / 448),
        ({"power_of_two": True}, lambda largest: (largest / 448).double().log2().ceil().exp2()),
    ],
    ids=["fbgemm's upper bound", "DeepSeek's ue8m0"],
)
def test_dynamic_fp8_scales_may_be_bounded_or_powers_of_two(kernels, changes, scale_of):
    x = inputs()[1:]
    x[0] = x[0].clamp(max=3.5)  # This scale is a power of two already.
    scale = scale_of(x.abs().amax(1, keepdim=True)).float()
    expected = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(rounded(kernels, x, Rounding(E4M3, **changes)), expected)


@pytest.mark.parametrize("name", ["int8 by token", "fp8 by group", "fp8 static"])
def test_a_short_last_group_is_rounded_and_later_columns_are_kept(kernels, name):
    x, width = inputs(width=200), 150
    padded = torch.nn.functional.pad(x[:, :width], (0, 256 - width))
    expected = torch.cat([as_the_library(padded, name)[:, :width], x[:, width:]], 1)
    assert torch.equal(rounded(kernels, x, SCHEMES[name][0], width), expected)


@pytest.mark.parametrize("name", SCHEMES)
def test_nan_reaches_the_product_and_no_other_row(kernels, name):
    x = inputs(width=384)
    clean = rounded(kernels, x, SCHEMES[name][0])
    x[5, 7] = torch.nan
    found = rounded(kernels, x, SCHEMES[name][0])
    assert found[5, 7].isnan() and torch.equal(found[:5], clean[:5])


@pytest.mark.parametrize("name", ["int8 by token", "int8 static, asymmetric", "nvfp4"])
@pytest.mark.parametrize("inputs_per_row", [1, 3], ids=["gate and up", "down"])
def test_each_choice_is_rounded_with_its_experts_scales(kernels, name, inputs_per_row):
    base, rows, k, width = SCHEMES[name][0], 5, 3, 128
    each = [dataclasses.replace(base, scale=base.scale * (1 + e)) for e in range(4)]
    scales = torch.tensor([[own.scale, own.zero_point] for own in each], dtype=torch.float32)
    experts = torch.randint(4, (rows, k), dtype=torch.int32)
    routes = Routes(experts, torch.ones(rows, k), experts.flatten(), experts.flatten())
    x = inputs(rows, inputs_per_row * width)
    by_choice = x.view(rows, -1, width).expand(rows, k, width).flatten(0, 1)
    alone = [
        rounded(kernels, row[None].contiguous(), each[expert])
        for row, expert in zip(by_choice, experts.flatten(), strict=True)
    ]
    expected = torch.cat(alone).view(rows, k * width)
    assert torch.equal(kernels.round_inputs(x, base, scales, width, routes), expected)
    if inputs_per_row > 1 and kernels.reads_blocks(64):
        blocks = x.view(rows, k, 2, 64).permute(2, 0, 1, 3).reshape(2, rows, k * 64)
        assert torch.equal(kernels.round_inputs(blocks, base, scales, width, routes), expected)


def test_a_gathered_row_is_rounded_as_one_and_no_rows_are_fine(kernels):
    x, rounding = inputs(), Rounding(INT8)
    assert rounded(kernels, x[:0], rounding).shape == (0, WIDTH)
    if kernels.reads_blocks(WIDTH // 3):
        blocks = x.unflatten(1, (3, -1)).transpose(0, 1).contiguous()
        assert torch.equal(rounded(kernels, blocks, rounding, WIDTH), rounded(kernels, x, rounding))
