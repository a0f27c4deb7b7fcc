import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits

SHAPES = [(0, 16), (1, 1), (3, 37), (5, 576), (2, 5120)]


@pytest.mark.parametrize(("rows", "hidden"), SHAPES)
def test_norm_matches_reference_and_returns_the_sum(typed_kernels, rows, hidden):
    kernels, dtype = typed_kernels
    x, residual = torch.randn(2, rows, hidden).to(dtype)
    weight, total = torch.randn(hidden), x.double() + residual.double()
    result, residual = kernels.add_rms_norm(x, residual, weight, 0.01)
    assert result.dtype == dtype
    assert_near(residual, total)
    assert_near(result, reference.rms_norm(residual, weight, 0.01))


@pytest.mark.parametrize("value", [0.0, 3e4])
def test_norm_survives_zeros_and_squares_past_float16(typed_kernels, value):
    kernels, dtype = typed_kernels
    x, weight = torch.full((1, 40), value, dtype=dtype), torch.randn(40)
    result, _ = kernels.add_rms_norm(x, torch.zeros_like(x), weight, 1e-6)
    assert_near(result, reference.rms_norm(x, weight, 1e-6))


@pytest.mark.parametrize("hidden", [37, 576])
def test_norm_has_the_same_bits_in_any_batch(typed_kernels, hidden):
    kernels, dtype = typed_kernels
    x, residual = torch.randn(2, 9, hidden).to(dtype)
    weight = torch.randn(hidden)
    whole, total = kernels.add_rms_norm(x, residual.clone(), weight, 1e-5)
    for rows in (slice(0, 1), slice(3, 4), slice(1, 8)):
        normed, summed = kernels.add_rms_norm(x[rows], residual.clone()[rows], weight, 1e-5)
        assert_same_bits(normed, whole[rows])
        assert_same_bits(summed, total[rows])


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_silu_matches_reference(typed_kernels, rows, width):
    kernels, dtype = typed_kernels
    gate_up = (torch.randn(rows, 2 * width) * 3).to(dtype)
    result = kernels.silu_mul(gate_up)
    assert result.dtype == dtype
    assert_near(result, reference.silu_mul(gate_up))


def test_silu_survives_extreme_gates(typed_kernels):
    kernels, dtype = typed_kernels
    gate = torch.tensor([[-6e4, -200, -88.5, -0.0, 0, 88.5, 200, 6e4]], dtype=dtype)
    gate_up = torch.cat([gate, torch.ones_like(gate)], dim=1)
    assert_near(kernels.silu_mul(gate_up), reference.silu_mul(gate_up))


def test_silu_has_the_same_bits_in_any_batch_and_shard(typed_kernels):
    kernels, dtype = typed_kernels
    gate_up = (torch.randn(5, 2, 101) * 3).to(dtype)
    whole = kernels.silu_mul(gate_up.flatten(1))
    for rows, columns in [(slice(2, 3), slice(None)), (slice(1, 5), slice(3, 70)), ([0], [100])]:
        part = gate_up[rows][:, :, columns].flatten(1).contiguous()
        assert_same_bits(kernels.silu_mul(part), whole[rows][:, columns])
