"""Groups of adjacent ranks within a larger group, as context parallelism uses them."""

from collections.abc import Sequence

from torch import Tensor

from tokenshard.collectives.group import Group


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
