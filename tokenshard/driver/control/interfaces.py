"""What control calls act on: the scheduler and workers of one replica, or those of a pool."""

from collections.abc import Callable
from typing import Protocol

from tokenshard.driver.control.saved_weights import CheckpointFiles
from tokenshard.driver.requests.request import Request
from tokenshard.protocol.weight_transfer import Memory, WeightBroadcast


class Scheduling(Protocol):
    """`Scheduler` describes these."""

    @property
    def running(self) -> object:
        """True if any sequence is running."""

    def add(self, request: Request) -> None: ...

    def remove(self, request: Request) -> None: ...

    def catch_up(self, request: Request) -> None: ...

    def forget_cache(self) -> None: ...

    def recomputing(self) -> object:
        """True until the sequences that `forget_cache` set back have each gained a token."""


class Workers(Protocol):
    """`WorkerGroup` describes these."""

    version: str
    asleep: set[Memory]
    reloads: int
    reload_cause: str

    @property
    def ready(self) -> bool: ...

    @property
    def is_rebuilding(self) -> bool:
        """Whether a call that needs every rank would have to wait for some."""

    def stage(self, method: Callable[..., str | None], *args: object) -> None: ...

    def stage_broadcast(self, source: WeightBroadcast) -> None: ...

    def discard_staged(self) -> None: ...

    def commit(self, version: str, files: CheckpointFiles | None) -> None: ...

    def sleep(self, keep_weights: bool) -> None: ...

    def wake(self, memories: set[Memory]) -> None: ...
