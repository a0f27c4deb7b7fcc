"""A rank that sleeps for a GPU's step time in place of computing, for `benchmarks.replicas`."""

import time
from collections import deque

import numpy as np
import torch

from tokenshard.collectives.group import Group
from tokenshard.executors.ray.actor import RankActor
from tokenshard.protocol.plan import SequenceSettings, StepPlan, StepResult
from tokenshard.protocol.records import output_format
from tokenshard.protocol.setup import WorkerSetup

TOKEN = 7


class SleepingWorker:
    """As on a GPU, `launch` returns at once, and steps end one after another.

    All requests must ask for the same outputs, since every row gets the same record.
    """

    runs_ahead, platform, maintenance = True, "simulated", None
    is_faster_in_bfloat16 = False

    def __init__(self, setup: WorkerSetup, step_seconds: float) -> None:
        self._setup, self._step_seconds = setup, step_seconds
        self._record = b""
        self._busy_until = 0.0
        self._launched: deque[tuple[float, int]] = deque()  # when each step ends, and its rows

    def launch(self, plan: StepPlan) -> None:
        if not self._record:
            settings = plan.joins[0].settings
            assert isinstance(settings, SequenceSettings)
            record = np.zeros(1, output_format(settings, self._setup).gathered)
            record["token"], record["mask_size"] = TOKEN, settings.params.top_k
            self._record = record.tobytes()
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds
        self._launched.append((self._busy_until, len(plan.readouts)))

    def collect(self) -> StepResult:
        end, rows = self._launched.popleft()
        time.sleep(max(0.0, end - time.monotonic()))
        records = memoryview(self._record * rows)
        return StepResult(gathered=records, direct=memoryview(b""), faults=[])

    def max_kv_blocks(self) -> int:
        return 2**20

    def allocate_cache(self, num_blocks: int) -> None:
        """There is no cache."""

    def close(self) -> None:
        """There is nothing to free."""


def sleeping_actor(step_seconds: float) -> type[RankActor]:
    class SleepingActor(RankActor):
        def build_worker(
            self, setup: WorkerSetup, group: Group, device: torch.device
        ) -> SleepingWorker:
            return SleepingWorker(setup, step_seconds)

    return SleepingActor
