"""When each stage of a step ran, for the profile."""

import time

import msgspec

Timing = tuple[str, float, float]  # name, start and end, in seconds since the epoch


class Stages(msgspec.Struct, gc=False):
    """One process's part in one step."""

    timings: list[Timing]
    rank: int | None  # None for the core
    sequences: int
    tokens: int


class Stopwatch:
    def __init__(self) -> None:
        self.timings: list[Timing] = []
        self._start = time.time()

    def record(self, name: str) -> None:
        """Record the time since the last call as the stage `name`."""
        self.timings.append((name, self._start, now := time.time()))
        self._start = now
