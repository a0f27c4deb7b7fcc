"""Tensor-parallel projections. Each is made by `projection`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.collectives.columns import span
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Kernels, Linear
from tokenshard.kernels.quantised import QuantisedWeight, Weight, as_floats
from tokenshard.kernels.rounding import Rounding
from tokenshard.layers.adapters import Term, sliced_site
from tokenshard.layers.context import Context
from tokenshard.layers.rounding import RoundedLinear, Rounder, SideBySide, check_split, code_scheme
from tokenshard.weights.parameters import Matrix, Roundings, TensorSlice, Vector

ALL = slice(None)


class Columns(NamedTuple):
    """Some of the `total` output columns of the checkpoint's linear layer `name`."""

    name: str
    total: int
    own: slice = ALL


class Projection:
    """A matrix's product, plus what the rows' adapters add to it."""

    def __init__(self, context: Context, matrix: Matrix, adapted: Sequence[TensorSlice]) -> None:
        self._kernels, self.matrix = context.kernels, matrix
        self.term = Term(context.adapters, sliced_site(adapted))

    def __call__(self, x: Tensor) -> Tensor:
        return self.term.add_to(self.matrix(x), x)

    def silu_mul(self, x: Tensor) -> Tensor:
        """A term is added before the activation, which then cannot be fused with the product."""
        if self.term.is_active:
            return self._kernels.activate(self(x), Activation.SILU)
        return self.matrix.silu_mul(x)


def projection(
    context: Context,
    inputs: int,
    columns: Sequence[Columns],
    *,
    bias: bool = False,
    own_inputs: slice = ALL,
    output_dtype: torch.dtype | None = None,
    exact: bool = False,
    module: str | None = None,
) -> Projection:
    """One product that gives these columns side by side, from `own_inputs` of the `inputs`.

    Every linear layer of a checkpoint runs through this, whether it is called plainly or as
    `silu_mul`. Only the stacks of routed experts and the per-head matrices of latent attention have
    kernels of their own. An `exact` product has float weights and the exact kernel in any numerics.
    A layer with another layer's weight has adapters of its own, under the name `module`.
    """
    kernels, dtype = context.kernels, output_dtype or context.dtype
    weights = [
        TensorSlice.of(f"{c.name}.weight", (c.total, inputs), c.own, own_inputs) for c in columns
    ]
    biases = [TensorSlice.of(f"{c.name}.bias", (c.total,), c.own) for c in columns]
    offsets = context.add(Vector(biases, context.device)).tensor if bias else None
    # On the CPU, torch has no product of bfloat16 operands with a float32 result.
    has_vendor_product = context.dtype == context.model_dtype
    is_fast = context.numerics is Numerics.FAST and has_vendor_product and not exact

    def product(weight: Weight, bias: Tensor | None, rounding: Rounding | None) -> Linear:
        codes = code_scheme(context, weight, [rounding] if rounding else [])
        # The vendor's product would need a quantised weight widened in memory.
        if is_fast and not isinstance(weight, QuantisedWeight):
            plain: Linear = _VendorLinear(kernels, weight, bias, dtype)
        else:
            plain = kernels.prepare_linear(weight, bias, dtype, codes=codes)
        if rounding is None:
            return plain
        return RoundedLinear(plain, Rounder(context, [rounding], weight.shape[1], bool(codes)))

    def prepare(weight: Weight, roundings: Roundings) -> Linear:
        if len(set(roundings)) == 1:
            return product(weight, offsets, roundings[0])
        heights = [len(part.ranges[0]) for part in weights]
        spans = [span(heights, index) for index in range(len(heights))]
        products = [
            (own, product(weight[own], None if offsets is None else offsets[own], rounding))
            for own, rounding in zip(spans, roundings, strict=True)
        ]
        return SideBySide(context, products)

    check = functools.partial(check_split, context, weights)
    matrix = context.add(Matrix(weights, prepare, check, takes_quantised=not exact))
    adapted = [part._replace(name=f"{module}.weight") for part in weights] if module else weights
    return Projection(context, matrix, adapted)


def column_parallel(
    context: Context, inputs: int, outputs: Mapping[str, int], bias: bool
) -> Projection:
    """This rank's columns of several projections, whose names and widths are `outputs`."""
    columns = [Columns(name, width, context.own_columns(width)) for name, width in outputs.items()]
    return projection(context, inputs, columns, bias=bias)


def replicated_logits(
    context: Context, name: str, inputs: int, outputs: int, bias: bool = False
) -> Projection:
    """Float32 logits that every rank computes whole. The ranks must agree, so they are exact."""
    columns = [Columns(name, outputs)]
    return projection(context, inputs, columns, bias=bias, output_dtype=torch.float32, exact=True)


class RowParallelLinear:
    """A projection of the columns that each rank has computed, to a whole output."""

    def __init__(
        self, context: Context, name: str, inputs: int, outputs: int, bias: bool, unit: int = 1
    ) -> None:
        """The input is split in multiples of `unit` columns."""
        self._context, self._outputs = context, outputs
        self._input_widths = context.widths(inputs, unit)
        self._output_widths = context.widths(outputs)
        self._sums_across_ranks = context.numerics is Numerics.FAST and context.group.size > 1
        if self._sums_across_ranks:
            own = context.own_columns(inputs, unit)
            self._product = projection(context, inputs, [Columns(name, outputs)], own_inputs=own)
            self._bias = context.vector(f"{name}.bias", outputs) if bias else None
        else:
            self._product = column_parallel(context, inputs, {name: outputs}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        """May return the ranks' blocks, as `Context.all_gather_blocks` does."""
        context = self._context
        if self._sums_across_ranks:
            return context.kernels.run_torch(self._all_reduce, self._product(x), self._outputs)
        whole_input = context.all_gather_blocks(x, self._input_widths)
        return context.all_gather_blocks(self._product(whole_input), self._output_widths)

    def _all_reduce(self, partial: Tensor) -> Tensor:
        total = self._context.group.all_reduce(partial)
        return total if self._bias is None else total.add_(self._bias)


class GatheredLinear:
    """A projection of a whole input to a whole output, of which each rank computes some columns."""

    def __init__(self, context: Context, name: str, inputs: int, outputs: int, bias: bool) -> None:
        self._context, self._widths = context, context.widths(outputs)
        self._product = column_parallel(context, inputs, {name: outputs}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._context.all_gather(self._product(x), self._widths)


class SplitInputLinear:
    """A projection of several inputs side by side. It returns each input's term of the sum."""

    def __init__(self, context: Context, name: str, inputs: Sequence[int], outputs: int) -> None:
        self._context, self._widths = context, context.widths(outputs)
        columns = [Columns(name, outputs, context.own_columns(outputs))]
        self._matrices = [
            projection(context, sum(inputs), columns, own_inputs=span(inputs, index))
            for index in range(len(inputs))
        ]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        pairs = zip(self._matrices, inputs, strict=True)
        return [self._context.all_gather(product(x), self._widths) for product, x in pairs]


class _VendorLinear:
    """The product of fast numerics: torch's own, whose order of summing varies."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, output_dtype: torch.dtype
    ) -> None:
        self._kernels = kernels
        self._bias, self._output_dtype, self._given_dtype = bias, output_dtype, weight.dtype
        # The CPU computes in float32, and torch cannot widen the weights as it multiplies.
        self._weight = weight if weight.is_cuda else weight.to(torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.run_torch(self._multiply, x, len(self._weight))

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._kernels.activate(self(x), Activation.SILU)

    def fill(self, weight: Weight) -> None:
        self._weight.copy_(as_floats(weight))

    def unpack(self) -> Tensor:
        return self._weight.to(self._given_dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        bias = None if self._bias is None else self._bias.to(self._output_dtype)
        if x.dtype == self._output_dtype:
            return torch.nn.functional.linear(x, self._weight, bias)
        # Logits keep the float32 sums, with no rounding to the model's dtype on the way.
        out = torch.mm(x, self._weight.T, out_dtype=self._output_dtype)
        return out if bias is None else out + bias
