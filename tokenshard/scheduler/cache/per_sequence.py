"""The bookkeeping of one kind of recurrent state: an entry for each slot, and cached snapshots.

Such a state cannot be cut back to an earlier token, and is far too large to keep for every block.
So a prefill stops at a block boundary or two that later requests are likely to share, and its state
there is copied into the prefix cache. Snapshots fill the entries that no sequence needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenshard.protocol.plan import BlockCopy, BlockGrant, StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.cache.block_pool import BlockPool
from tokenshard.scheduler.cache.interface import Start


@dataclass(slots=True)
class _Slot:
    entry: int
    stops: list[int] = field(default_factory=list)  # token counts at which to take snapshots
    snapshots: dict[int, int] = field(default_factory=dict)  # entries that await confirmation


class PerSequenceState:
    def __init__(self, name: str, size: int, setup: WorkerSetup) -> None:
        self._name, self._block_size = name, setup.config.block_size
        self._caching = setup.config.enable_prefix_caching
        self.pool, self.max_tokens = BlockPool(size), setup.max_model_len
        self._slots: dict[int, _Slot] = {}

    def match(self, hashes: Sequence[bytes]) -> int:
        counts = range(len(hashes), 0, -1)
        return next((count for count in counts if hashes[count - 1] in self.pool.cached), 0)

    def can_start(self, start: Start) -> bool:
        return self.pool.free > 0

    def start(self, plan: StepPlan, slot: int, start: Start) -> None:
        snapshot = self.pool.cached[start.prefix[-1]] if start.prefix else None
        if snapshot is not None:
            self.pool.touch(snapshot)
        own = self._grant(plan, slot)
        if snapshot is not None:
            plan.restores.append(BlockCopy(self._name, snapshot, own.entry))
        if self._caching:
            # One stop is where this prompt leaves an earlier one, as after a system prompt. The
            # other is near its end, for the same prompt again and for a conversation's next turn.
            blocks = {start.shared_blocks, (start.tokens - 1) // self._block_size}
            own.stops = [n * self._block_size for n in sorted(blocks) if n > len(start.prefix)]

    def chunk_end(self, slot: int, start: int, tokens: int) -> int:
        return next((stop for stop in self._slots[slot].stops if stop > start), tokens)

    def can_reserve(self, slot: int, tokens: int) -> bool:
        return True

    def reserve(self, plan: StepPlan, slot: int, tokens: int) -> None:
        own = self._slots[slot]
        if tokens in own.stops and self.pool.free:
            [own.snapshots[tokens]] = self.pool.allocate(1)
            plan.copies.append(BlockCopy(self._name, own.entry, own.snapshots[tokens]))

    def reserved(self, slot: int) -> int:
        return self.max_tokens

    def can_fork(self, tokens: int) -> bool:
        return self.pool.free > 0

    def fork(self, plan: StepPlan, parent: int, slot: int, tokens: int) -> None:
        entry = self._grant(plan, slot).entry
        plan.copies.append(BlockCopy(self._name, self._slots[parent].entry, entry))

    def confirm(self, slot: int, tokens: int, hashes: Sequence[bytes]) -> int:
        if (snapshot := self._slots[slot].snapshots.pop(tokens, None)) is not None:
            if hashes:
                self.pool.cache(snapshot, hashes[tokens // self._block_size - 1])
            self.pool.release([snapshot])
        return (tokens // self._block_size + 1) * self._block_size

    def release(self, slot: int) -> None:
        own = self._slots.pop(slot)
        self.pool.release([own.entry, *own.snapshots.values()])

    def _grant(self, plan: StepPlan, slot: int) -> _Slot:
        entries = self.pool.allocate(1)
        plan.grants.append(BlockGrant(self._name, slot, 0, entries))
        self._slots[slot] = _Slot(entries[0])
        return self._slots[slot]
