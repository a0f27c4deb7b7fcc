"""Who owns which items of a batch, and the gather that puts their results back in batch order.

Every rank builds the same OwnerPlan from the step's plan, so all agree on every shape without
talking to each other or reading the device.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.collectives.group import Group


class ItemRows(NamedTuple):
    """`rows` rows of an item, from its row `start`."""

    item: int
    start: int
    rows: int


class OwnerPlan:
    def __init__(self, group: Group, owners: Sequence[int], kinds: Sequence[Hashable]) -> None:
        """Item `i` belongs to rank `owners[i]`, which takes the items of one kind together."""
        self._group = group
        by_kind: dict[Hashable, list[int]] = {}
        for item, kind in enumerate(kinds):
            by_kind.setdefault(kind, []).append(item)
        self._shares: list[list[int]] = [[] for _ in range(group.size)]
        for item in itertools.chain.from_iterable(by_kind.values()):
            self._shares[owners[item]].append(item)
        self._is_in_order = len(by_kind) <= 1

    @property
    def mine(self) -> list[int]:
        """This rank's items, in the order that it works through them."""
        return self._shares[self._group.rank]

    def tiles(self, rows: Sequence[int], limit: int) -> Iterator[Sequence[list[ItemRows]]]:
        """Rounds of work that give each rank up to `limit` of its rows, and some ranks none."""
        shares = [_cut(share, rows, limit) for share in self._shares]
        for tile in itertools.zip_longest(*shares):
            yield [pieces or [] for pieces in tile]

    def gather(self, mine: Tensor, sizes: Sequence[int]) -> Tensor:
        """All items in batch order, from each rank's own, laid end to end in the order of `mine`.

        Item `i` has `sizes[i]` elements. Ranks pad to the largest share, for one all-gather.
        """
        if self._group.size == 1:
            return self.reorder(mine, sizes)
        capacity = max(sum(sizes[item] for item in share) for share in self._shares)
        if not capacity:
            return mine
        padded = torch.nn.functional.pad(mine, (0, capacity - len(mine)))
        starts: dict[int, int] = {}
        for rank, share in enumerate(self._shares):
            starts |= offsets(share, sizes, rank * capacity)
        # Even one part is copied, since later gathers may overwrite the group's buffer.
        return torch.cat(_in_batch_order(self._group.all_gather(padded).view(-1), starts, sizes))

    def reorder(self, mine: Tensor, sizes: Sequence[int]) -> Tensor:
        """This rank's items alone, in batch order."""
        if self._is_in_order:
            return mine
        parts = _in_batch_order(mine, offsets(self.mine, sizes), sizes)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def offsets(items: Sequence[int], sizes: Sequence[int], origin: int = 0) -> dict[int, int]:
    """Where each item starts when they are laid end to end."""
    starts = itertools.accumulate((sizes[item] for item in items), initial=origin)
    return dict(zip(items, starts, strict=False))


def _cut(items: Sequence[int], rows: Sequence[int], limit: int) -> Iterator[list[ItemRows]]:
    tile, room = [], limit
    for item in items:
        start = 0
        while start < rows[item]:
            count = min(room, rows[item] - start)
            tile.append(ItemRows(item, start, count))
            start, room = start + count, room - count
            if not room:
                yield tile
                tile, room = [], limit
    if tile:
        yield tile


def _in_batch_order(flat: Tensor, starts: dict[int, int], sizes: Sequence[int]) -> list[Tensor]:
    spans = [[0, 0]]
    for item, start in sorted(starts.items()):
        if start == spans[-1][1]:
            spans[-1][1] += sizes[item]
        elif sizes[item]:
            spans.append([start, start + sizes[item]])
    return [flat[start:stop] for start, stop in spans]
