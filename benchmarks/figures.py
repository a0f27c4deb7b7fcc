"""Timing contenders side by side, and what a measurement reports."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OURS = "Tokenshard"


@dataclass(frozen=True)
class Options:
    model: str
    repeats: int
    # The rest are for the parts that run whole requests, and for start-up.
    peers: Path = Path()
    engines: Sequence[str] = ()  # each NAME or NAME:PRECISION; none means the default ones
    workloads: Sequence[str] = ()
    shrink: int = 1
    baseline: Path | None = None  # another checkout, whose start-up is timed too

    def title(self, name: str) -> str:
        return name + (f", shrunk {self.shrink} times" if self.shrink > 1 else "")


@dataclass(frozen=True)
class Figure:
    """Its `value` is the first contender's median, or that over the second's, repeat by repeat."""

    name: str
    unit: str
    samples: dict[str, list[float]]
    at_least: float | None = None
    at_most: float | None = None
    limit: float | None = None  # what the machine would allow, in `unit`
    or_share_of_limit: float | None = None  # Reaching this share of `limit` also meets the target.
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # for the JSON file

    @property
    def value(self) -> float:
        return statistics.median(self._values())

    def _values(self) -> list[float]:
        first, *others = self.samples.values()
        return [a / b for a, b in zip(first, others[0], strict=True)] if others else first

    def __str__(self) -> str:
        lines = [f"{self.name} ({self.unit})"]
        lines += [_row(label, values) for label, values in self.samples.items()]
        if self.limit is not None:
            lines.append(f"  {'machine limit':<28}{short(self.limit):>9}")
        verdict = ""
        if (target := self.at_least or self.at_most) is not None:
            met = self.value >= target if self.at_least else self.value <= target
            verdict = f"   at {'least' if self.at_least else 'most'} {target:g}"
            if self.or_share_of_limit and self.limit:
                share = statistics.median(next(iter(self.samples.values()))) / self.limit
                met = met or share >= self.or_share_of_limit
                verdict += f", or {self.or_share_of_limit:.0%} of the limit (it is {share:.1%})"
            verdict += ": met" if met else ": MISSED"
        if len(self.samples) > 1:
            lines.append(_row("ratio", self._values()) + verdict)
        else:
            lines[1] += verdict
        return "\n".join(lines + [f"  {note}" for note in self.notes])


def alternate(
    contenders: Mapping[str, Callable[[int], float]], repeats: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Give each contender every repeat's number, taking turns to go first so that drift is shared.

    With `warm_up`, a repeat 0 comes first, and is dropped.
    """
    samples: dict[str, list[float]] = {label: [] for label in contenders}
    for repeat in range(0 if warm_up else 1, repeats + 1):
        for label in list(contenders)[:: -1 if repeat % 2 else 1]:
            samples[label].append(contenders[label](repeat))
    return {label: values[-repeats:] for label, values in samples.items()}


def seconds(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")


def _row(label: str, values: list[float]) -> str:
    spread = f"{short(min(values))} to {short(max(values))}"
    return f"  {label:<28}{short(statistics.median(values)):>9}   ({spread})"
