"""The collectives that everything else is built from."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Group(Protocol):
    """The ranks of one model. All of them call each collective, in the same order."""

    rank: int
    size: int

    def all_gather(self, block: Tensor) -> Tensor:
        """Every rank's `block`, all of one shape, as [size, *block.shape]."""

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send the next `send[r]` elements of `flat` to each rank `r`; join what arrives.

        `receive[r]` elements come from rank `r`. Any count may be zero.
        """

    def all_reduce(self, block: Tensor) -> Tensor:
        """The sum of every rank's `block`, which it may overwrite. The order of adding varies."""


class SoloGroup:
    """A group of one rank, which needs no process group."""

    rank = 0
    size = 1

    def all_gather(self, block: Tensor) -> Tensor:
        return block.unsqueeze(0)

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return flat

    def all_reduce(self, block: Tensor) -> Tensor:
        return block
