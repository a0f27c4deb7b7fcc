"""The README's chart."""

import statistics
from collections.abc import Sequence

import matplotlib.figure

from benchmarks.figures import OURS, Figure


def draw(figures: Sequence[Figure], title: str, path: str) -> None:
    page = matplotlib.figure.Figure(figsize=(10, 2.3), layout="constrained")
    page.suptitle(title, fontsize=9, color="#555")
    for axes, figure in zip(page.subplots(1, len(figures)), figures, strict=True):
        medians = {label: statistics.median(v) for label, v in reversed(figure.samples.items())}
        colours = ["#1f6feb" if label == OURS else "#adb5bd" for label in medians]
        bars = axes.barh(list(medians), list(medians.values()), color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3, bbox={"color": "white", "pad": 1})
        axes.axvline(figure.limit, color="#555", linestyle=":")
        axes.set(title=figure.name, xlabel=figure.unit, xlim=(0, 1.15 * figure.limit))
        axes.spines[["top", "right"]].set_visible(False)
    page.savefig(path, dpi=120)
