"""The collectives that everything else is built from."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


class Group(Protocol):
    """The ranks of one model. All of them call each collective, in the same order."""

    rank: int
    size: int

    def all_gather(self, block: Tensor) -> Tensor:
        """Every rank's `block`, all of one shape, as [size, *block.shape].

        The result outlives the next all-gather, but the one after that may overwrite it.
        """

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Send the next `send[r]` elements of `flat` to each rank `r`; join what arrives.

        `receive[r]` elements come from rank `r`. Any count may be zero.
        """

    def all_reduce(self, block: Tensor) -> Tensor:
        """The sum of every rank's `block`, which it may overwrite. The order of adding varies."""


@runtime_checkable
class ColumnGroup(Protocol):
    """A group whose gather of columns is a kernel, and so needs no torch call in a recording."""

    def gather_columns(self, x: Tensor, widths: Sequence[int], runs: int) -> Tensor:
        """As `layers.Context.all_gather`."""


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


class Subgroup:
    """The `size` adjacent ranks that this rank is one of.

    Each collective is an all-to-all of the whole group in which other ranks get nothing. So it
    needs no process group of its own, and all subgroups must call it together.
    """

    def __init__(self, whole: Group, size: int) -> None:
        self._whole, self.size, self.rank = whole, size, whole.rank % size
        self.first = whole.rank - self.rank  # in the whole group

    def all_gather(self, block: Tensor) -> Tensor:
        if self.size == self._whole.size:
            return self._whole.all_gather(block)
        counts, copies = [block.numel()] * self.size, block.reshape(-1).repeat(self.size)
        return self.all_to_all(copies, counts, counts).view(self.size, *block.shape)

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        before, after = [0] * self.first, [0] * (self._whole.size - self.first - self.size)
        return self._whole.all_to_all(flat, [*before, *send, *after], [*before, *receive, *after])

    def all_reduce(self, block: Tensor) -> Tensor:
        return self.all_gather(block).sum(0)
