"""The routes of cached blocks, so that a prompt from the prefix cache can still report them.

They are kept on the driver, apart from the KV cache: a sliding window lets go of blocks whose
routes are still wanted.
"""

from collections import OrderedDict
from collections.abc import Sequence

from tokenshard.driver.requests.routed_experts import ComputedRoutes
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.step import Step
from tokenshard.utils import cdiv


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


def deliver_routes(step: Step, routes: memoryview) -> None:
    """Hand each sequence its rows of the forward pass. Call this before its tokens are taken.

    One that has left gets them too, since its forks may still be running.
    """
    by_slot = {running.slot: running for running in step.scheduled}
    row_bytes, end = len(routes) // step.rows, 0
    for chunk in step.plan.chunks:
        running, start, end = by_slot[chunk.slot], end, end + chunk.rows * row_bytes
        assert running.routes is not None
        # Rows for tokens that the workers were given are never in doubt.
        confirmed = max(running.known, running.sequence.length - 1)
        running.routes.append(routes[start:end], confirmed)
