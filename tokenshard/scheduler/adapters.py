"""Which LoRA adapter each of the workers' slots holds. A sequence starts once its own has one."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from tokenshard.scheduler.sequence import Sequence

# Once an adapter has been passed over this often, one slot is left to run empty for it.
PATIENCE = 64


class AdapterTable:
    def __init__(self, slots: int) -> None:
        # Each slot with its adapter's digest. Those that nobody uses stand longest unused first.
        self._digests: OrderedDict[int, str | None] = OrderedDict.fromkeys(range(slots))
        self._slots: dict[str, int] = {}
        self._users: Counter[int] = Counter()
        self._passed_over: dict[str, int] = {}

    def has_room(self, digest: str | None) -> bool:
        return digest is None or digest in self._slots or len(self._users) < len(self._digests)

    def startable(self, waiting: Iterable[Sequence], most: int) -> list[Sequence]:
        """The first `most` sequences whose adapters have room, and that starve none before them."""
        passed_over: dict[str, int] = {}
        found = list(itertools.islice(self._with_room(waiting, passed_over), most))
        self._passed_over = passed_over
        return found

    def acquire(self, digest: str) -> int:
        """The adapter's slot, which `has_room` must have promised."""
        if (slot := self._slots.get(digest)) is None:
            slot = next(slot for slot in self._digests if slot not in self._users)
            self._slots.pop(self._digests[slot] or "", None)
            self._slots[digest], self._digests[slot] = slot, digest
        self._users[slot] += 1
        return slot

    def release(self, digest: str) -> None:
        slot = self._slots[digest]
        self._users[slot] -= 1
        if not self._users[slot]:
            del self._users[slot]
            self._digests.move_to_end(slot)

    def _with_room(
        self, waiting: Iterable[Sequence], passed_over: dict[str, int]
    ) -> Iterator[Sequence]:
        closed = None
        for sequence in waiting:
            digest = sequence.group.lora_digest
            if digest is None or (digest != closed and self.has_room(digest)):
                yield sequence
            elif digest != closed and digest not in passed_over:
                passed_over[digest] = self._passed_over.get(digest, 0) + 1
                if passed_over[digest] > PATIENCE:
                    _, least_used = min((users, slot) for slot, users in self._users.items())
                    closed = self._digests[least_used]
