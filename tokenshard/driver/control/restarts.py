"""How often the workers may be rebuilt."""

import time

from tokenshard.api.errors import EngineError, WorkerError

# Workers that last for either of these have shown that the failures before were no pattern.
FORGIVE_AFTER_STEPS = 200
FORGIVE_AFTER_SECONDS = 60.0


class RestartBudget:
    """`max_restarts` bounds a run of failures, and not all those of a server's long life."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._spent = 0
        self.note_rebuilt()

    def spend(self, error: WorkerError) -> None:
        """Raises EngineError if no restart is left."""
        if self._spent == self._max_restarts:
            raise EngineError(f"{error} (max_restarts={self._max_restarts} are used up)")
        self._spent += 1

    def note_rebuilt(self) -> None:
        self._steps, self._since = 0, time.monotonic()

    def note_healthy(self, steps: int) -> None:
        """The workers have just run so many steps, or passed a health check."""
        self._steps += steps
        lasted = time.monotonic() - self._since
        if self._steps >= FORGIVE_AFTER_STEPS or lasted >= FORGIVE_AFTER_SECONDS:
            self._spent = 0
