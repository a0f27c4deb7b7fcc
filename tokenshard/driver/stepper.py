"""The steps of one group of workers: plan, launch, collect and deliver."""

from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from tokenshard.api.errors import WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.driver.control.open_requests import OpenRequests
from tokenshard.driver.profile import Stages
from tokenshard.driver.requests.request import Request
from tokenshard.executors.base import Executor
from tokenshard.protocol.grammars import Vocabulary
from tokenshard.protocol.plan import StepResult
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.timing import Stopwatch
from tokenshard.scheduler.delivery import deliver
from tokenshard.scheduler.scheduler import Scheduler
from tokenshard.scheduler.step import Step
from tokenshard.workers.maintenance import Maintenance

_GRAMMAR_WAIT = 0.005  # seconds that an engine with nothing to run waits for a grammar at a time


class Stepper:
    """Runs on the engine's thread or, with several replicas, in each one's scheduler process."""

    def __init__(
        self,
        setup: WorkerSetup,
        executor: Executor,
        num_blocks: int,
        vocabulary: Callable[[], Vocabulary],
        profile: Callable[[Stages], None] | None,
        on_news: Callable[[list[Request]], None] = lambda _: None,
    ) -> None:
        """`on_news` is told which requests each step may have changed."""
        self.executor, self._on_news = executor, on_news
        self._config, self._vocabulary, self._profile = setup.config, vocabulary, profile
        self._stats = EngineStats(kv_blocks=num_blocks)
        self.scheduler = Scheduler(setup, num_blocks, self._stats)
        self.requests = OpenRequests(self.scheduler)
        self._in_flight: deque[Step] = deque()

    def step(self, version: str, frozen: bool) -> bool:
        """Launch the next step, then take in the one before, so that the workers never wait.

        Returns False if there is nothing left to do for now.
        """
        scheduler = self.scheduler
        if scheduler.grammars.has_work:
            self._compile_grammars(frozen)
        launched = not frozen and self._launch()
        may_stay_in_flight = 1 if launched and self._config.async_scheduling else 0
        if len(self._in_flight) > may_stay_in_flight:
            self._collect(version)
            return True
        return launched or scheduler.grammars.has_work or bool(scheduler.waiting and not frozen)

    def drain(self, version: str) -> None:
        """Take in the steps that are in flight."""
        while self._in_flight:
            self._collect(version)

    def note_crash(self, error: WorkerError) -> list[Request]:
        """Forget all that the workers held. Returns the requests that were in a step."""
        present = [request for step in self._in_flight for request in step.requests]
        if culprit := self.scheduler.note_crash(self._in_flight):
            message = f"this request brings the workers down even when it runs alone: {error}"
            self.requests.end([culprit], FinishReason.ERROR, message)
        self._in_flight.clear()
        return present

    @property
    def steps(self) -> int:
        return self._stats.steps

    def stats(self) -> EngineStats:
        """Any thread may call this."""
        scheduler = self.scheduler
        return msgspec.structs.replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(r.params.n for r in scheduler.grammars.held()),
            kv_blocks_in_use=scheduler.states.blocks_in_use,
        )

    def _compile_grammars(self, frozen: bool) -> None:
        """Send new grammars to the workers, and queue the requests whose grammars are ready."""
        scheduler = self.scheduler
        update = scheduler.grammars.next_update(self._vocabulary())
        is_busy = (scheduler.running or scheduler.waiting) and not frozen
        ready = self.executor.call(
            Maintenance.update_grammars, update, 0 if is_busy else _GRAMMAR_WAIT
        )
        for request in scheduler.grammars.note_compiled(ready):
            scheduler.enqueue(request)

    def _launch(self) -> bool:
        """Returns False if there is nothing to run."""
        watch = Stopwatch()
        if not (step := self.scheduler.plan(self._in_flight)):
            return False
        watch.record("plan")
        self._in_flight.append(step)
        self.executor.launch(step.plan)
        watch.record("launch")
        self._trace(watch, step)
        return True

    def _collect(self, version: str) -> None:
        watch = Stopwatch()
        results = self.executor.collect()
        watch.record("wait")
        step = self._in_flight.popleft()
        outcome = deliver(step, results, self.scheduler.backlog, version, self._stats)
        self.scheduler.confirm(step, outcome)
        self._stats.steps += 1
        self.requests.publish(changed := step.requests)
        self._on_news(changed)
        watch.record("deliver")
        self._trace(watch, step, results)

    def _trace(self, watch: Stopwatch, step: Step, results: Iterable[StepResult] = ()) -> None:
        if self._profile:
            size = step.sequences, step.rows
            self._profile(Stages(watch.timings, None, *size))
            for rank, result in enumerate(results):
                self._profile(Stages(result.timings, rank, *size))
