"""The experts that running sequences and cached blocks were routed to.

A route is one position's [layers, k] expert ids. Those of cached blocks are kept so that a prompt
from the prefix cache can still report them. They are kept apart from the KV cache, because a
sliding window lets go of blocks whose routes are still wanted.
"""

from collections import OrderedDict
from collections.abc import Sequence

from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import cdiv


class ComputedRoutes:
    """The routes behind a running sequence's present state, from position 0 on."""

    def __init__(self, row_bytes: int, cached: bytes, offered: int) -> None:
        self._row_bytes, self._rows = row_bytes, bytearray(cached)
        self.offered = offered  # The prefix cache has been given this many leading blocks.
        self._parent: ComputedRoutes | None = None  # It holds the positions before `_first`.
        self._first = 0
        self._prompts: dict[tuple[int, int], bytes] = {}

    def fork(self, length: int) -> "ComputedRoutes":
        """Routes that go on from the first `length` of these, which may be yet to arrive."""
        child = ComputedRoutes(self._row_bytes, b"", self.offered)
        child._parent, child._first = self, length
        return child

    def append(self, rows: memoryview, confirmed: int) -> None:
        """Drop the rows from position `confirmed` on, which rejected drafts left, and add these."""
        del self._rows[(confirmed - self._first) * self._row_bytes :]
        self._rows += rows

    def read(self, start: int, end: int) -> bytes:
        inherited = self._parent.read(start, min(end, self._first)) if self._parent else b""
        low, high = (max(0, at - self._first) * self._row_bytes for at in (start, end))
        return inherited + self._rows[low:high]

    def read_prompt(self, start: int, end: int) -> bytes:
        """Like `read`, but all the forks of a prompt get the same copy."""
        if self._parent:
            return self._parent.read_prompt(start, end)
        if (start, end) not in self._prompts:
            self._prompts[start, end] = self.read(start, end)
        return self._prompts[start, end]


class RouteCache:
    """A block is reused only if its routes are here, so losing them only costs a prefill."""

    def __init__(self, setup: WorkerSetup, num_blocks: int) -> None:
        assert setup.spec.routing is not None
        self._row_bytes, self._block_size = setup.spec.routing.row_bytes, setup.config.block_size
        # Routes are small beside keys and values, so there is room for them to outlive those.
        self._capacity = 2 * num_blocks + cdiv(setup.max_model_len, self._block_size)
        self._blocks: OrderedDict[bytes, bytes] = OrderedDict()  # by hash, oldest first

    def match(self, hashes: list[bytes]) -> list[bytes]:
        """The longest prefix of these block hashes whose routes are known."""
        missing = (i for i, block_hash in enumerate(hashes) if block_hash not in self._blocks)
        return hashes[: next(missing, len(hashes))]

    def start(self, prefix: Sequence[bytes]) -> ComputedRoutes:
        """The routes of a sequence that starts from a prefix which `match` found."""
        self.touch(prefix)
        cached = b"".join(self._blocks[block_hash] for block_hash in prefix)
        return ComputedRoutes(self._row_bytes, cached, offered=len(prefix))

    def confirm(self, routes: ComputedRoutes, tokens: int, hashes: Sequence[bytes]) -> None:
        """The first `tokens` routes are computed for good. Keep the blocks that have `hashes`."""
        size = self._block_size
        for block in range(routes.offered, min(len(hashes), tokens // size)):
            self._blocks[hashes[block]] = routes.read(block * size, (block + 1) * size)
            routes.offered = block + 1
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def touch(self, hashes: Sequence[bytes]) -> None:
        """Mark a prefix as used. As in the KV cache, its tail will be evicted first."""
        for block_hash in reversed(hashes):
            if block_hash in self._blocks:
                self._blocks.move_to_end(block_hash)

    def clear(self) -> None:
        self._blocks.clear()
