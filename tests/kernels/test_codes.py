"""Products on the codes of 8-bit weights and inputs."""

import dataclasses
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.quantised import quantised_weight
from tokenshard.kernels import cpu, cuda
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.quantised import Encoding, QuantisedWeight
from tokenshard.kernels.rounding import MAX_INT8_DEPTH, Rounding

INT8, E4M3 = Encoding.INT8, Encoding.E4M3
STATIC = Rounding(INT8, is_static=True, symmetric=False, scale=0.02, zero_point=-37)
SCHEMES = {  # Each has the form of its weights, and the rounding of its inputs.
    "int8 by token": ("int8-channel", Rounding(INT8)),
    "int8 by token, asymmetric": ("int8-channel", Rounding(INT8, symmetric=False)),
    "int8 static": ("int8-channel", STATIC),
    "fp8 by token": ("fp8-channel", Rounding(E4M3)),
    "fp8 static": ("fp8-channel", Rounding(E4M3, is_static=True, scale=0.005)),
    "fp8 by group": ("fp8-block", Rounding(E4M3, group=128)),
    "fp8 by token, in blocks": ("fp8-block", Rounding(E4M3)),
}
each_product = pytest.mark.parametrize(
    ("kernels", "name"),
    [("cpu", name) for name in SCHEMES if "int8" in name] + [("triton", name) for name in SCHEMES],
    indirect=["kernels"],
)


def numbers(*roundings):
    return torch.tensor([[each.scale, each.zero_point] for each in roundings], dtype=torch.float32)


def encoded(kernels, x, rounding):
    return kernels.round_inputs(x, rounding, numbers(rounding), x.shape[1], as_codes=True)


def on_codes(kernels, weight, rounding, bias=None):
    assert kernels.multiplies_codes(weight, [rounding])
    return kernels.prepare_linear(weight, bias, torch.float32, codes=rounding.scheme)


def assert_close(kernels, actual, expected, name):
    """FP8 tensor cores, and so their model, keep only about 14 bits within a run."""
    if kernels.__name__.endswith(".cuda") and "fp8" in name:
        actual = actual.half()
    assert_near(actual, expected.double())


@each_product
def test_a_linear_layer_multiplies_what_the_widening_one_does(kernels, name):
    """No vector, pair or run divides these widths, and CUDA cuts the depth into two segments."""
    (form, rounding), depth = SCHEMES[name], 1101
    x, weight, bias = torch.randn(14, depth), quantised_weight(form, 38, depth), torch.randn(38)
    x[0], x[1] = 0, x[1].abs()
    linear = on_codes(kernels, quantised_weight(form, 38, depth), rounding, bias)
    linear.fill(weight)
    assert torch.equal(linear.unpack().codes, weight.codes)
    assert torch.equal(linear.unpack().scales, weight.scales)

    codes = encoded(kernels, x, rounding)
    whole, rounded = linear(codes), kernels.round_inputs(x, rounding, numbers(rounding), depth)
    assert_close(kernels, whole, rounded.double() @ weight.dequantise().double().T + bias, name)
    assert_same_bits(linear.silu_mul(codes), kernels.activate(whole, Activation.SILU))
    for rows in slice(5, 6), slice(0, 0):
        assert_same_bits(linear(encoded(kernels, x[rows], rounding)), whole[rows])
    for columns in slice(3, 36), slice(9, 9):
        shard = on_codes(kernels, weight[columns], rounding, bias[columns])
        assert_same_bits(shard(codes[:12]), whole[:12, columns])
        assert torch.equal(shard.unpack().codes, weight.codes[columns])


@pytest.mark.parametrize("zero_point", [0, -128, 127])
def test_integer_sums_are_exact_at_the_ends_of_both_ranges(kernels, zero_point):
    """The CPU has one sum for the whole depth, and CUDA one for each segment."""
    depth = MAX_INT8_DEPTH if kernels is cpu else 1023
    x, values = (torch.randint(-128, 128, (rows, depth)) for rows in (15, 64))
    x[0], x[1], values[0], values[1] = -128, 127, -128, 127
    scales, rounding = torch.randn(64, 1), dataclasses.replace(STATIC, zero_point=zero_point)
    weight = QuantisedWeight(INT8, depth, depth, (values + 128).to(torch.uint8), scales)
    sums = ((x - zero_point).cpu() @ values.cpu().T).to(x.device)
    expected = sums.float() * scales.T * rounding.scale

    linear = on_codes(kernels, weight, rounding)
    codes = encoded(kernels, (x - zero_point) * rounding.scale, rounding)
    assert torch.equal(linear(codes), expected)
    assert torch.equal(linear(codes[:1]), expected[:1])
    assert torch.equal(
        linear.silu_mul(codes[2:3]), kernels.activate(expected[2:3], Activation.SILU)
    )


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_every_fp8_value_keeps_its_code(kernels):
    values, rounding = E4M3.values(), Rounding(E4M3, is_static=True)
    ones = torch.eye(16).to(torch.float8_e4m3fn).view(torch.uint8)
    identity = QuantisedWeight(E4M3, 16, 16, ones, torch.ones(16, 1))
    x = values.nan_to_num(0).view(16, 16)
    assert torch.equal(on_codes(kernels, identity, rounding)(encoded(kernels, x, rounding)), x)


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
@pytest.mark.parametrize("name", ["int8 by token, asymmetric", "fp8 by group"])
def test_no_tiling_split_or_gather_changes_a_bit(kernels, name):
    (form, rounding), x = SCHEMES[name], torch.randn(9, 1152)
    linear = on_codes(kernels, quantised_weight(form, 24, 1152), rounding)
    blocks = x.unflatten(1, (3, -1)).transpose(0, 1).contiguous()
    codes = kernels.round_inputs(blocks, rounding, numbers(rounding), 1152, as_codes=True)
    split = linear(encoded(kernels, x, rounding))
    for tiling in linear.tilings:
        assert_same_bits(linear._launch(codes, linear.weight, tiling, (1, 1)), split)


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100])
def test_only_a_gpu_with_fp8_multiplies_its_codes(arch, monkeypatch):
    driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=arch))
    monkeypatch.setattr(cuda.runtime, "INTERPRETED", False)
    monkeypatch.setattr(cuda.runtime.triton.runtime, "driver", SimpleNamespace(active=driver))
    for name, expected in ("int8 by token", True), ("fp8 by token", arch not in (80, 86)):
        form, rounding = SCHEMES[name]
        assert cuda.multiplies_codes(quantised_weight(form, 1, 256), [rounding]) == expected


@each_product
def test_nan_reaches_its_own_row_and_no_other(kernels, name):
    (form, rounding), x = SCHEMES[name], torch.randn(3, 200)
    linear = on_codes(kernels, quantised_weight(form, 20, 200), rounding)
    clean = linear(encoded(kernels, x, rounding))
    x[2, 150] = torch.nan
    found = linear(encoded(kernels, x, rounding))
    assert found[2].isnan().all() and torch.equal(found[:2], clean[:2])


@each_product
def test_experts_multiply_what_the_widening_ones_do(kernels, name):
    (form, base), experts, width, hidden = SCHEMES[name], 3, 135, 150
    each = [dataclasses.replace(base, scale=base.scale * (1 + e)) for e in range(experts)]
    x, logits = torch.randn(5, hidden), torch.randn(5, experts)
    routes, last = (kernels.route(own, 2, True, None) for own in (logits, logits[4:].clone()))
    gate_up = partial(kernels.prepare_experts_gate_up, activation=Activation.SILU)
    for prepare, weight, by_choice in (
        (gate_up, quantised_weight(form, experts * 2 * width, hidden), base.is_static),
        (kernels.prepare_experts_down, quantised_weight(form, experts * hidden, width), True),
    ):
        assert kernels.multiplies_codes(weight, each)
        product, scheme = prepare(weight, experts, codes=base.scheme), (base, numbers(*each))

        def rounded(x, routes, as_codes, scheme=scheme, weight=weight, by_choice=by_choice):
            own = routes if by_choice else None
            return kernels.round_inputs(x, *scheme, weight.columns, own, as_codes)

        found = product(rounded(x, routes, True), routes)
        assert_close(
            kernels, found, prepare(weight, experts)(rounded(x, routes, False), routes), name
        )
        assert_same_bits(product(rounded(x[4:], last, True), last), found[4:])
        assert torch.equal(product.unpack().codes, weight.codes)
        x = found


@pytest.mark.parametrize(
    ("form", "depth", "rounding"),
    [
        ("int8-channel", MAX_INT8_DEPTH + 1, Rounding(INT8)),
        ("int8-channel", 256, Rounding(INT8, group=128)),
        ("int8-channel", 256, dataclasses.replace(STATIC, zero_point=0.5)),
        ("int8-channel", 256, dataclasses.replace(STATIC, zero_point=128)),
        ("int8-channel", 256, Rounding(E4M3)),
        ("int8-zero-points", 24, Rounding(INT8)),
        ("int4", 128, Rounding(INT8)),
        ("fp8-block", 256, Rounding(INT8)),
        ("fp8-block", 256, Rounding(E4M3, group=64)),
        ("fp8-channel", 256, Rounding(E4M3, symmetric=False)),
        ("fp8-fnuz", 256, Rounding(E4M3)),
    ],
)
def test_other_schemes_keep_the_widening_product(kernels, form, depth, rounding):
    assert not kernels.multiplies_codes(quantised_weight(form, 1, depth), [rounding])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [
        ("haswell", "+avx2", r"vpmaddwd.*ymm"),
        ("alderlake", "+avx2,+avxvnni", r"vpdpwssd.*ymm"),
        ("skylake-avx512", "+avx512f,+avx512bw", r"vpmaddwd.*zmm"),
        ("znver4", "+avx512f,+avx512bw,+avx512vnni", r"vpdpbusd.*zmm"),
    ],
)
def test_the_cpus_tile_compiles_to_each_processors_dot_product(
    tmp_path, processor, features, instruction
):
    script = f"""
import numba, torch
numba.config.CPU_NAME, numba.config.CPU_FEATURES = {processor!r}, {features!r}
numba.config.CACHE_DIR = {str(tmp_path)!r}
from tokenshard.kernels.cpu.integer_tiles import integer_tile
from tokenshard.kernels.cpu.quantised_tiles import Format, compiled_tile
from tokenshard.kernels.quantised import Encoding

form = Format(Encoding.INT8, torch.float32, *[False] * 5)
print(compiled_tile(integer_tile, form)._library.get_asm_str())
"""
    code = subprocess.check_output([sys.executable, "-c", script], text=True)
    loops = [block for block in re.split(r"\n\.LBB\w+:", code) if re.search(instruction, block)]
    assert loops and not any("vpmulld" in loop for loop in loops)
