"""`EngineCore`: a scheduler and the workers that run its steps, behind messages."""

import time
from collections import deque
from collections.abc import Iterable, Mapping

import msgspec

from tokenshard.api.errors import WorkerError
from tokenshard.api.stats import EngineStats
from tokenshard.executors.base import Executor
from tokenshard.protocol.core import CoreOutputs, CoreRequest, Crash
from tokenshard.protocol.grammars import Vocabulary
from tokenshard.protocol.plan import StepResult
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.timing import Stages, Stopwatch
from tokenshard.scheduler.scheduler import Scheduler
from tokenshard.scheduler.step import Step
from tokenshard.workers.maintenance import Maintenance

HEALTH_INTERVAL = 1.0  # seconds between checks of idle workers
_GRAMMAR_WAIT = 0.005  # seconds that a core with nothing to run waits for a grammar at a time


class EngineCore:
    """One thread calls all but `stats`. It shares no object with the driver, and knows no text.

    It starts out drained. If a worker fails, its next outputs say so, and it must be replaced.
    """

    def __init__(self, setup: WorkerSetup, executor: Executor, num_blocks: int) -> None:
        self._config, self._executor = setup.config, executor
        self._stats = EngineStats(kv_blocks=num_blocks)
        self._scheduler = Scheduler(setup, num_blocks, self._stats)
        self._in_flight: deque[Step] = deque()
        self._is_drained = True
        self._drains = self._reported_drains = 0
        self._health_check_due = 0.0
        self._stages: list[Stages] = []
        self._crash: Crash | None = None

    # The driver's messages

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """This must precede the first request that has a grammar."""
        self._scheduler.grammars.unsent_vocabulary = vocabulary

    def set_loras(self, digests: Mapping[int | None, str], keeps_state: bool = False) -> None:
        """The adapter that each `lora_id` stands for. It is sent while drained, before `resume`."""
        self._scheduler.set_loras(digests, keeps_state)

    def forget_cache(self, keeps_state: bool = False) -> None:
        """Sent while drained. With `keeps_state`, running sequences go on, and are marked stale."""
        self._scheduler.forget_cache(keeps_state)

    def add(self, request: CoreRequest) -> None:
        self._scheduler.add(request)

    def finish(self, request_id: int, choices: Iterable[int] | None = None) -> None:
        """Abort these choices, or all. The next outputs have the tokens that they still held."""
        self._scheduler.abort(request_id, choices)

    def drain(self) -> None:
        """Take in the steps in flight, report everything, and leave the workers to the driver."""
        self._is_drained = True
        try:
            while self._in_flight and not self._crash:
                self._collect()
        except WorkerError as error:
            self._note_crash(error)
        self._report_everything()
        self._drains += 1

    def resume(self) -> None:
        self._is_drained = False

    # The owner's loop

    def step(self) -> bool:
        """Do the next piece of work. Returns False if there was none."""
        if self._crash:
            return False
        try:
            return (not self._is_drained and self._run_step()) or self._check_health()
        except WorkerError as error:
            self._note_crash(error)
            return True

    @property
    def has_outputs(self) -> bool:
        """Whether the driver may be waiting for what `take_outputs` would return."""
        is_awaited = self._drains > self._reported_drains or self._crash is not None
        return is_awaited or self._scheduler.outputs.has_due

    def take_outputs(self) -> CoreOutputs:
        watch = Stopwatch()
        prompts, choices = self._scheduler.outputs.take()
        if choices and self._stages:
            watch.record("report")
            self._stages.append(Stages(watch.timings, None, len(choices), 0))
        stages, self._stages, self._reported_drains = self._stages, [], self._drains
        return CoreOutputs(
            prompts=prompts,
            choices=choices,
            stats=self.stats(),
            drains=self._drains,
            is_recomputing=bool(self._scheduler.recomputing()),
            stages=stages,
            crash=self._crash,
        )

    def stats(self) -> EngineStats:
        """Any thread may call this."""
        scheduler = self._scheduler
        return msgspec.structs.replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + scheduler.grammars.held_sequences(),
            kv_blocks_in_use=scheduler.states.blocks_in_use,
        )

    def _run_step(self) -> bool:
        """Launch the next step, then take in the one before, so that the workers never wait."""
        scheduler = self._scheduler
        if scheduler.grammars.has_work:
            self._compile_grammars()
        launched = self._launch()
        may_stay_in_flight = 1 if launched and self._config.async_scheduling else 0
        if len(self._in_flight) > may_stay_in_flight:
            self._collect()
            return True
        return launched or scheduler.grammars.has_work or bool(scheduler.waiting)

    def _compile_grammars(self) -> None:
        """Send new grammars to the workers, and queue the requests whose grammars are ready."""
        scheduler = self._scheduler
        wait = 0 if scheduler.running or scheduler.waiting else _GRAMMAR_WAIT
        update = scheduler.grammars.next_update()
        ready = self._executor.call(Maintenance.update_grammars, update, wait)
        scheduler.enqueue(scheduler.grammars.note_compiled(ready))

    def _launch(self) -> bool:
        """Returns False if there is nothing to run."""
        watch = Stopwatch()
        if not (step := self._scheduler.plan(self._in_flight)):
            return False
        watch.record("plan")
        self._in_flight.append(step)
        self._executor.launch(step.plan)
        watch.record("launch")
        self._trace(watch, step)
        return True

    def _collect(self) -> None:
        watch = Stopwatch()
        results = self._executor.collect()
        watch.record("wait")
        step = self._in_flight.popleft()
        self._scheduler.update(step, results)
        self._stats.steps += 1
        watch.record("deliver")
        self._trace(watch, step, results)

    def _check_health(self) -> bool:
        """This goes by the clock, since a driver that is never quiet must not hide a dead rank."""
        if time.monotonic() < self._health_check_due:
            return False
        self._executor.check_health()
        self._health_check_due = time.monotonic() + HEALTH_INTERVAL
        return True

    def _note_crash(self, error: WorkerError) -> None:
        present = (running.sequence for step in self._in_flight for running in step.scheduled)
        self._crash = Crash(error, list({each.group.request.id: None for each in present}))
        self._report_everything()

    def _report_everything(self) -> None:
        for sequence in self._scheduler.running:
            self._scheduler.report(sequence)

    def _trace(self, watch: Stopwatch, step: Step, results: Iterable[StepResult] = ()) -> None:
        if self._config.profile:
            size = step.sequences, step.rows
            self._stages.append(Stages(watch.timings, None, *size))
            self._stages += [Stages(each.timings, rank, *size) for rank, each in enumerate(results)]
