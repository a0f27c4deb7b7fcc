"""Tensor-parallel projections."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.collectives.columns import span
from tokenshard.kernels.interface import Linear
from tokenshard.kernels.quantised import QuantisedWeight, Weight
from tokenshard.layers.context import Context
from tokenshard.layers.vendor import VendorLinear
from tokenshard.weights.parameters import Matrix, TensorSlice, Vector


def matrix(
    context: Context, slices: list[TensorSlice], bias: Tensor | None, output_dtype: torch.dtype
) -> Matrix:
    """The product with these slices of the checkpoint, in the rank's numerics."""
    # On the CPU, torch has no product of bfloat16 operands with a float32 result.
    fast = context.numerics is Numerics.FAST and context.dtype == context.model_dtype

    def prepare(weight: Weight) -> Linear:
        # The vendor's product would need a quantised weight widened in memory.
        if fast and not isinstance(weight, QuantisedWeight):
            return VendorLinear(context.kernels, weight, bias, output_dtype)
        return context.kernels.prepare_linear(weight, bias, output_dtype)

    return context.add(Matrix(slices, prepare, takes_quantised=True))


class Columns(NamedTuple):
    """Some of the `total` output columns of the checkpoint's projection `name`."""

    name: str
    total: int
    own: slice


def projection(context: Context, inputs: int, columns: Sequence[Columns], bias: bool) -> Matrix:
    """One product that gives these columns side by side."""
    weights = [TensorSlice.of(f"{c.name}.weight", (c.total, inputs), c.own) for c in columns]
    biases = [TensorSlice.of(f"{c.name}.bias", (c.total,), c.own) for c in columns]
    offsets = context.add(Vector(biases, context.device)).tensor if bias else None
    return matrix(context, weights, offsets, context.dtype)


class ColumnParallelLinear:
    """Projections of a whole input. Each rank gets its columns of each, side by side."""

    def __init__(
        self, context: Context, inputs: int, outputs: Mapping[str, int], bias: bool
    ) -> None:
        """`outputs` has each projection's name and width."""
        columns = [Columns(name, n, context.own_columns(n)) for name, n in outputs.items()]
        self._matrix = projection(context, inputs, columns, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix(x)

    def silu_mul(self, x: Tensor) -> Tensor:
        """`silu(gate) * up`, if those are the two projections."""
        return self._matrix.silu_mul(x)


class RowParallelLinear:
    """A projection of the columns that a `ColumnParallelLinear` left, to a whole output."""

    def __init__(
        self, context: Context, name: str, inputs: int, outputs: int, bias: bool, unit: int = 1
    ) -> None:
        """The input is split in multiples of `unit` columns."""
        self._context, self._outputs = context, outputs
        self._input_widths = context.widths(inputs, unit)
        self._output_widths = context.widths(outputs)
        self._sums_across_ranks = context.numerics is Numerics.FAST and context.group.size > 1
        self._product: Matrix | ColumnParallelLinear
        if self._sums_across_ranks:
            index = slice(None), context.own_columns(inputs, unit)
            weight = TensorSlice.of(f"{name}.weight", (outputs, inputs), *index)
            self._product = matrix(context, [weight], None, context.dtype)
            self._bias = context.vector(f"{name}.bias", outputs) if bias else None
        else:
            self._product = ColumnParallelLinear(context, inputs, {name: outputs}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        """The result is for a norm, since it may come in the ranks' blocks."""
        context = self._context
        if self._sums_across_ranks:
            return context.kernels.run_torch(self._all_reduce, self._product(x), self._outputs)
        whole_input = context.all_gather_blocks(x, self._input_widths)
        return context.all_gather_blocks(self._product(whole_input), self._output_widths)

    def _all_reduce(self, partial: Tensor) -> Tensor:
        total = self._context.group.all_reduce(partial)
        return total if self._bias is None else total.add_(self._bias)


class SplitInputLinear:
    """A projection of several whole inputs side by side, as one whole term for each."""

    def __init__(self, context: Context, name: str, inputs: Sequence[int], outputs: int) -> None:
        self._context, self._widths = context, context.widths(outputs)
        shape, own = (outputs, sum(inputs)), context.own_columns(outputs)
        parts = [
            TensorSlice.of(f"{name}.weight", shape, own, span(inputs, i))
            for i in range(len(inputs))
        ]
        self._matrices = [matrix(context, [part], None, context.dtype) for part in parts]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(self._matrices, inputs, strict=True)
        return [self._context.all_gather(product(x), self._widths) for product, x in pairs]
