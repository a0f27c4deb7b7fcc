"""The scheduler's short way for sequences that only need their next decode step, as most do."""

import itertools
from collections.abc import Iterator

from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.cache.manager import StateManager
from tokenshard.scheduler.sequence import RunningSequence
from tokenshard.scheduler.step import Step


class Decodes:
    def __init__(self, setup: WorkerSetup, states: StateManager) -> None:
        self._rows, self._max_rows = setup.decode_rows, setup.config.max_num_batched_tokens
        self._states = states

    def schedule(self, step: Step, sequences: Iterator[RunningSequence]) -> RunningSequence | None:
        """Put sequences into the step together, up to one that needs more. Returns that one."""
        rows = self._rows
        decoding: list[RunningSequence] = []
        for running in itertools.islice(sequences, (self._max_rows - step.rows) // rows):
            if running.planned + rows > running.reserved and not self._reserve(step, running):
                step.decode(decoding, rows)
                return running
            decoding.append(running)
        step.decode(decoding, rows)
        return next(sequences, None)

    def _reserve(self, step: Step, running: RunningSequence) -> bool:
        """Give a decoding sequence room for its next step, if that takes no preemption."""
        tokens, to_compute = running.planned + self._rows, running.sequence.max_planned
        if not running.reserved or tokens > to_compute:
            return False
        if not self._states.reserve(step.plan, running.slot, tokens):
            return False
        running.reserved = min(self._states.reserved(running.slot), to_compute)
        return True
