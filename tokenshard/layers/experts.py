"""A mixture of experts.

Every rank holds a slice of every expert, split as a dense MLP is. So the load is even, no shape
depends on the routes, and in exact numerics nothing is added across the wire.
"""

import functools
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import Numerics, Positive
from tokenshard.collectives.columns import gather_columns
from tokenshard.kernels.interface import GroupedLinear, SigmoidRouter
from tokenshard.kernels.quantised import Weight
from tokenshard.layers.context import Context
from tokenshard.layers.linear import ColumnParallelLinear, matrix
from tokenshard.protocol.model import Routing
from tokenshard.weights.parameters import Matrix, TensorSlice


class SigmoidScoring(msgspec.Struct, frozen=True):
    """The settings of a `SigmoidRouter`."""

    groups: Positive
    top_groups: Positive
    scale: float


class MixtureOfExperts:
    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        width: int,
        routing: Routing,
        *,
        layer: int | None,
        renormalise: bool,
        router: str = "gate",
        sigmoid: SigmoidScoring | None = None,
        gelu: bool = False,
        scales: str | None = None,
        shared_width: int = 0,
        gates_shared: bool = True,
    ) -> None:
        """`layer` is where its routes are reported; a draft layer has None.

        The router takes a softmax unless `sigmoid` is given. With a `shared_width`, every row also
        passes through a shared expert, which has a sigmoid gate of its own if `gates_shared`.
        `scales` names a vector with a factor on each expert's output.
        """
        self._context, self._k, self._renormalise = context, routing.top_k, renormalise
        self._log = None if layer is None or context.routes is None else context.routes[layer]
        self._split = split = _DownSplit(context, hidden)
        self._widths, kernels = context.widths(width), context.kernels

        def stack(
            prepare: Callable[[Weight, int], GroupedLinear], slices: list[TensorSlice]
        ) -> Matrix:
            product = Matrix(slices, lambda w: prepare(w, routing.experts), takes_quantised=True)
            return context.add(product)

        names = [f"{name}.experts.{expert}" for expert in range(routing.experts)]
        own = context.own_columns(width)
        gate_up = [
            TensorSlice.of(f"{each}.{part}_proj.weight", (width, hidden), own)
            for each in names
            for part in ("gate", "up")
        ]
        self._router = replicated_logits(context, f"{name}.{router}", routing.experts, hidden)
        self._sigmoid = None
        if sigmoid:
            bias = context.vector(f"{name}.{router}.e_score_correction_bias", routing.experts)
            self._sigmoid = SigmoidRouter(bias, sigmoid.groups, sigmoid.top_groups, sigmoid.scale)
        self._gate_up = stack(
            functools.partial(kernels.prepare_experts_gate_up, gelu=gelu), gate_up
        )
        self._scales = context.vector(f"{name}.{scales}", routing.experts) if scales else None
        self._down = stack(kernels.prepare_experts_down, [split.of(each, width) for each in names])
        self._shared = None
        if shared_width:
            self._shared = _SharedExpert(context, name, split, shared_width, gates_shared)

    def __call__(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        logits = self._router(x if router_input is None else router_input)
        rule = self._k, self._renormalise, self._log, self._sigmoid
        routes = self._context.kernels.route(logits, *rule)
        if self._scales is not None:
            self._context.kernels.scale_routes(routes, self._scales)
        inner = self._split.inputs(self._gate_up(x, routes), self._widths, self._k)
        mine = self._down(inner, routes)
        if self._shared:
            mine = self._shared(x, mine)
        return self._split.join(mine)


class _DownSplit:
    """Down projections are split by their outputs, or in fast numerics by their inputs."""

    def __init__(self, context: Context, hidden: int) -> None:
        self._context, self.hidden = context, hidden
        self._by_inputs = context.numerics is Numerics.FAST and context.group.size > 1

    def of(self, expert: str, width: int) -> TensorSlice:
        own = self._context.own_columns
        index = (slice(None), own(width)) if self._by_inputs else (own(self.hidden),)
        return TensorSlice.of(f"{expert}.down_proj.weight", (self.hidden, width), *index)

    def inputs(self, x: Tensor, widths: list[int], k: int = 1) -> Tensor:
        """What the projection reads, from this rank's columns of each of a row's `k` experts."""
        group = self._context.group
        if self._by_inputs or group.size == 1:
            return x
        if self._context.keeps_blocks(widths):
            return group.all_gather(x)

        def gather(x: Tensor) -> Tensor:
            by_choice = x.view(len(x) * k, widths[group.rank])
            return gather_columns(group, by_choice, widths).view(len(x), k * sum(widths))

        return self._context.kernels.run_torch(gather, x, k * sum(widths))

    def join(self, mine: Tensor) -> Tensor:
        """The result is for a norm, since it may come in the ranks' blocks."""
        context = self._context
        if self._by_inputs:
            return context.kernels.run_torch(context.group.all_reduce, mine, self.hidden)
        return context.all_gather_blocks(mine, context.widths(self.hidden))


class _SharedExpert:
    def __init__(
        self, context: Context, block: str, split: _DownSplit, width: int, gated: bool
    ) -> None:
        self._kernels, self._split, self._widths = context.kernels, split, context.widths(width)
        name = f"{block}.shared_expert" if gated else f"{block}.shared_experts"
        outputs = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = ColumnParallelLinear(context, split.hidden, outputs, bias=False)
        self._down = matrix(context, [split.of(name, width)], None, context.dtype)
        self._gate = replicated_logits(context, f"{name}_gate", 1, split.hidden) if gated else None

    def __call__(self, x: Tensor, routed: Tensor) -> Tensor:
        """Adds its part before the ranks join theirs, which saves a collective."""
        inner = self._split.inputs(self._kernels.silu_mul(self._gate_up(x)), self._widths)
        if self._gate is None:
            return self._kernels.add(routed, self._down(inner))
        return self._kernels.add_gated(routed, self._down(inner), self._gate(x))


def replicated_logits(context: Context, name: str, outputs: int, inputs: int) -> Matrix:
    """Float32 logits that every rank computes. The ranks must agree, so it is always exact."""
    prepare = functools.partial(
        context.kernels.prepare_linear, bias=None, output_dtype=torch.float32
    )
    return context.add(Matrix([TensorSlice.of(f"{name}.weight", (outputs, inputs))], prepare))
