import pytest
import torch

from tests.kernels.checks import assert_near, assert_same_bits
from tokenshard.kernels import cpu
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.cpu.matmul import Precision
from tokenshard.kernels.lora import Factors, LowRankShape, Product

K = 2
SHAPES = {
    "linear": LowRankShape(Product.LINEAR, 600, (37, 0, 8, 130)),
    "embedding": LowRankShape(Product.EMBEDDING, 50, (21,)),
    "heads": LowRankShape(Product.HEADS, 19, (23,), matrices=K),
    "experts_up": LowRankShape(Product.EXPERTS_UP, 35, (18, 18), matrices=3),
    "experts_down": LowRankShape(Product.EXPERTS_DOWN, 18, (35,), matrices=3),
}


def random_adapter(shape, ranks):
    """Part `i` has rank `ranks[i]`, and is left alone if that is 0."""
    return [
        Factors(
            torch.randn(shape.matrices, rank, shape.inputs) * shape.inputs**-0.5,
            torch.randn(shape.matrices, width, rank) * rank**-0.5,
            0.7 / (1 + part),  # Below 1, so that `A @ x` may be rounded the other way.
        )
        if rank
        else None
        for part, (width, rank) in enumerate(zip(shape.widths, ranks, strict=False))
    ]


class Rows:
    """Rows with a product `y` of their inputs `x`, and perhaps with experts."""

    def __init__(self, kernels, shape, count, dtype=torch.float32):
        self.kernels, self.shape, self.dtype = kernels, shape, dtype
        self.k = 1 if shape.matrices == 1 else K
        inputs = shape.inputs * (1 if shape.choices_share_input else self.k)
        self.x = torch.randn(count, inputs).to(dtype)
        if shape.product is Product.EMBEDDING:
            self.x = torch.randint(shape.inputs, (count,), dtype=torch.int32)
        outputs = sum(shape.widths) * (1 if shape.product is Product.EXPERTS_DOWN else self.k)
        self.y, self.logits = torch.randn(count, outputs).to(dtype), torch.randn(count, 3)

    def routes(self, rows=slice(None)):
        has_experts = self.shape.product in (Product.EXPERTS_UP, Product.EXPERTS_DOWN)
        return self.kernels.route(self.logits[rows], K, True, None) if has_experts else None

    def adapted(self, adapters, slots, rank, rows=slice(None), dtype=None):
        """Row `r` has `adapters[slots[r]]`."""
        kernels, shape, y = self.kernels, self.shape, self.y[rows].clone()
        low_rank = kernels.prepare_low_rank(shape, len(adapters), rank, dtype or y.dtype, y.device)
        for slot, adapter in enumerate(adapters):
            low_rank.fill(slot, random_adapter(shape, [rank] * 4))  # A slot's past leaves no trace.
            low_rank.fill(slot, adapter)
        sequences, table = torch.arange(len(y)).flip(0), torch.tensor(slots[::-1]).int()
        routes = self.routes(rows)
        groups = kernels.group_by_adapter(sequences, table, len(adapters), shape.matrices, routes)
        return low_rank(y, self.x[rows], groups)

    def expected(self, adapters, slots, dtype):
        shape, routes, y = self.shape, self.routes(), self.y.double()
        x = self.x
        if shape.product is Product.EMBEDDING:
            x = torch.nn.functional.one_hot(x.long(), shape.inputs)
        x = x.to(dtype).double().unflatten(1, (-1, shape.inputs)).expand(-1, self.k, -1)
        is_summed = shape.product is Product.EXPERTS_DOWN
        columns = y.split([width * (1 if is_summed else self.k) for width in shape.widths], dim=1)
        for row, slot in enumerate(slots):
            for part, factors in enumerate(adapters[slot] if slot >= 0 else ()):
                if factors:
                    chosen = routes.experts[row].long() if routes else torch.arange(self.k)
                    a, b = (each.to(dtype).double()[chosen] for each in factors[:2])
                    low = (a @ x[row, :, :, None]).to(dtype).double()
                    terms = (b @ low)[:, :, 0] * factors.scale
                    weighed = is_summed and routes.weights[row].double() @ terms
                    columns[part][row] += weighed if is_summed else terms.flatten()
        return y


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_row_gets_its_own_adapters_term(typed_kernels, shape):
    kernels, dtype = typed_kernels
    adapters = [random_adapter(shape, ranks) for ranks in ([5, 1, 0, 3], [19, 16, 2, 0])]
    rows, slots = Rows(kernels, shape, 24, dtype), [1, -1, 0, *[1] * 19, 0, -1]
    found = rows.adapted(adapters, slots, rank=20)
    assert_near(found, rows.expected(adapters, slots, dtype))
    assert_same_bits(found[[1, -1]], rows.y[[1, -1]])
    assert rows.adapted(adapters, [], rank=20, rows=slice(0)).shape == rows.y[:0].shape


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_term_has_the_same_bits_in_any_slot_batch_and_room(swept_kernels, shape):
    kernels, dtype = swept_kernels
    own, other = (random_adapter(shape, [rank] * 4) for rank in (5, 33))
    rows = Rows(kernels, shape, 9, dtype)
    mixed = rows.adapted([other, own], [1, 0, 1, 1, -1, 1, 1, 1, 1], rank=40)
    for row in 0, 8:
        alone = rows.adapted([own], [0], rank=5, rows=slice(row, row + 1))
        assert_same_bits(alone[0], mixed[row])


@pytest.mark.parametrize("pairs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cpu_rounds_both_products_operands_in_bfloat16(pairs):
    shape = SHAPES["linear"]
    rows = Rows(cpu.in_bfloat16(Precision(rounds=True, pairs=pairs)), shape, 7)
    adapters, slots = [random_adapter(shape, [5, 1, 0, 17])], [0] * 7
    found = rows.adapted(adapters, slots, rank=17, dtype=torch.bfloat16)
    assert_near(found, rows.expected(adapters, slots, torch.bfloat16))


def test_a_term_reads_the_ranks_blocks_as_it_reads_them_joined(kernels):
    if not kernels.reads_blocks(64):
        pytest.skip("this backend joins the blocks first")
    for product, k in (Product.LINEAR, 1), (Product.EXPERTS_DOWN, K):
        shape = LowRankShape(product, 128, (9,), matrices=1 if k == 1 else 3)
        rows, adapters = Rows(kernels, shape, 3), [random_adapter(shape, [4])]
        joined = rows.adapted(adapters, [0] * 3, rank=4)
        rows.x = rows.x.view(3, k, 2, 64).permute(2, 0, 1, 3).flatten(2).contiguous()
        assert_same_bits(rows.adapted(adapters, [0] * 3, rank=4), joined)


@pytest.mark.parametrize("activation", [Activation.SILU, Activation(Curve.GELU_ERF, gated=False)])
def test_the_experts_unfused_products_give_the_bits_of_the_fused(typed_kernels, activation):
    kernels, dtype = typed_kernels
    weight = (torch.randn(5 * activation.inputs * 19, 40) / 6).to(dtype)
    gate_up = kernels.prepare_experts_gate_up(weight, 5, activation, bias=torch.randn(len(weight)))
    x, routes = torch.randn(7, 40).to(dtype), kernels.route(torch.randn(7, 5), 3, True, None)
    assert_same_bits(kernels.activate(gate_up.unfused(x, routes), activation), gate_up(x, routes))
