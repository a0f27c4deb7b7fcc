"""All kinds of state that a model keeps for a sequence, as one resource for the scheduler.

Workers run steps in order, so memory may be handed on as soon as it is released. But it enters the
prefix cache, or leaves a sliding window, only when a step's results have confirmed it.
"""

from collections.abc import Sequence

from tokenshard.protocol.plan import StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import Paged, pool_sizes
from tokenshard.scheduler.cache.interface import Start, State
from tokenshard.scheduler.cache.paged import PagedState
from tokenshard.scheduler.cache.per_sequence import PerSequenceState


class StateManager:
    """A method that may run out of memory says so, and has then changed nothing."""

    def __init__(self, setup: WorkerSetup, num_blocks: int) -> None:
        specs, self._num_blocks = setup.states, num_blocks
        sizes = pool_sizes(specs, num_blocks, setup.config)
        self._states: list[State] = [
            PagedState(name, spec, sizes[name], setup)
            if isinstance(spec, Paged)
            else PerSequenceState(name, sizes[name], setup)
            for name, spec in specs.items()
        ]
        self.max_tokens = min(state.max_tokens for state in self._states)  # of one sequence

    @property
    def blocks_in_use(self) -> int:
        """How many of the cache's `num_blocks` the fullest pool of paged state uses."""
        used = [state.pool.used for state in self._states if isinstance(state, PagedState)]
        return min(self._num_blocks, max(used, default=0))

    def start(self, plan: StepPlan, slot: int, hashes: Sequence[bytes], tokens: int) -> int | None:
        """Give an empty slot room to prefill `tokens`, and what it can reuse of these blocks.

        Returns how many blocks it reuses, or None if there is no room.
        """
        matches = [state.match(hashes) for state in self._states]
        shared_blocks = max(matches)
        while min(matches) < len(hashes):
            hashes = hashes[: min(matches)]
            matches = [state.match(hashes) for state in self._states]
        start = Start(hashes, shared_blocks, tokens)
        if not all(state.can_start(start) for state in self._states):
            return None
        for state in self._states:
            state.start(plan, slot, start)
        return len(hashes)

    def chunk_end(self, slot: int, start: int, tokens: int) -> int:
        """How far one step may take a prefill of `tokens` that has come as far as `start`."""
        return min(state.chunk_end(slot, start, tokens) for state in self._states)

    def reserve(self, plan: StepPlan, slot: int, tokens: int) -> bool:
        """Make room for the slot's sequence to reach `tokens` computed tokens."""
        for state in self._states:
            if not state.can_reserve(slot, tokens):
                return False
        for state in self._states:
            state.reserve(plan, slot, tokens)
        return True

    def reserved(self, slot: int) -> int:
        """The tokens that a decoding sequence can reach without another `reserve`."""
        return min([state.reserved(slot) for state in self._states])

    def fork(self, plan: StepPlan, parent: int, slot: int, tokens: int) -> bool:
        """Give an empty slot the state that `parent` has after this step, at `tokens` tokens."""
        if not all(state.can_fork(tokens) for state in self._states):
            return False
        for state in self._states:
            state.fork(plan, parent, slot, tokens)
        return True

    def confirm(self, slot: int, tokens: int, hashes: Sequence[bytes]) -> int:
        """The slot's first `tokens` are computed for good. Cache the blocks that have `hashes`.

        Returns the sequence length at which `confirm` must be called again.
        """
        return min([state.confirm(slot, tokens, hashes) for state in self._states])

    def release(self, slot: int) -> None:
        for state in self._states:
            state.release(slot)

    def evict(self, hashes: Sequence[bytes] | None = None) -> None:
        """Take these blocks, or all, out of the prefix cache."""
        for state in self._states:
            state.pool.evict(list(state.pool.cached) if hashes is None else hashes)
