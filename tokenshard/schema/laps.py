"""When each stage of a step ran, for the profile."""

import time

Lap = tuple[str, float, float]  # name, start and end, in seconds since the epoch


class Stopwatch:
    def __init__(self) -> None:
        self.laps: list[Lap] = []
        self._start = time.time()

    def lap(self, name: str) -> None:
        """Give a name to the time since the last lap."""
        self.laps.append((name, self._start, now := time.time()))
        self._start = now
