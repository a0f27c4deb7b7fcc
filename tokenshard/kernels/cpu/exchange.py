"""A barrier and an all-gather between processes that share memory. The all-gather can be recorded.

In each round of an exchange, every rank writes to its own slot, waits at the barrier, and reads the
others' slots. Rounds alternate between two sets of slots, so one barrier a round is enough: a rank
returns to a set only after a later barrier, which no rank reaches while it still reads that set.

Each channel has slots and a barrier of its own, so a rank's threads exchange different rows without
waiting for each other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu.bfloat16 import to_words
from tokenshard.kernels.cpu.jit import helper, serial, share
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.waiting import LINE_WORDS, back_off, increment, read


class Channels(NamedTuple):
    """One rank's view of the memory that the ranks share."""

    slots: np.ndarray  # float32 [channels, 2, ranks, words]
    arrivals: np.ndarray  # int64 [channels, ranks, LINE_WORDS]: the first word counts barriers
    is_broken: np.ndarray  # int64 [1]: Once a rank has given up, no barrier holds any more.
    rank: int
    patience: int  # microseconds that a rank waits at one barrier


def gather_columns(channels: Channels, x: Tensor, widths: Sequence[int], runs: int) -> Tensor:
    """From [rows, runs * widths[rank]] on each rank to [rows, runs * sum(widths)] on all."""
    rows, width = len(x), sum(widths)
    out = activations(rows, runs * width)
    joined = out.numpy().reshape(rows * runs, width)
    mine = x.numpy().reshape(rows * runs, widths[channels.rank])
    launch(_gather_columns, rows, joined, mine, runs, np.cumsum([0, *widths]), *channels)
    return out


@serial
def barrier(arrivals: np.ndarray, is_broken: np.ndarray, rank: int, patience: int) -> None:
    """Wait for all ranks on the channel whose `arrivals` are given."""
    _barrier(arrivals, is_broken, rank, patience)


@helper
def _barrier(arrivals: np.ndarray, is_broken: np.ndarray, rank: int, patience: int) -> None:
    count, turn, slept = increment(arrivals, rank * LINE_WORDS) + 1, 0, 0
    for peer in range(len(arrivals)):
        while read(arrivals, peer * LINE_WORDS) < count and not read(is_broken, 0):
            slept += back_off(turn)
            turn += 1
            if slept > patience:
                increment(is_broken, 0)


@helper
def _gather_columns(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    runs: int,
    starts: np.ndarray,  # of each rank's columns, and then their end
    slots: np.ndarray,
    arrivals: np.ndarray,
    is_broken: np.ndarray,
    rank: int,
    patience: int,
) -> None:
    ranks, widest = len(starts) - 1, 1
    for peer in range(ranks):
        widest = max(widest, starts[peer + 1] - starts[peer])
    # A round carries as many rows as fit in a slot, or else a piece of one row.
    piece = min(widest, slots.shape[3])
    height = slots.shape[3] // piece
    # Every rank takes its channels in rising order, so ranks may differ in their thread counts.
    for channel in share(len(slots), part, parts):
        own = share(rows * runs, channel, len(slots))
        for top in range(own.start, own.stop, height):
            count = min(height, own.stop - top)
            for left in range(0, widest, piece):
                current = slots[channel, arrivals[channel, rank, 0] % 2]
                for row in range(count):
                    mine = x[top + row][left : left + piece]
                    to_words(current[rank][row * piece :][: len(mine)], mine)
                _barrier(arrivals[channel], is_broken, rank, patience)
                for row in range(count):
                    for peer in range(ranks):
                        theirs = out[top + row][starts[peer] : starts[peer + 1]][left:][:piece]
                        to_words(theirs, current[peer][row * piece :][: len(theirs)])
