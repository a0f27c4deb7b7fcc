"""Timing contenders side by side, and what a measurement reports."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS = "Tokenshard"


@dataclass(frozen=True)
class Options:
    model: str
    repeats: int
    vllm: str | None  # a Python interpreter that has it


@dataclass(frozen=True)
class Figure:
    """Its `value` is the first contender's median, or that over the second's, repeat by repeat."""

    name: str
    unit: str
    samples: dict[str, list[float]]
    at_least: float | None = None
    at_most: float | None = None
    limit: float | None = None  # what the machine would allow, in `unit`
    notes: list[str] = field(default_factory=list)

    @property
    def value(self) -> float:
        first, *others = self.samples.values()
        if not others:
            return statistics.median(first)
        return statistics.median(a / b for a, b in zip(first, others[0], strict=True))

    def __str__(self) -> str:
        lines = [f"{self.name} ({self.unit})"]
        for label, values in self.samples.items():
            spread = f"{_short(min(values))} to {_short(max(values))}"
            lines.append(f"  {label:<24}{_short(statistics.median(values)):>9}   ({spread})")
        if self.limit is not None:
            lines.append(f"  {'machine limit':<24}{_short(self.limit):>9}")
        label = "ratio" if len(self.samples) > 1 else "median"
        if (target := self.at_least or self.at_most) is not None:
            met = self.value >= target if self.at_least else self.value <= target
            verdict = f"at {'least' if self.at_least else 'most'} {target:g}"
            verdict += ": met" if met else ": MISSED"
            lines.append(f"  {label:<24}{_short(self.value):>9}   {verdict}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])


def alternate(
    contenders: Mapping[str, Callable[[int], float]], repeats: int
) -> dict[str, list[float]]:
    """Give each contender every repeat's number, taking turns to go first so that drift is shared.

    Repeat 0 warms up, and is dropped.
    """
    samples: dict[str, list[float]] = {label: [] for label in contenders}
    for repeat in range(repeats + 1):
        for label in list(contenders)[:: -1 if repeat % 2 else 1]:
            samples[label].append(contenders[label](repeat))
    return {label: values[1:] for label, values in samples.items()}


def seconds(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")
