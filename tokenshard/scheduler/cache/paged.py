"""The bookkeeping of one kind of paged state: each slot's blocks, with or without a window."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenshard.protocol.plan import BlockCopy, BlockGrant, StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import Paged
from tokenshard.scheduler.cache.block_pool import BlockPool
from tokenshard.scheduler.cache.interface import Start
from tokenshard.utils import cdiv


@dataclass(slots=True)
class _BlockTable:
    first: int  # the entries before this one have left the window
    blocks: list[int] = field(default_factory=list)  # of the entries from `first` on
    offered: int = 0  # the entries before this one have been offered to the prefix cache

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class PagedState:
    def __init__(self, name: str, spec: Paged, size: int, setup: WorkerSetup) -> None:
        self._name, self._window, self._block_size = name, spec.window, setup.config.block_size
        self._lookahead, self._max_length = spec.lookahead, setup.max_reserved_len
        if self._window and spec.lookahead:
            self._window += 1  # A drafter runs the last computed token again.
        self._step_tokens = setup.config.max_num_batched_tokens
        self.pool = BlockPool(size)
        self._tables: dict[int, _BlockTable] = {}  # by slot
        # A sequence of any length fits if the pool holds its window and two steps in flight.
        self._capacity = size * self._block_size - spec.lookahead
        usable = max(0, self._capacity - spec.overrun)
        spare = usable - self._block_size - (self._window or sys.maxsize) + 1
        self._sliding_chunk = spare // 2
        slides = self._sliding_chunk >= setup.decode_rows
        self.max_tokens = setup.max_model_len if slides else usable

    def match(self, hashes: Sequence[bytes]) -> int:
        """Only the blocks that the next token would read must be cached."""
        best = present_from = 0
        for count, block_hash in enumerate(hashes, 1):
            if block_hash not in self.pool.cached:
                if not self._window:
                    break
                present_from = count
            if present_from <= self._first_entry(count * self._block_size):
                best = count
        return best

    def can_start(self, start: Start) -> bool:
        prefix, _, tokens = start
        revived = sum(map(self.pool.is_free, self._prefix_blocks(prefix)))
        return revived + self._first_allocation(prefix, tokens) <= self.pool.free

    def start(self, plan: StepPlan, slot: int, start: Start) -> None:
        prefix, _, tokens = start
        shared = self._prefix_blocks(prefix)
        self.pool.share(shared)
        self._tables[slot] = _BlockTable(len(prefix) - len(shared), offered=len(prefix))
        self._grant(plan, slot, shared + self.pool.allocate(self._first_allocation(prefix, tokens)))

    def chunk_end(self, slot: int, start: int, tokens: int) -> int:
        return min(tokens, start + self._max_chunk(tokens))

    def can_reserve(self, slot: int, tokens: int) -> bool:
        return self._missing(slot, tokens) <= self.pool.free

    def reserve(self, plan: StepPlan, slot: int, tokens: int) -> None:
        if (missing := self._missing(slot, tokens)) > 0:
            self._grant(plan, slot, self.pool.allocate(missing))

    def reserved(self, slot: int) -> int:
        return self._tables[slot].end * self._block_size - self._lookahead

    def can_fork(self, tokens: int) -> bool:
        return self._entries(tokens) - tokens // self._block_size <= self.pool.free

    def fork(self, plan: StepPlan, parent: int, slot: int, tokens: int) -> None:
        """Full blocks are shared. Each sequence goes on writing the last, so that is copied."""
        source, first = self._tables[parent], self._first_entry(tokens)
        full, partial = divmod(tokens, self._block_size)
        blocks = source.blocks[first - source.first : full - source.first]
        self.pool.share(blocks)
        own = self.pool.allocate(self._entries(tokens) - full)
        if partial:
            plan.copies.append(BlockCopy(self._name, source.blocks[full - source.first], own[0]))
        self._tables[slot] = _BlockTable(first, offered=max(first, source.offered))
        self._grant(plan, slot, blocks + own)

    def confirm(self, slot: int, tokens: int, hashes: Sequence[bytes]) -> int:
        table = self._tables[slot]
        for entry in range(table.offered, min(len(hashes), tokens // self._block_size)):
            self.pool.cache(table.blocks[entry - table.first], hashes[entry])
            table.offered = entry + 1
        if (behind := self._first_entry(tokens) - table.first) > 0:
            self.pool.release(table.blocks[:behind])
            del table.blocks[:behind]
            table.first += behind
        block_is_full = (tokens // self._block_size + 1) * self._block_size
        if not self._window:
            return block_is_full
        return min(block_is_full, (table.first + 1) * self._block_size + self._window - 1)

    def release(self, slot: int) -> None:
        self.pool.release(self._tables.pop(slot).blocks)

    def _max_chunk(self, tokens: int) -> int:
        if tokens <= self._capacity:
            return self._step_tokens
        return min(self._step_tokens, self._sliding_chunk)

    def _entries(self, tokens: int) -> int:
        """The length of the block table of a sequence that has computed this many tokens."""
        return cdiv(min(tokens + self._lookahead, self._max_length), self._block_size)

    def _first_entry(self, position: int) -> int:
        """The first entry of the block table that the token at `position` reads."""
        return max(0, position + 1 - self._window) // self._block_size if self._window else 0

    def _prefix_blocks(self, prefix: Sequence[bytes]) -> list[int]:
        first = self._first_entry(len(prefix) * self._block_size)
        return [self.pool.cached[block_hash] for block_hash in prefix[first:]]

    def _first_allocation(self, prefix: Sequence[bytes], tokens: int) -> int:
        """A whole prompt gets its blocks at once. With a window, only its first chunk does."""
        if self._window:
            tokens = min(tokens, len(prefix) * self._block_size + self._max_chunk(tokens))
        return self._entries(tokens) - len(prefix)

    def _missing(self, slot: int, tokens: int) -> int:
        return self._entries(tokens) - self._tables[slot].end

    def _grant(self, plan: StepPlan, slot: int, blocks: list[int]) -> None:
        table = self._tables[slot]
        plan.grants.append(BlockGrant(self._name, slot, table.end, blocks))
        table.blocks += blocks
