"""All the state that a rank's layers keep for sequences, as the plans direct it."""

import bisect
from collections.abc import Sequence

import numpy as np
import torch

from tokenshard.kernels.transfer import upload
from tokenshard.layers.state import StatePool
from tokenshard.protocol.plan import BlockCopy, BlockGrant
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import pool_sizes


class States:
    def __init__(self, setup: WorkerSetup, device: torch.device) -> None:
        self._config, self._device = setup.config, device
        self._specs = specs = setup.states
        sizes = setup.config.max_num_seqs, setup.max_reserved_len, setup.config.block_size
        self.pools = {name: StatePool(spec, *sizes, device) for name, spec in specs.items()}
        self.num_blocks = 0

    def bytes_for(self, num_blocks: int) -> int:
        sizes = self._sizes(num_blocks)
        return sum(sizes[name] * pool.block_bytes for name, pool in self.pools.items())

    def blocks_within(self, memory: int) -> int:
        """The largest `num_blocks` that fits in this many bytes."""
        return bisect.bisect_right(range(1, memory), memory, key=self.bytes_for)

    def resize(self, num_blocks: int) -> None:
        """Drop the contents, and hold this many blocks. If memory runs out, hold none."""
        try:
            for name, size in self._sizes(num_blocks).items():
                self.pools[name].resize(size)
        except RuntimeError:
            self.resize(0)
            raise
        self.num_blocks = num_blocks

    def grant(self, grants: Sequence[BlockGrant]) -> None:
        for name, pool in self.pools.items():
            granted = [
                (grant.slot, entry, block)
                for grant in grants
                if grant.pool == name
                for entry, block in enumerate(grant.blocks, grant.start)
            ]
            if granted:
                flat = upload(np.transpose(granted).ravel(), np.int64, self._device)
                slots, entries, blocks = flat.view(3, -1)
                # A view of each number's low half saves the launch that would narrow it.
                pool.block_tables[slots, entries] = blocks.view(torch.int32)[::2]

    def copy(self, copies: Sequence[BlockCopy]) -> None:
        for name, pool in self.pools.items():
            if pairs := [(copy.source, copy.target) for copy in copies if copy.pool == name]:
                pool.copy(pairs)

    def _sizes(self, num_blocks: int) -> dict[str, int]:
        return pool_sizes(self._specs, num_blocks, self._config)
