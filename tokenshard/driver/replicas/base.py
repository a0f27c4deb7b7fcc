"""What every replica has: a group of workers, which is rebuilt when one of them fails."""

import logging
from collections.abc import Callable

from tokenshard.api.errors import WorkerError
from tokenshard.driver.control.restarts import RestartBudget
from tokenshard.driver.control.worker_group import WorkerGroup

logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, workers: WorkerGroup, max_restarts: int) -> None:
        self.workers = workers
        self.problem: str | None = None  # why it runs no steps
        self._restarts = 0
        self._budget = RestartBudget(max_restarts)

    def _rebuild(
        self, error: WorkerError, attempt: Callable[[str], None], is_closing: Callable[[], bool]
    ) -> None:
        """Call `attempt` with the cause until it succeeds. EngineError if no restart is left."""
        while not is_closing():
            self._budget.spend(error)
            self.problem = f"rebuilding {self.workers.name}: {error}"
            self._restarts += 1
            logger.warning("\n".join([self.problem, *getattr(error, "__notes__", ())]))
            try:
                attempt(str(error))
            except WorkerError as again:
                error = again
            else:
                self._budget.note_rebuilt()
                return
