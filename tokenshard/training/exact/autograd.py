"""Joins a kernel, which gives a value, with a formula, which gives that value's derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Callable[..., Sequence[Tensor | None]]
"""From the output's gradient, which inputs need one, and the saved tensors, to the inputs'."""


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Tensor], gradients: Gradients, saves: bool, *inputs: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.save_for_backward(*inputs if saves else ())
        # A kernel may return a view of its own buffer, which autograd would not let anyone edit.
        return kernel(*(x.detach() for x in inputs)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            found = ctx.gradients(grad, ctx.needs_input_grad[3:], *ctx.saved_tensors)
        return None, None, None, *found


def with_gradients(kernel: Callable[..., Tensor], gradients: Gradients, *inputs: Tensor) -> Tensor:
    """`kernel(*inputs)`, with a derivative that is written out.

    `gradients` must not refer to activations itself, or checkpointing could not free them.
    """
    return _Operation.apply(kernel, gradients, True, *inputs)


def as_sum(value: Tensor, *terms: tuple[float, Tensor]) -> Tensor:
    """Marks `value` as the rounded sum of each factor times its tensor. Nothing is saved."""
    factors, inputs = zip(*terms, strict=True)

    def gradients(grad: Tensor, needed: Sequence[bool]) -> list[Tensor]:
        return [grad if factor == 1 else grad * factor for factor in factors]

    return _Operation.apply(lambda *_: value, gradients, False, *inputs)


def with_formula(
    kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *args: Any, **options: Any
) -> Tensor:
    """The kernel's value, with the derivative that `formula` has at the very same arguments.

    Tensors may lie inside tuples and dataclasses. Only those are saved, and the formula runs in
    the backward pass, in float32.
    """
    inputs: list[Tensor] = []

    def take_out(tensor: Tensor) -> Tensor | _Slot:
        if not tensor.is_floating_point() or not tensor.requires_grad:
            return tensor
        inputs.append(tensor)
        return _Slot(len(inputs) - 1)

    template = replace_all((args, options), Tensor, take_out)

    def arguments(tensors: Sequence[Tensor]) -> Any:
        return replace_all(template, _Slot, lambda slot: tensors[slot.index])

    def value(*tensors: Tensor) -> Tensor:
        args, options = arguments([tensor.contiguous() for tensor in tensors])
        return kernel(*args, **options)

    def widened(*tensors: Tensor) -> Tensor:
        args, options = arguments([tensor.float() for tensor in tensors])
        return formula(*args, **options)

    def gradients(grad: Tensor, needed: Sequence[bool], *saved: Tensor) -> list[Tensor | None]:
        return traced(widened, saved, needed)[1](grad)

    return with_gradients(value, gradients, *inputs)


def with_term(value: Tensor, base: Tensor, formula: Callable[..., Tensor], *args: Any) -> Tensor:
    """Marks a kernel's `value` as `base + formula(*args)`, without saving `base`."""
    value = value.detach()
    return as_sum(value, (1, base), (1, with_formula(lambda *_: value, formula, *args)))


def traced(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    """The function's value, and a map from that value's gradient to those of the `needed`."""
    leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(inputs, needed, strict=True)]
    with torch.enable_grad():
        value = function(*leaves)

    def pull_back(grad: Tensor) -> list[Tensor | None]:
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not wanted:
            return [None] * len(leaves)
        found = iter(torch.autograd.grad(value, wanted, grad.to(value.dtype), allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    return value.detach(), pull_back


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index


def replace_all(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value`, with `change` applied to each object of this kind, however deep it lies."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: replace_all(item, kind, change) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [replace_all(item, kind, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        changed = replace_all(fields, kind, change)
        if any(changed[name] is not old for name, old in fields.items()):
            return dataclasses.replace(value, **changed)
    return value
