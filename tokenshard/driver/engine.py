"""The driver's loop, on a thread of its own. Other threads reach it through its inbox."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from tokenshard.driver.executors.base import Executor
from tokenshard.driver.requests import Request
from tokenshard.driver.scheduler import ISOLATE_AFTER, Scheduler
from tokenshard.driver.steps import Step
from tokenshard.schema.errors import ConfigError, EngineError, InvalidRequestError, WorkerError
from tokenshard.schema.outputs import FinishReason
from tokenshard.schema.stats import EngineStats
from tokenshard.schema.workers import WorkerInfo, WorkerSetup

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL = 1.0  # seconds between checks of idle workers


class Engine:
    def __init__(self, setup: WorkerSetup, executor: Executor) -> None:
        """Takes over `executor`, and closes it in the end."""
        self._config, self.executor = setup.config, executor
        try:
            self.num_blocks = _count_blocks(setup, executor.workers)
            self._prepare_workers()
        except BaseException:
            executor.close()
            raise
        self._stats = EngineStats(kv_blocks=self.num_blocks)
        self._scheduler = Scheduler(setup.config, self.num_blocks, self._stats)
        self._in_flight: deque[Step] = deque()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

        self._lock = threading.Lock()  # guards the two below
        self._requests: dict[str, Request] = {}
        self._ended: str | None = None  # why no request is taken any more
        self._rebuilding: str | None = None
        self._thread = threading.Thread(target=self._run, name="tokenshard-engine", daemon=True)
        self._thread.start()

    # Called from any thread

    def submit(self, requests: list[Request]) -> None:
        """Queue requests, all or none, so that they reach the scheduler together."""
        with self._lock:
            self.check_alive()
            for request in requests:
                if request.id in self._requests:
                    message = f"request id {request.id!r} is already in use"
                    raise InvalidRequestError(message, "request_id")
            self._requests |= {request.id: request for request in requests}
            self._inbox.put(lambda: self._schedule(requests))

    def abort(self, request_ids: Iterable[str] | None) -> int:
        with self._lock:
            ids = (
                self._requests.keys()
                if request_ids is None
                else self._requests.keys() & request_ids
            )
            requests = [self._requests[request_id] for request_id in ids]
            self._inbox.put(lambda: self._end(requests, FinishReason.ABORT))
        return len(requests)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return msgspec.structs.replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks_in_use=self.num_blocks - scheduler.blocks.free,
        )

    def check_alive(self) -> None:
        if self._ended:
            raise EngineError(self._ended)

    def check_health(self) -> None:
        self.check_alive()
        if rebuilding := self._rebuilding:
            raise EngineError(rebuilding)

    def close(self) -> None:
        with self._lock:
            self._ended = self._ended or "the driver is closed"
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    # The engine's thread

    def _run(self) -> None:
        reason, message = FinishReason.ABORT, None
        try:
            while not self._ended:
                try:
                    self._turn()
                except WorkerError as error:
                    self._recover(error)
        except Exception as error:
            reason, message = FinishReason.ERROR, f"the engine has failed: {error}"
            logger.error(message, exc_info=not isinstance(error, EngineError | ConfigError))
        finally:
            with self._lock:
                self._ended = message or self._ended or "the engine has failed"
            self._end(list(self._requests.values()), reason, message)
            self.executor.close()

    def _turn(self) -> None:
        """Launch the next step, then take in the one before, so that the workers never wait."""
        while not self._inbox.empty():
            self._inbox.get()()
        step = self._scheduler.plan(self._in_flight)
        if step:
            self._in_flight.append(step)
            self.executor.launch(step.plan)
        if len(self._in_flight) > bool(step and self._config.async_scheduling):
            self._collect()
        elif not step and not self._scheduler.waiting:
            self._idle()

    def _collect(self) -> None:
        results = self.executor.collect()
        step = self._in_flight.popleft()
        step.deliver(results, self._stats)
        self._scheduler.confirm(step)
        self._stats.steps += 1
        self._publish({member.sequence.request: None for member in step.members})

    def _idle(self) -> None:
        try:
            if not self._ended:
                self._inbox.get(timeout=_HEALTH_INTERVAL)()
        except queue.Empty:
            self.executor.check_health()

    def _schedule(self, requests: list[Request]) -> None:
        for request in requests:
            self._scheduler.add(request)

    def _end(
        self, requests: Iterable[Request], reason: FinishReason, error: str | None = None
    ) -> None:
        for request in requests:
            request.end(reason, error)
            self._publish([request])

    def _publish(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.finished and not request.done.done():
                self._scheduler.remove(request)
                with self._lock:
                    del self._requests[request.id]
            request.publish()

    def _recover(self, error: WorkerError) -> None:
        """Rebuild the workers. Results are a pure function of the request, so none changes."""
        suspects = {member.sequence for step in self._in_flight for member in step.members}
        self._in_flight.clear()
        requests = {sequence.request for sequence in suspects}
        if len(requests) == 1 and any(sequence.crashes >= ISOLATE_AFTER for sequence in suspects):
            message = f"this request brings the workers down even when it runs alone: {error}"
            self._end(requests, FinishReason.ERROR, message)
        for sequence in suspects:
            sequence.crashes += 1
        self._scheduler.forget_cache()

        while not self._ended:
            if self._stats.restarts == self._config.max_restarts:
                raise EngineError(f"{error} (max_restarts={self._config.max_restarts} are used up)")
            self._stats.restarts += 1
            self._rebuilding = f"rebuilding the workers: {error}"
            logger.warning(self._rebuilding)
            try:
                self.executor.restart()
                self._prepare_workers()
            except WorkerError as again:
                error = again
            else:
                self._rebuilding = None
                return

    def _prepare_workers(self) -> None:
        platforms = {worker.platform for worker in self.executor.workers}
        if len(platforms) > 1:
            mixed = ", ".join(sorted(platforms))
            raise ConfigError(f"exact numerics need one kind of device, but the ranks have {mixed}")
        self.executor.allocate_cache(self.num_blocks)


def _count_blocks(setup: WorkerSetup, workers: list[WorkerInfo]) -> int:
    config = setup.config
    per_sequence = -(-setup.max_model_len // config.block_size)
    affordable = min(worker.max_kv_blocks for worker in workers)
    blocks = config.num_kv_blocks or min(affordable, config.max_num_seqs * per_sequence)
    if not blocks:
        raise ConfigError(
            "no memory is left for the KV cache; raise gpu_memory_utilization or "
            "tensor_parallel_size, or lower max_num_batched_tokens"
        )
    if blocks < per_sequence:
        logger.warning(
            "the KV cache holds %d tokens, under max_model_len %d; longer requests are refused",
            blocks * config.block_size,
            setup.max_model_len,
        )
    return blocks
