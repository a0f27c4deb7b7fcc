"""The term that a LoRA adapter adds to a product: `y + (B @ (A @ x)) * scale`.

A and B are rounded to the model's dtype and sums are float32. `A @ x` is rounded as any product's
input is, and the scale is never folded into B. A row's bits depend on its own adapter alone, and
not on the slot, the number of slots or their rank. So a trainer with one adapter gets them by

    low_rank = kernels.prepare_low_rank(shape, 1, rank, dtype, device)
    low_rank.fill(0, [Factors(a[None], b[None], scale)])
    zeros = torch.zeros(len(x), dtype=torch.int64, device=device)
    y = low_rank(y, x, kernels.group_by_adapter(zeros, zeros[:1].int(), 1))
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tokenshard.kernels.interface import Routes


class Product(enum.Enum):
    """The kind of product that a term is added to. A row makes `k` choices of its matrices.

    `y` holds part after part, and within a part choice after choice.
    """

    LINEAR = enum.auto()  # One matrix, from [rows, inputs].
    EMBEDDING = enum.auto()  # One matrix, from token ids [rows], which pick columns of A.
    HEADS = enum.auto()  # Choice `i` is matrix `i`, from [rows, k * inputs].
    EXPERTS_UP = enum.auto()  # The routes choose, from [rows, inputs].
    EXPERTS_DOWN = enum.auto()  # From [rows, k * inputs] to the choices' weighted sum.


@dataclass(frozen=True, slots=True)
class LowRankShape:
    product: Product
    inputs: int
    widths: tuple[int, ...]  # the output columns of each part, such as q, k and v
    matrices: int = 1  # how many experts or heads there are

    @property
    def choices_share_input(self) -> bool:
        return self.product is Product.EXPERTS_UP


class Factors(NamedTuple):
    """One adapter's weights for one part."""

    a: Tensor  # [matrices, rank, inputs]
    b: Tensor  # [matrices, width, rank]
    scale: float


@dataclass(frozen=True, slots=True)
class AdapterGroups:
    """The rows' choices, grouped by adapter slot and then by matrix, as `Routes` groups them."""

    order: Tensor  # int32 [rows * k]
    ends: Tensor  # int32 [slots * matrices or more]
    k: int
    weights: Tensor | None  # the routes' own


class LowRank(Protocol):
    """Slots for adapters' weights of one product. They start empty, and never move."""

    def fill(self, slot: int, parts: Sequence[Factors | None]) -> None:
        """Overwrite a slot. The adapter leaves alone the columns of a part that is None."""

    def __call__(self, y: Tensor, x: Tensor, groups: AdapterGroups) -> Tensor:
        """`y` plus each row's term. Consumes `y`. `x` may be blocks, as for the product itself."""


class LoRAKernels(Protocol):
    def prepare_low_rank(
        self, shape: LowRankShape, slots: int, rank: int, dtype: torch.dtype, device: torch.device
    ) -> LowRank:
        """Room for `slots` adapters of up to this rank, in a model of `dtype`."""

    def group_by_adapter(
        self,
        sequences: Tensor,
        adapters: Tensor,
        slots: int,
        matrices: int = 1,
        routes: "Routes | None" = None,
    ) -> AdapterGroups:
        """Row `r` has the adapter in slot `adapters[sequences[r]]`, or none if that is -1.

        `sequences` is int64 and `adapters` int32. Without `routes`, a row chooses every matrix.
        """
