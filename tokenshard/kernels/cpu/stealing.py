"""Deals an operation's items to its parts, so that none waits long for a slower core.

A part takes its own even share in order, which keeps its reads in one stream, and then what is left
of the others' shares. No result depends on which part takes an item.
"""

import numpy as np

from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.waiting import LINE_WORDS, increment, read


def cursors() -> np.ndarray:
    """The operand that `take` needs: a count of items for each part, and then one of parts."""
    return np.zeros((threads() + 1, LINE_WORDS), np.int64)


@helper
def take(cursors: np.ndarray, items: int, part: int) -> int:
    """The part's next item, or -1. Every part must go on until it gets -1, and then stop."""
    parts = len(cursors) - 1
    for turn in range(parts):
        owner = (part + turn) % parts
        own, place = share(items, owner, parts), owner * LINE_WORDS
        if read(cursors, place) >= len(own):
            continue
        item = own.start + increment(cursors, place)
        if item < own.stop:
            return item
    if increment(cursors, parts * LINE_WORDS) == parts - 1:  # The last part resets them.
        for owner in range(parts + 1):
            cursors[owner, 0] = 0
    return -1
