"""Reads what `profile` writes."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenshard import Driver, EngineConfig, Placement


class Stage(NamedTuple):
    name: str
    on_driver: bool
    start: float  # seconds since the epoch
    seconds: float
    sequences: int
    tokens: int


@contextlib.contextmanager
def profiled(
    model: str, stages: list[Stage], placement: Placement | None = None, **settings: Any
) -> Iterator[Driver]:
    """A driver whose stages are added to `stages` when it closes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        config = EngineConfig(model, device="cpu", profile=str(path), **settings)
        with Driver(config, placement=placement) as driver:
            yield driver
        stages += [
            Stage(e["name"], e["tid"] == 0, e["ts"] / 1e6, e["dur"] / 1e6, **e["args"])
            for e in json.loads(path.read_bytes())
            if e["ph"] == "X"
        ]


def within(stages: list[Stage], start: float, end: float) -> list[Stage]:
    return [stage for stage in stages if start <= stage.start <= end]


def breakdown(stages: list[Stage]) -> str:
    """Each stage's share of the time, under the inline executor."""
    totals: dict[str, float] = Counter()
    for stage in stages:
        name = "driver" if stage.on_driver else stage.name
        if name == "forward":
            name = "decode" if stage.tokens == stage.sequences else "prefill"
        if stage.name not in ("launch", "wait"):  # which hold the worker's stages
            totals[name] += stage.seconds
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {time / sum(totals.values()):.1%}" for name, time in ranked)
