"""Which blocks of a pool are in use, and which hold a prefix that is worth caching."""

import array
import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def root_hash(salt: str | None, lora: str | int | None = None) -> bytes:
    return hashlib.sha256(repr((salt, lora)).encode(errors="backslashreplace")).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of `tokens` together with all that came before them."""
    return hashlib.sha256(parent + array.array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._references: Counter[int] = Counter()
        # A free block is taken from the first of these that has one. Reusing the latest released
        # before any untouched keeps a lightly loaded engine in little memory.
        self._released: list[int] = []
        self._untouched = 0  # the blocks from here to `size` have never been used
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self.cached: dict[bytes, int] = {}  # the prefix cache: a block for each hash
        self._hashes: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.size - self.used

    def is_free(self, block: int) -> bool:
        return block not in self._references

    def allocate(self, count: int) -> list[int]:
        """Blocks to write to. There must be `count` free."""
        blocks = [self._take() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix is of use without its tail, so the tail is evicted first.
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hashes:
                    self._evictable[block] = None
                else:
                    self._released.append(block)

    def touch(self, block: int) -> None:
        """A cached block has just been read, so it is the last that should be evicted."""
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Offer a full block for reuse."""
        if block_hash not in self.cached and block not in self._hashes:
            self.cached[block_hash], self._hashes[block] = block, block_hash

    def evict(self, hashes: Iterable[bytes]) -> None:
        """Take these out of the prefix cache. Sequences that hold their blocks keep them."""
        for block_hash in hashes:
            if (block := self.cached.pop(block_hash, None)) is not None:
                del self._hashes[block]
                if block in self._evictable:
                    del self._evictable[block]
                    self._released.append(block)

    def _take(self) -> int:
        if not self._released:
            if self._untouched < self.size:
                self._untouched += 1
                return self._untouched - 1
            self.evict([self._hashes[next(iter(self._evictable))]])
        return self._released.pop()
