"""What the bookkeeping of one kind of state provides to `StateManager`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenshard.protocol.plan import StepPlan
from tokenshard.scheduler.cache.block_pool import BlockPool


class Start(NamedTuple):
    """Where a sequence's prefill begins and ends."""

    prefix: Sequence[bytes]  # the hashes of the leading blocks, which every kind has cached
    shared_blocks: int  # the most leading blocks that any one kind has cached
    tokens: int  # computed once the prefill is done


class State(Protocol):
    """`start`, `reserve` and `fork` are called only if their `can_` method said yes."""

    pool: BlockPool
    max_tokens: int  # that one sequence can compute

    def match(self, hashes: Sequence[bytes]) -> int:
        """The most of these leading blocks that a sequence can skip."""

    def can_start(self, start: Start) -> bool: ...

    def start(self, plan: StepPlan, slot: int, start: Start) -> None: ...

    def chunk_end(self, slot: int, start: int, tokens: int) -> int:
        """How far one step may take a prefill of `tokens` that has come as far as `start`."""

    def can_reserve(self, slot: int, tokens: int) -> bool: ...

    def reserve(self, plan: StepPlan, slot: int, tokens: int) -> None: ...

    def reserved(self, slot: int) -> int:
        """The tokens that a decoding sequence can reach without another `reserve`."""

    def can_fork(self, tokens: int) -> bool: ...

    def fork(self, plan: StepPlan, parent: int, slot: int, tokens: int) -> None: ...

    def confirm(self, slot: int, tokens: int, hashes: Sequence[bytes]) -> int:
        """Returns the sequence length at which `confirm` must be called again."""

    def release(self, slot: int) -> None: ...
