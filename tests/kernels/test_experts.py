import pytest
import torch

from tests.kernels import reference
from tests.kernels.activations import ACTIVATIONS
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.sweeps import sweep
from tokenshard.kernels.activation import Activation


def stacks(experts, hidden, width, dtype):
    gate_up = torch.randn(experts, 2 * width, hidden) * hidden**-0.5
    return gate_up.to(dtype), (torch.randn(experts, hidden, width) * width**-0.5).to(dtype)


def prepared(kernels, gate_up, down):
    return (
        kernels.prepare_experts_gate_up(gate_up.flatten(0, 1), len(gate_up), Activation.SILU),
        kernels.prepare_experts_down(down.flatten(0, 1), len(down)),
    )


@sweep(
    "rows, experts, k",
    quick=[(0, 4, 2), (1, 1, 1), (9, 7, 3), (5, 20, 20)],
    slow=[(6, 300, 8)],
)
@pytest.mark.parametrize("renormalise", [False, True])
def test_routes_match_reference_and_ties_go_to_the_lower_id(kernels, rows, experts, k, renormalise):
    logits = (3 * torch.randn(rows, experts)).round()  # This makes many ties, also of 0 with -0.
    log = torch.full((rows + 1, k), -1, dtype=torch.int32)
    routes = kernels.route(logits, k, renormalise, log)
    ids, weights = reference.route(logits, k, renormalise)
    assert routes.experts.tolist() == ids.tolist()
    assert log.tolist() == [*ids.tolist(), [-1] * k]
    assert_near(routes.weights, weights)
    assert routes.order.tolist() == ids.flatten().argsort(stable=True).tolist()
    if rows:
        assert routes.ends.tolist() == ids.flatten().bincount(minlength=experts).cumsum(0).tolist()


def test_choices_are_grouped_across_a_long_batch(kernels):
    routes = kernels.route(torch.randn(140, 9), 8, True, None)
    assert routes.order.tolist() == routes.experts.flatten().argsort(stable=True).tolist()


def test_logits_that_are_not_finite_still_choose_real_experts_and_spoil_only_their_row(kernels):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 5, [-inf] * 5, [0, nan, inf, 1, 0], [0, 1, 2, 3, -inf]])
    routes = kernels.route(logits, 3, True, None)
    assert routes.experts.tolist() == [[0, 1, 2], [0, 1, 2], [2, 3, 0], [3, 2, 1]]
    assert routes.weights.isnan().any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("rows", "experts", "k", "hidden", "width"),
    [(0, 3, 2, 8, 8), (1, 1, 1, 1, 1), (7, 5, 3, 75, 19), (70, 2, 2, 16, 72)],
)
def test_products_match_reference(typed_kernels, rows, experts, k, hidden, width):
    kernels, dtype = typed_kernels
    weights, x = stacks(experts, hidden, width, dtype), torch.randn(rows, hidden).to(dtype)
    gate_up, down = prepared(kernels, *weights)
    routes = kernels.route(torch.randn(rows, experts), k, True, None)
    inner = gate_up(x, routes)
    assert inner.dtype == dtype
    assert_near(inner, reference.experts_gate_up(x, weights[0], routes.experts))
    expected = reference.experts_down(inner, weights[1], routes.experts, routes.weights)
    assert_near(down(inner, routes), expected)


@pytest.mark.parametrize("name", ["geglu", "clamped", "squared relu"])
def test_products_take_biases_and_any_activation(swept_kernels, name):
    (kernels, dtype), activation = swept_kernels, ACTIVATIONS[name]
    (first, second), x = stacks(4, 41, 37, dtype), torch.randn(5, 41).to(dtype)
    first = first[:, : activation.inputs * 37].contiguous()
    first_bias, second_bias = (torch.randn(stack.shape[:2]) for stack in (first, second))
    routes = kernels.route(torch.randn(5, 4), 2, True, None)
    inner = kernels.prepare_experts_gate_up(
        first.flatten(0, 1), 4, activation, bias=first_bias.flatten()
    )(x, routes)
    assert_near(inner, reference.experts_gate_up(x, first, routes.experts, activation, first_bias))
    down = kernels.prepare_experts_down(second.flatten(0, 1), 4, bias=second_bias.flatten())
    expected = reference.experts_down(inner, second, routes.experts, routes.weights, second_bias)
    assert_near(down(inner, routes), expected)


def test_a_row_has_the_same_bits_in_any_batch_and_a_column_in_any_shard(swept_kernels):
    kernels, dtype = swept_kernels
    (gate_up, down), x = stacks(3, 40, 37, dtype), torch.randn(150, 40).to(dtype)
    logits = torch.randn(150, 3)

    def run(rows, gate_up, down, inner=None):
        routes = kernels.route(logits[rows], 2, False, None)
        first, second = prepared(kernels, gate_up, down)
        own = first(x[rows], routes)
        return own, second(own if inner is None else inner[rows], routes)

    inner, whole = run(slice(None), gate_up, down)
    for count in 1, 5, 40:
        rows = torch.randperm(len(x))[:count]
        assert_same_bits(run(rows, gate_up, down)[1], whole[rows])
    rows, columns = slice(6), slice(5, 36)
    gate_up_shard = gate_up.unflatten(1, (2, -1))[:, :, columns].flatten(1, 2)
    first, second = run(rows, gate_up_shard, down[:, columns], inner)
    assert_same_bits(first, inner[rows].unflatten(1, (2, -1))[:, :, columns].flatten(1))
    assert_same_bits(second, whole[rows, columns])


@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_gathered_blocks_give_the_bits_of_the_joined_inputs(kernels):
    _, down = prepared(kernels, *stacks(3, 9, 3 * 64, torch.float16))
    routes, x = kernels.route(torch.randn(5, 3), 2, True, None), torch.randn(5, 2, 3 * 64).half()
    gathered = torch.stack([block.flatten(1) for block in x.split(64, dim=2)])
    assert_same_bits(down(gathered, routes), down(x.flatten(1), routes))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpu_widens_half_weights_on_any_number_of_threads(threads, dtype, request):
    """The rows are so wide that an expert's do not fit in one gathered block."""
    from tokenshard.kernels import cpu

    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    weights, x = stacks(3, 4200, 70, dtype), torch.randn(25, 4200)
    gate_up, down = prepared(cpu, *weights)
    routes = cpu.route(torch.randn(25, 3), 2, True, None)
    inner = gate_up(x, routes)
    assert_near(inner, reference.experts_gate_up(x, weights[0], routes.experts))
    expected = reference.experts_down(inner, weights[1], routes.experts, routes.weights)
    assert_near(down(inner, routes), expected)


def test_weights_can_be_replaced_and_read_back(kernels):
    products = prepared(kernels, *stacks(3, 40, 37, torch.bfloat16))
    for product, weight in zip(products, stacks(3, 40, 37, torch.bfloat16), strict=True):
        product.fill(weight.flatten(0, 1))
        assert_same_bits(product.unpack(), weight.flatten(0, 1))


def test_add_gated_matches_reference(typed_kernels):
    kernels, dtype = typed_kernels
    (x, y), gates = torch.randn(2, 4, 531).to(dtype), torch.tensor([[-200], [-1], [0.5], [200]])
    assert_near(kernels.add_gated(x, y, gates), x.double() + gates.double().sigmoid() * y.double())


def test_the_norm_can_scale_what_it_adds(typed_kernels):
    kernels, dtype = typed_kernels
    (x, residual), weight = torch.randn(2, 3, 70).to(dtype), torch.randn(70)
    expected = residual.double() + 0.22 * x.double()
    normed, residual = kernels.add_rms_norm(x, residual, weight, 1e-5, 0.22)
    assert_near(residual, expected)
    assert_near(normed, reference.rms_norm(residual, weight, 1e-5))
