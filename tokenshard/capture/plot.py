"""A picture of a comparison: how KL is distributed, and how it changes along a window."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenshard.capture import files
from tokenshard.capture.report import Report, Tally

_BARS, _POINTS = 60, 32
_MARKS = {"median": "median_kld", "mean": "mean_kld", "99%": "p99_kld", "99.9%": "p999_kld"}


def save(report: Report, tally: Tally, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(textwrap.fill(title, 100), parse_math=False, fontsize="medium")
    left, right = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    _distribution(left, report, tally.all.klds)
    _along_window(right, tally)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def _distribution(axes: Axes, report: Report, klds: np.ndarray) -> None:
    axes.set(xlabel="KL divergence (nats)", ylabel="positions")
    positive = klds[klds > 0]
    if not len(positive):
        axes.text(0.5, 0.5, "KL is exactly 0 at every position", ha="center")
        return
    # The first bar takes in all that lies below it, zeros too.
    low, high = float(np.percentile(positive, 0.5)) / 2, report.max_kld * 2
    axes.hist(klds.clip(min=low), np.geomspace(low, high, _BARS + 1).tolist(), color="#b4c7dc")
    axes.set_xscale("log")
    for place, (label, name) in enumerate(_MARKS.items()):
        value = getattr(report, name)
        axes.axvline(max(value, low), color=f"C{place}", linewidth=1, label=f"{label} {value:.2g}")
    axes.legend(frameon=False, fontsize="small", loc="upper left")


def _along_window(axes: Axes, tally: Tally) -> None:
    sums, counts = tally.by_position
    positions = tally.min_context + np.arange(len(sums))
    groups = np.array_split(np.arange(len(sums)), min(_POINTS, len(sums)))
    means = [sums[group].sum() / counts[group].sum() for group in groups]
    axes.plot([positions[group].mean() for group in groups], means, marker=".")
    axes.set(xlabel="tokens of context", ylabel="mean KL divergence (nats)", ylim=(0, None))
