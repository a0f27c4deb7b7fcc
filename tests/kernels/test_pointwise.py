import pytest
import torch

from tests.kernels import reference
from tests.kernels.activations import ACTIVATIONS
from tests.kernels.checks import assert_near, assert_same_bits
from tokenshard.kernels.activation import Activation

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


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("centred", [False, True])
def test_grouped_and_layer_norms_match_reference_in_any_batch(typed_kernels, groups, centred):
    kernels, dtype = typed_kernels
    x, weight = (torch.randn(4, 111) + 2).to(dtype), torch.randn(111)
    norm = weight, 0.01, torch.randn(111) if centred else None, groups
    whole = kernels.rms_norm(x, *norm)
    assert_near(whole, reference.rms_norm(x, *norm))
    assert_same_bits(kernels.rms_norm(x[2:3], *norm), whole[2:3])


def test_a_layer_norm_of_a_sum_leaves_the_sum_uncentred(typed_kernels):
    kernels, dtype = typed_kernels
    (x, residual), (weight, bias) = (torch.randn(2, 3, 70) + 2).to(dtype), torch.randn(2, 70)
    expected = residual.double() + x.double()
    normed, residual = kernels.add_rms_norm(x, residual, weight, 1e-5, bias=bias)
    assert_near(residual, expected)
    assert_near(normed, reference.rms_norm(residual, weight, 1e-5, bias))


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_silu_matches_reference(typed_kernels, rows, width):
    kernels, dtype = typed_kernels
    gate_up = (torch.randn(rows, 2 * width) * 3).to(dtype)
    result = kernels.activate(gate_up, Activation.SILU)
    assert result.dtype == dtype
    assert_near(result, reference.activate(gate_up, Activation.SILU))


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_match_reference_at_extremes_too(typed_kernels, activation):
    kernels, dtype = typed_kernels
    x = torch.randn(3, activation.inputs, 101) * 3
    x[0, :, :7], x[0, 0, :7] = 1, torch.tensor([-6e4, -200, -88.5, -0.0, 0, 88.5, 200])
    x = x.flatten(1).to(dtype)
    assert_near(kernels.activate(x, activation), reference.activate(x, activation))
    assert kernels.activate(torch.full_like(x, torch.nan), activation).isnan().all()


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_have_the_same_bits_in_any_batch_and_shard(swept_kernels, activation):
    kernels, dtype = swept_kernels
    x = (torch.randn(5, activation.inputs, 101) * 3).to(dtype)
    whole = kernels.activate(x.flatten(1), activation)
    for rows, columns in [(slice(2, 3), slice(None)), (slice(1, 5), slice(3, 70)), ([0], [100])]:
        part = x[rows][:, :, columns].flatten(1).contiguous()
        assert_same_bits(kernels.activate(part, activation), whole[rows][:, columns])
    if activation.gated:
        gate, up = x.transpose(0, 1).contiguous()
        assert_same_bits(kernels.activate(gate, activation, up), whole)
