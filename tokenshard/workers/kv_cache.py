"""One rank's KV memory. The driver decides which sequence uses which block."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tokenshard.kernels.interface import Heads, Kernels, KVCache
from tokenshard.kernels.transfer import upload


class PagedCache:
    def __init__(
        self,
        kernels: Kernels,
        heads: Sequence[Heads],
        block_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """An empty cache for layers with these `heads`, which must all be alike."""
        (layer_heads,) = set(heads)
        self._shapes = kernels.block_shapes(layer_heads, block_size)
        self._depth, self._block_size = len(heads), block_size
        self._device, self._dtype = device, dtype
        self.block_bytes = len(heads) * sum(map(math.prod, self._shapes)) * dtype.itemsize
        self.resize(0)

    def resize(self, blocks: int) -> None:
        """Drop the contents. Hold this many blocks and, after them, one that padding can use."""
        held = blocks + 1 if blocks else 0
        self._pools = [  # keys and values, each [layers, held, ...]
            torch.empty(self._depth, held, *shape, dtype=self._dtype, device=self._device)
            for shape in self._shapes
        ]
        self.blocks = blocks
        self.layers = [KVCache(k, v, self._block_size) for k, v in zip(*self._pools, strict=True)]

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        if pairs:
            sources, targets = upload(np.transpose(pairs), np.int64, self._device)
            for pool in self._pools:
                pool.index_copy_(1, targets, pool.index_select(1, sources))
