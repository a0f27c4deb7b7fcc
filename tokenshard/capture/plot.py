"""Pictures of a comparison: one candidate's KL in detail, or several candidates' against size."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenshard.capture.report import PART_NAMES, Part, Report, Tally, window_stderr
from tokenshard.capture.statement import mean_with_error, what_was_measured

_BARS, _POINTS = 60, 32
_MARKS = {"median": "median_kld", "mean": "mean_kld", "99%": "p99_kld", "99.9%": "p999_kld"}
_MARKERS = "osD^vP*"  # Seven markers and ten colours tell 70 candidates apart.
_LINE_HEIGHT = 0.17  # inches


def one_candidate(report: Report, tally: Tally) -> Figure:
    figure = _page(f"{report.candidate} against {report.reference}", [report], height=3.3)
    widths = [3, 3, 2] if report.breakdown else [1, 1]
    axes = figure.subplots(1, len(widths), width_ratios=widths)
    _distribution(axes[0], report, tally.all.klds)
    _along_window(axes[1], tally)
    if report.breakdown:
        _parts(axes[2], report.breakdown)
    return figure


def against_size(reports: Sequence[Report], failed: Sequence[str]) -> Figure:
    labels = [f"{textwrap.fill(r.candidate, 44)}\nKL {mean_with_error(r)}" for r in reports]
    height = max(4, 1 + _LINE_HEIGHT * sum(label.count("\n") + 2 for label in labels))
    remarks = [f"{name} failed, and is not shown." for name in failed]
    if any(_earlier_parts(report) for report in reports):
        remarks.append("Hollow marks give the KL with only some parts rounded.")
    figure = _page(f"KL from {reports[0].reference}, against size", reports, height, remarks)
    axes = figure.add_subplot()
    unit, scale = ("GB", 1e9) if max(r.size_bytes or 0 for r in reports) >= 1e9 else ("MB", 1e6)
    handles = []
    for place, (report, marker) in enumerate(zip(reports, itertools.cycle(_MARKERS))):
        size, colour = (report.size_bytes or 0) / scale, f"C{place}"
        mean, error = report.mean_kld, report.mean_kld_window_stderr
        handles.append(
            axes.errorbar(size, mean, error, fmt=marker, color=colour, capsize=6, markersize=5)
            if mean
            # Zero has no place on a logarithmic axis, so only the size is marked.
            else axes.axvline(size, color=colour, linestyle=":")
        )
        if earlier := _earlier_parts(report):
            path = [*earlier.values(), mean]
            axes.plot([size] * len(path), path, color=colour, linewidth=0.6, linestyle=":")
        for part, value in earlier.items():
            axes.plot(size, value, marker, color=colour, markerfacecolor="white", markersize=5)
            axes.annotate(
                PART_NAMES[part],
                (size, value),
                xytext=(-7, 0),
                textcoords="offset points",
                ha="right",
                va="center",
                color=colour,
                fontsize="x-small",
            )
    if any(report.mean_kld for report in reports):
        axes.set_yscale("log")
    axes.set(xlabel=f"size of the weight files ({unit})", ylabel="mean KL divergence (nats)")
    axes.margins(0.15, 0.1)
    axes.grid(color="#e5e5e5")
    legend = axes.legend(
        handles, labels, frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save(figure: Figure, file: BinaryIO, suffix: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, format=suffix[1:].lower(), dpi=100)


def _earlier_parts(report: Report) -> dict[Part, float]:
    """The breakdown without its last part, which is the mean itself, and without zeros."""
    return {part: mean for part, mean in list((report.breakdown or {}).items())[:-1] if mean}


def _parts(axes: Axes, breakdown: dict[Part, float]) -> None:
    names = [textwrap.fill(PART_NAMES[part], 8, break_long_words=False) for part in breakdown]
    bars = axes.bar(names, list(breakdown.values()), color="#b4c7dc")
    axes.bar_label(bars, fmt="%.2g", fontsize="small")
    axes.set(ylabel="mean KL divergence (nats)")
    axes.tick_params(axis="x", labelsize="x-small")


def _page(title: str, reports: Sequence[Report], height: float, more: Sequence[str] = ()) -> Figure:
    """Makes a figure with the title above it, and the statement of what was measured below."""
    heading = textwrap.wrap(title, 100)
    footer = textwrap.wrap(" ".join([*what_was_measured(reports), *more]), 135)
    height += _LINE_HEIGHT * (len(heading) + len(footer))
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.suptitle("\n".join(heading), parse_math=False, fontsize="medium")
    figure.supxlabel("\n".join(footer), parse_math=False, fontsize="small", x=0.01, ha="left")
    return figure


def _distribution(axes: Axes, report: Report, klds: np.ndarray) -> None:
    axes.set(xlabel="KL divergence (nats)", ylabel="positions")
    positive = klds[klds > 0]
    if not len(positive):
        axes.text(0.5, 0.5, "KL is exactly 0 at every position", ha="center")
        return
    # The first bar also counts every smaller value, zeros included.
    low, high = float(np.percentile(positive, 0.5)) / 2, report.max_kld * 2
    axes.hist(klds.clip(min=low), np.geomspace(low, high, _BARS + 1).tolist(), color="#b4c7dc")
    axes.set_xscale("log")
    for place, (label, name) in enumerate(_MARKS.items()):
        value = getattr(report, name)
        axes.axvline(max(value, low), color=f"C{place}", linewidth=1, label=f"{label} {value:.2g}")
    axes.legend(frameon=False, fontsize="small", loc="upper left")


def _along_window(axes: Axes, tally: Tally) -> None:
    """Plots the mean KL of each stretch of positions, in a band of one standard error."""
    windows = tally.all.by_window()
    longest = max(map(len, windows))
    stretches = np.array_split(np.arange(longest), min(_POINTS, longest))
    means, errors = np.zeros((2, len(stretches)))
    for point, stretch in enumerate(stretches):
        parts = [klds[stretch[0] : stretch[-1] + 1] for klds in windows]
        sums = np.array([part.sum(dtype=np.float64) for part in parts])
        counts = np.array([len(part) for part in parts])
        error = window_stderr(sums, counts)  # Without an error, the band has a gap.
        means[point], errors[point] = sums.sum() / counts.sum(), np.nan if error is None else error
    context = [tally.min_context + stretch.mean() for stretch in stretches]
    axes.plot(context, means, marker=".")
    axes.fill_between(context, means - errors, means + errors, alpha=0.25, linewidth=0)
    axes.set(xlabel="tokens of context", ylabel="mean KL divergence (nats)", ylim=(0, None))
