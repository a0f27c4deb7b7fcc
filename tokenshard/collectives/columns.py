"""Matrices whose columns are split over the ranks, evenly or not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenshard.collectives.group import Group


def split(total: int, ranks: int) -> list[int]:
    """Each rank's share of `total`. Earlier ranks take the remainder."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def span(widths: Sequence[int], rank: int) -> slice:
    start = sum(widths[:rank])
    return slice(start, start + widths[rank])


def gather_columns(group: Group, mine: Tensor, widths: Sequence[int]) -> Tensor:
    """From [rows, widths[rank]] on each rank to [rows, sum(widths)] on all of them."""
    if group.size == 1:
        return mine
    if padding := max(widths) - mine.shape[1]:
        mine = torch.nn.functional.pad(mine, (0, padding))
    blocks = group.all_gather(mine)
    return torch.cat([block[:, :width] for block, width in zip(blocks, widths, strict=True)], dim=1)


def scatter_columns(group: Group, whole: Tensor, widths: Sequence[int]) -> Tensor:
    """From each rank's own [rows, sum(widths)] to this rank's columns of all, side by side."""
    rows, width = len(whole), widths[group.rank]
    flat = torch.cat([columns.flatten() for columns in whole.split(list(widths), dim=1)])
    arrived = group.all_to_all(flat, [rows * each for each in widths], [rows * width] * group.size)
    return arrived.view(group.size, rows, width).transpose(0, 1).flatten(1).contiguous()


def exchange_rows(
    group: Group, mine: Tensor, widths: Sequence[int], counts: Sequence[int]
) -> Tensor:
    """From some columns of all rows to all columns of some rows.

    `mine` is [sum(counts), widths[rank]]: first the rows that rank 0 owns, then rank 1's, and so
    on. The result is [counts[rank], sum(widths)].
    """
    if group.size == 1:
        return mine
    rows = counts[group.rank]
    send = [count * widths[group.rank] for count in counts]
    receive = [rows * width for width in widths]
    blocks = group.all_to_all(mine.view(-1), send, receive).split(receive)
    return torch.cat([b.view(rows, width) for b, width in zip(blocks, widths, strict=True)], dim=1)


def to_owners(
    group: Group, mine: Tensor, widths: Sequence[int], counts: Sequence[int] | None
) -> Tensor:
    """Whole rows: this rank's own, as in `exchange_rows`, or all rows if `counts` is None."""
    if counts is None:
        return gather_columns(group, mine, widths)
    return exchange_rows(group, mine, widths, counts)
