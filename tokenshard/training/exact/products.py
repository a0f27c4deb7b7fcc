"""Matrix products under autograd. Their derivatives are written out, so none runs twice."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.kernels import has_bfloat16_instructions
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Kernels, Layer, Routes
from tokenshard.training.exact.autograd import traced, with_gradients, with_term
from tokenshard.training.exact.tensors import Joined, join

Needed = Sequence[bool]
Gradients = list[Tensor | None]


class Products:
    """Weights are packed at each use, since nothing shows when an optimiser has changed one."""

    activate: Callable[..., Tensor]

    def __init__(
        self, plain: Kernels, dtype: torch.dtype, live: Callable[[Tensor], Tensor]
    ) -> None:
        self._plain, self._dtype, self._live = plain, dtype, live
        self.outputs: Tensor | None = None

    @contextlib.contextmanager
    def only_outputs(self, ids: Tensor | None) -> Iterator[None]:
        """In this context, a linear layer and its adapter compute only these of its outputs."""
        self.outputs = ids
        try:
            yield
        finally:
            self.outputs = None

    def prepare_linear(
        self, weight: Joined, bias: Tensor | None, output_dtype: torch.dtype, *, codes: None = None
    ) -> Layer:
        pieces, outputs = weight.pieces, self.outputs
        offsets = None if bias is None else self._live(bias)
        offsets = offsets if offsets is None or outputs is None else offsets[outputs]

        def matrix(*tensors: Tensor) -> Tensor:
            whole = join(pieces, *tensors)
            return whole if outputs is None else whole.index_select(0, outputs)

        def kernel(x: Tensor, *tensors: Tensor) -> Tensor:
            own = self._placed(matrix(*tensors))
            return self._plain.prepare_linear(own, _detached(offsets), output_dtype)(x.contiguous())

        def gradients(grad: Tensor, needed: Needed, x: Tensor, *tensors: Tensor) -> Gradients:
            whole, pull_back = traced(matrix, tensors, needed[1:])
            grad = self._operand(grad)
            by_x = grad @ self._operand(whole) if needed[0] else None
            return [by_x, *pull_back(grad.T @ self._operand(x) if any(needed[1:]) else grad)]

        def product(x: Tensor) -> Tensor:
            y = with_gradients(kernel, gradients, x, *weight.tensors)
            return y if offsets is None else with_term(y, y, Tensor.expand, offsets, y.shape)

        return product

    def prepare_experts_gate_up(
        self,
        weight: Joined,
        experts: int,
        activation: Activation,
        *,
        bias: Tensor | None = None,
        codes: None = None,
    ) -> "_GateUp":
        matrix, halves = functools.partial(join, weight.pieces), activation.inputs
        offsets = None if bias is None else self._live(bias)

        def product(x: Tensor, routes: Routes) -> Tensor:
            routes, (rows, k) = without_weights(routes), routes.experts.shape

            def kernel(x: Tensor, *tensors: Tensor) -> Tensor:
                stack, prepare = self._placed(matrix(*tensors)), self._plain.prepare_experts_gate_up
                return prepare(stack, experts, activation, bias=_detached(offsets)).unfused(
                    x, routes
                )

            def gradients(grad: Tensor, needed: Needed, x: Tensor, *tensors: Tensor) -> Gradients:
                whole, pull_back = traced(matrix, tensors, needed[1:])
                choices = routes.order.long()
                own = grad.reshape(rows, halves, k, -1)[choices // k, :, choices % k].flatten(1)
                inputs = x[choices // k] if any(needed[1:]) else None
                by_choice, by_stack = self._by_expert(own, inputs, whole, routes)
                return [by_choice.view(rows, k, -1).sum(1), *pull_back(by_stack)]

            def biases(offsets: Tensor) -> Tensor:
                return offsets.view(experts, halves, -1)[routes.experts].transpose(1, 2).flatten(1)

            y = with_gradients(kernel, gradients, x, *weight.tensors)
            return y if offsets is None else with_term(y, y, biases, offsets)

        return _GateUp(product, functools.partial(self.activate, activation=activation))

    def prepare_experts_down(
        self, weight: Joined, experts: int, *, bias: Tensor | None = None, codes: None = None
    ) -> Callable[[Tensor, Routes], Tensor]:
        matrix = functools.partial(join, weight.pieces)
        offsets = None if bias is None else self._live(bias)

        def product(x: Tensor, given: Routes) -> Tensor:
            routes, (rows, k) = without_weights(given), given.experts.shape

            def kernel(x: Tensor, shares: Tensor, *tensors: Tensor) -> Tensor:
                stack, prepare = self._placed(matrix(*tensors)), self._plain.prepare_experts_down
                return prepare(stack, experts, bias=_detached(offsets))(x, routes)

            def gradients(
                grad: Tensor, needed: Needed, x: Tensor, shares: Tensor, *tensors: Tensor
            ) -> Gradients:
                whole, pull_back = traced(matrix, tensors, needed[2:])
                choices, x, shares = routes.order.long(), x.view(rows * k, -1), shares.view(-1, 1)
                inputs = (x * shares)[choices] if any(needed[2:]) else None
                back, by_stack = self._by_expert(grad[choices // k], inputs, whole, routes)
                by_shares = (back.float() * x).sum(1).view(rows, k)
                return [(back * shares).view(rows, -1), by_shares, *pull_back(by_stack)]

            def biases(offsets: Tensor, shares: Tensor) -> Tensor:
                return (offsets.view(experts, -1)[routes.experts] * shares[..., None]).sum(1)

            y = with_gradients(kernel, gradients, x, given.weights, *weight.tensors)
            return y if offsets is None else with_term(y, y, biases, offsets, given.weights)

        return product

    def _by_expert(
        self, grad: Tensor, inputs: Tensor | None, weight: Tensor, routes: Routes
    ) -> tuple[Tensor, Tensor]:
        """The gradients of each choice's input, and of the `weight` if there are `inputs`.

        `grad` and `inputs` have a row for each choice, in `routes.order`.
        """
        grad, stack = self._operand(grad), weight.unflatten(0, (len(routes.ends), -1))
        by_inputs = grad.new_empty(len(grad), stack.shape[2])
        by_stack = grad.new_empty(stack.shape if inputs is not None else (0, 0))
        for expert, span in enumerate(itertools.pairwise([0, *routes.ends.tolist()])):
            own = slice(*span)
            torch.mm(grad[own], self._operand(stack[expert]), out=by_inputs[own])
            if inputs is not None:
                torch.mm(grad[own].T, self._operand(inputs[own]), out=by_stack[expert])
        return by_inputs[routes.order.argsort()], by_stack.flatten(0, 1)

    def _placed(self, weight: Tensor) -> Tensor:
        """The weight as the engine's store gives it to a kernel. The CPU's kernels round it."""
        return weight.to(self._dtype).contiguous() if weight.is_cuda else weight

    def _operand(self, tensor: Tensor) -> Tensor:
        """The backward pass multiplies in the engine's dtype too, where that is faster."""
        is_native = tensor.is_cuda or has_bfloat16_instructions()
        return tensor.to(self._dtype if is_native else torch.float32)


class _GateUp(NamedTuple):
    """The activation is a step of its own, because the backward pass needs the gates."""

    unfused: Callable[[Tensor, Routes], Tensor]
    activate: Layer

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self.activate(self.unfused(x, routes))


def without_weights(routes: Routes) -> Routes:
    """Routes that a derivative may keep, since they hold no part of the autograd graph."""
    return dataclasses.replace(routes, weights=routes.weights.detach())


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()
