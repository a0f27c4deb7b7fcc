"""Memory for the kernels' weights and outputs, in huge pages where the system grants them.

A step reads every weight once, and with small pages it would wait for the page table every 4 KiB.
Unlike torch, NumPy asks for huge pages, but only for an array of 4 MiB or more. So smaller arrays
are cut from large ones, one after another, which also lays weights out in the order of their use.
"""

import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_LINE = 64  # bytes
_LARGE = 4 << 20
_ARENA = 8 * _LARGE


class _Arena(threading.local):
    """The array that is being cut up. It is freed with the last of its pieces."""

    block: Callable[[], np.ndarray | None] = staticmethod(lambda: None)
    used = 0


_arena = _Arena()


def floats(count: int) -> np.ndarray:
    """float32 [count], starting on a cache line.

    A small array keeps its whole arena alive, so ask only for arrays that live long.
    """
    size = 4 * count + _LINE
    if size >= _LARGE:
        piece = np.empty(size, np.uint8)
    else:
        if (block := _arena.block()) is None or _arena.used + size > _ARENA:
            block = np.empty(_ARENA, np.uint8)
            _arena.block, _arena.used = weakref.ref(block), 0
        piece = block[_arena.used : _arena.used + size]
        _arena.used += size
    return piece[-piece.ctypes.data % _LINE :][: 4 * count].view(np.float32)


def empty(rows: int, width: int) -> Tensor:
    """float32 [rows, width]. Faulting a large one in by small pages is slower than using it."""
    if 4 * rows * width < _LARGE:
        return torch.empty(rows, width, dtype=torch.float32)
    return torch.from_numpy(floats(rows * width).reshape(rows, width))
