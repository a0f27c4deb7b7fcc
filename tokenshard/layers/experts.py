"""A mixture of experts.

Every rank holds a slice of every expert, split as a dense MLP is. So the load is even, no shape
depends on the routes, and in exact numerics nothing is added across the wire.
"""

from collections.abc import Callable
from functools import partial

import msgspec
from torch import Tensor

from tokenshard.api.config import Numerics, Positive
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import GroupedLinear, Routes, SigmoidRouter
from tokenshard.kernels.lora import Product
from tokenshard.kernels.quantised import Weight
from tokenshard.layers.adapters import Term, experts_site
from tokenshard.layers.context import Context
from tokenshard.layers.linear import ALL, Columns, projection, replicated_logits
from tokenshard.layers.mlp import GateUp, first_projections
from tokenshard.layers.rounding import (
    RoundedExperts,
    Rounder,
    check_experts,
    check_split,
    code_scheme,
)
from tokenshard.protocol.model import Routing
from tokenshard.weights.parameters import Matrix, Roundings, TensorSlice, Vector


class SigmoidScoring(msgspec.Struct, frozen=True):
    """The settings of a `SigmoidRouter`."""

    groups: Positive
    top_groups: Positive
    scale: float


class Router:
    """Chooses and weighs each row's experts. All ranks compute the same routes."""

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        routing: Routing,
        *,
        layer: int | None,
        renormalise: bool,
        sigmoid: SigmoidScoring | None = None,
        scales: str | None = None,
        bias: bool = False,
    ) -> None:
        """`layer` is the index under which the routes are reported. A draft layer has None.

        Scores are a softmax unless `sigmoid` is given. `scales` names a vector with a factor on
        each expert's weight.
        """
        self._kernels, self.routing, self._renormalise = context.kernels, routing, renormalise
        self._log = None if layer is None or context.routes is None else context.routes[layer]
        self._logits = replicated_logits(context, name, hidden, routing.experts, bias)
        self._sigmoid = None
        if sigmoid:
            offsets = context.vector(f"{name}.e_score_correction_bias", routing.experts)
            self._sigmoid = SigmoidRouter(
                offsets, sigmoid.groups, sigmoid.top_groups, sigmoid.scale
            )
        self._scales = context.vector(scales, routing.experts) if scales else None

    def __call__(self, x: Tensor) -> Routes:
        routes = self._kernels.route(
            self._logits(x), self.routing.top_k, self._renormalise, self._log, self._sigmoid
        )
        return routes if self._scales is None else self._kernels.scale_routes(routes, self._scales)


class SharedExpert:
    """An MLP that every row passes through, beside its routed experts."""

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        width: int,
        activation: Activation,
        gate: str | None = None,
    ) -> None:
        """`gate` names a projection to one logit, whose sigmoid multiplies the output."""
        self._kernels, self._split = context.kernels, _DownSplit(context, hidden, width)
        self._gate_up = GateUp(context, name, hidden, width, activation)
        columns = [Columns(f"{name}.down_proj", hidden, self._split.own_outputs)]
        self._down = projection(context, width, columns, own_inputs=self._split.own_inputs)
        self._gate = replicated_logits(context, gate, hidden, 1) if gate else None

    def add_to(self, routed: Tensor, x: Tensor) -> Tensor:
        """Add to this rank's part of the routed experts' output, so one collective joins both."""
        own = self._down(self._split.inputs(self._gate_up(x)))
        if self._gate is None:
            return self._kernels.add(routed, own)
        return self._kernels.add_gated(routed, own, self._gate(x))


class MixtureOfExperts:
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        width: int,
        router: Router,
        activation: Activation,
        shared: SharedExpert | None = None,
        bias: bool = False,
    ) -> None:
        """Expert `e` is the MLP `name.e`."""
        self._router, self._shared = router, shared
        self._split = split = _DownSplit(context, hidden, width)
        kernels, count, own = context.kernels, router.routing.experts, context.own_columns(width)

        gate_up = [
            TensorSlice.of(f"{name}.{expert}.{part}.weight", (width, hidden), own)
            for expert in range(count)
            for part in first_projections(activation)
        ]
        index = split.own_outputs, split.own_inputs
        down = [
            TensorSlice.of(f"{name}.{expert}.down_proj.weight", (hidden, width), *index)
            for expert in range(count)
        ]
        up_bias, down_bias = (
            _biases(context, parts) if bias else None for parts in (gate_up, down)
        )
        prepare_up = partial(kernels.prepare_experts_gate_up, activation=activation, bias=up_bias)
        prepare_down = partial(
            kernels.prepare_experts_down, bias=down_bias if split.adds_bias else None
        )
        self._gate_up = _stack(context, gate_up, count, prepare_up, is_down=False)
        self._down = _stack(context, down, count, prepare_down, is_down=True)
        self._kernels, self._activation = kernels, activation
        self._up_term = Term(context.adapters, experts_site(gate_up, Product.EXPERTS_UP, count))
        self._down_term = Term(context.adapters, experts_site(down, Product.EXPERTS_DOWN, count))

    def __call__(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        routes = self._router(x if router_input is None else router_input)
        inner = self._split.inputs(self._activated(x, routes), self._router.routing.top_k)
        mine = self._down_term.add_to(self._down(inner, routes), inner, routes)
        if self._shared:
            mine = self._shared.add_to(mine, x)
        return self._split.join(mine)

    def _activated(self, x: Tensor, routes: Routes) -> Tensor:
        if not self._up_term.is_active:
            return self._gate_up(x, routes)
        products = self._up_term.add_to(self._gate_up.unfused(x, routes), x, routes)
        return self._kernels.activate(products, self._activation)


def _biases(context: Context, weights: list[TensorSlice]) -> Tensor:
    """The bias of each row of these weights."""
    parts = [
        TensorSlice(part.name.removesuffix("weight") + "bias", part.shape[:1], part.ranges[:1])
        for part in weights
    ]
    return context.add(Vector(parts, context.device)).tensor


def _stack(
    context: Context,
    parts: list[TensorSlice],
    experts: int,
    prepare_product: Callable[..., GroupedLinear],
    is_down: bool,
) -> Matrix:
    """The product of all experts' gate and up matrices, or of their down matrices."""

    def prepare(weight: Weight, roundings: Roundings) -> GroupedLinear:
        by_expert = [rounding for rounding in roundings[:: len(parts) // experts] if rounding]
        codes = code_scheme(context, weight, by_expert)
        product = prepare_product(weight, experts, codes=codes)
        if not by_expert:
            return product
        rounder = Rounder(context, by_expert, weight.shape[1], bool(codes))
        return RoundedExperts(product, rounder, by_choice=is_down or len(set(by_expert)) > 1)

    def check(roundings: Roundings) -> None:
        check_experts(parts, roundings, experts)
        check_split(context, parts, roundings)

    return context.add(Matrix(parts, prepare, check, takes_quantised=True))


class _DownSplit:
    """Down projections are split by their outputs, or in fast numerics by their inputs."""

    def __init__(self, context: Context, hidden: int, width: int) -> None:
        self._context, self._hidden, self._widths = context, hidden, context.widths(width)
        self._by_inputs = context.numerics is Numerics.FAST and context.group.size > 1
        self.own_outputs = ALL if self._by_inputs else context.own_columns(hidden)
        self.own_inputs = context.own_columns(width) if self._by_inputs else ALL
        self.adds_bias = not self._by_inputs or context.group.rank == 0  # once in a sum of ranks

    def inputs(self, x: Tensor, k: int = 1) -> Tensor:
        """What the projection reads, from this rank's columns of each of a row's `k` experts."""
        return x if self._by_inputs else self._context.all_gather_blocks(x, self._widths, k)

    def join(self, mine: Tensor) -> Tensor:
        """May return the ranks' blocks, as `Context.all_gather_blocks` does."""
        context = self._context
        if self._by_inputs:
            return context.kernels.run_torch(context.group.all_reduce, mine, self._hidden)
        return context.all_gather_blocks(mine, context.widths(self._hidden))
