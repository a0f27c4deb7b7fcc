"""The experts that a sequence's tokens passed through. A row is one position's [layers, k] ids."""

from collections.abc import Callable

import msgspec
import numpy as np

from tokenshard.protocol.model import Routing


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


class NewRoutes(msgspec.Struct, gc=False):
    """Rows on their way from a log in a scheduler process to the same log in the driver."""

    prompt: bytes
    output: bytearray


class RouteLog:
    """A choice's `routed_experts`.

    A row stays as it was when its token was drawn, even if the sequence is later computed again
    under other weights. So another thread may read the earlier rows without a lock.
    """

    def __init__(
        self, routing: Routing, start: int, prompt_length: int, on_append: Callable[[int], None]
    ) -> None:
        """`on_append` is told of the bytes that each call of `extend` adds."""
        self._routing, self._start, self._prompt_length = routing, start, prompt_length
        self._on_append = on_append
        self._prompt = b""  # These rows come with the first token.
        self._output = bytearray()  # Each later token brings the row of the token before it.
        self.tokens = 0  # that `extend` has caught up with

    def extend(self, computed: ComputedRoutes, tokens: int) -> None:
        """Catch up with an output that now has this many tokens, of which the last has not run."""
        before, length = len(self._prompt) + len(self._output), self._prompt_length
        end = length + tokens - 1
        if not self.tokens:
            self._prompt = computed.read_prompt(self._start, min(length, end))
        self._output += computed.read(length + max(0, self.tokens - 1), end)
        self.tokens = tokens
        self._on_append(len(self._prompt) + len(self._output) - before)

    def take(self) -> NewRoutes:
        """Give up the rows that are held."""
        taken = NewRoutes(self._prompt, self._output)
        self._prompt, self._output = b"", bytearray()
        return taken

    def put(self, new: NewRoutes) -> None:
        """Append what `take` returned."""
        self._prompt = self._prompt or new.prompt
        self._output += new.output
        self._on_append(len(new.prompt) + len(new.output))

    def read(self, start: int, end: int, finished: bool) -> np.ndarray:
        """The rows that came with output tokens `start` to `end`, as an array of their own."""
        routing = self._routing
        low, high = (max(0, token - 1) * routing.row_bytes for token in (start, end))
        rows = bytearray(self._prompt if start == 0 and (end or finished) else b"")
        rows += self._output[low:high]
        return np.frombuffer(rows, routing.dtype).reshape(-1, routing.layers, routing.top_k)
