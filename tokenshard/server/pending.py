"""What the server holds for its clients, from a request's first byte to its reply's last.

A client that does not read keeps its quota, so these limits bound memory whatever clients do.
"""

import contextlib
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import HttpError


@dataclass(eq=False)
class Quota:
    """One call's share of what is pending."""

    sequences: int = 0
    bytes: int = 0
    # A client's own id is only a name for the engine's ids, so two clients may choose the same.
    names: Collection[str] = ()
    request_ids: Collection[str] = ()
    # The masks that pass the limit may come with a request's end, too late to fail that request.
    has_overflowed: bool = False


class Pending:
    """Used from the event loop, except that the engine's thread calls `add_masks`."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self.sequences = self.bytes = 0
        self._quotas: set[Quota] = set()
        self._lock = threading.Lock()  # Guards the counts of bytes.

    @contextlib.contextmanager
    def quota(self) -> Iterator[Quota]:
        self._quotas.add(quota := Quota())
        try:
            yield quota
        finally:
            with self._lock:
                self._quotas.remove(quota)
                self.sequences -= quota.sequences
                self.bytes -= quota.bytes

    def grow(self, quota: Quota, sequences: int = 0, size: int = 0) -> None:
        """Raises HttpError 429 if there is no room now."""
        for name, held, wanted in (
            ("max_pending_sequences", self.sequences, sequences),
            ("max_pending_bytes", self.bytes, size),
        ):
            if held + wanted > (limit := getattr(self._config, name)):
                message = f"{held:,} are pending and {wanted:,} more exceed {name} ({limit:,})"
                raise HttpError(429, f"the server is full: {message}; try again later")
        with self._lock:
            for holder in (self, quota):
                holder.sequences += sequences
                holder.bytes += size

    def add_masks(self, quota: Quota, size: int) -> bool:
        """Count bytes that are already in memory, and tell whether they are within the limit."""
        with self._lock:
            if quota in self._quotas:  # The client may have gone.
                self.bytes += size
                quota.bytes += size
            return self.bytes <= self._config.max_pending_bytes

    def request_ids(self, names: Collection[str]) -> list[str]:
        wanted = set(names)
        found = (quota for quota in self._quotas if not wanted.isdisjoint(quota.names))
        return [request_id for quota in found for request_id in quota.request_ids]
