"""Products whose checkpoint rounds their inputs."""

from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import GatedExperts, GroupedLinear, Linear, Routes
from tokenshard.kernels.quantised import QuantisedWeight, Weight
from tokenshard.kernels.rounding import Rounding
from tokenshard.layers.context import Context
from tokenshard.weights.parameters import Roundings, TensorSlice

P = TypeVar("P", Linear, GroupedLinear)


class Rounder:
    """Rounds the first `width` columns of a row, by one rounding or by each expert's."""

    def __init__(
        self, context: Context, roundings: Sequence[Rounding], width: int, as_codes: bool = False
    ) -> None:
        self._kernels, self._scheme, self._width = context.kernels, roundings[0].scheme, width
        self._as_codes = as_codes
        numbers = [[rounding.scale, rounding.zero_point] for rounding in roundings]
        self._scales = torch.tensor(numbers, dtype=torch.float32, device=context.device)

    def __call__(self, x: Tensor, routes: Routes | None = None) -> Tensor:
        return self._kernels.round_inputs(
            x, self._scheme, self._scales, self._width, routes, self._as_codes
        )


def code_scheme(context: Context, weight: Weight, roundings: Sequence[Rounding]) -> Rounding | None:
    """The scheme of the codes that this weight's product takes, or None if it takes floats."""
    if not roundings or not isinstance(weight, QuantisedWeight):
        return None
    return roundings[0].scheme if context.kernels.multiplies_codes(weight, roundings) else None


class _Rounded(Generic[P]):
    def __init__(self, product: P, rounder: Rounder) -> None:
        self._product: P = product
        self._round = rounder

    def fill(self, weight: Weight) -> None:
        self._product.fill(weight)

    def unpack(self) -> Weight:
        return self._product.unpack()


class RoundedLinear(_Rounded[Linear]):
    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._round(x))

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._product.silu_mul(self._round(x))


class RoundedExperts(_Rounded[GroupedLinear]):
    def __init__(self, product: GroupedLinear, rounder: Rounder, by_choice: bool) -> None:
        """Without `by_choice`, all of a row's experts share one rounded copy of it."""
        super().__init__(product, rounder)
        self._by_choice = by_choice

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self._product(self._round(x, routes if self._by_choice else None), routes)

    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        rounded = self._round(x, routes if self._by_choice else None)
        return cast(GatedExperts, self._product).unfused(rounded, routes)


class SideBySide:
    """Projections of one input that cannot share a product, since each rounds it differently."""

    def __init__(self, context: Context, products: Sequence[tuple[slice, Linear]]) -> None:
        """Each product comes with the output columns that it gives."""
        self._kernels, self._products = context.kernels, products

    def __call__(self, x: Tensor) -> Tensor:
        def joined(x: Tensor) -> Tensor:
            return torch.cat([product(x) for _, product in self._products], dim=1)

        return self._kernels.run_torch(joined, x, self._products[-1][0].stop)

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._kernels.activate(self(x), Activation.SILU)

    def fill(self, weight: Weight) -> None:
        for columns, product in self._products:
            product.fill(weight[columns])

    def unpack(self) -> Weight:
        weights = [product.unpack() for _, product in self._products]
        quantised = [weight for weight in weights if isinstance(weight, QuantisedWeight)]
        floats = [weight for weight in weights if isinstance(weight, Tensor)]
        return QuantisedWeight.cat(quantised) if quantised else torch.cat(floats)


def check_split(context: Context, parts: Sequence[TensorSlice], roundings: Roundings) -> None:
    """In fast numerics a rank may see only some columns of a product's input."""
    if context.numerics is not Numerics.FAST or context.group.size == 1:
        return
    for part, rounding in zip(parts, roundings, strict=True):
        if rounding and rounding.needs_other_columns(part.ranges[1], part.shape[1]):
            raise ValueError(
                f"{part.name} scales its inputs by columns that numerics fast gives to different "
                "ranks; use numerics exact"
            )


def check_experts(parts: Sequence[TensorSlice], roundings: Roundings, experts: int) -> None:
    """The experts share one product, in which only each expert's scale may differ."""
    each = len(parts) // experts
    for index, rounding in enumerate(roundings):
        first = index - index % each
        for other, is_alike in (
            (0, (rounding and rounding.scheme) == (roundings[0] and roundings[0].scheme)),
            (first, rounding == roundings[first]),
        ):
            if not is_alike:
                names = f"{parts[other].name} and {parts[index].name}"
                raise ValueError(f"{names} share a product, but round their inputs differently")
