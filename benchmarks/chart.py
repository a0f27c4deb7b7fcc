"""Draws the README's chart from the files that `python -m benchmarks --json` wrote."""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.figures import OURS, short

_OURS, _FASTEST_PEER, _OTHER_PEER = "#1f6feb", "#6c757d", "#c5cbd1"


def draw(results: Sequence[Mapping[str, Any]]) -> Figure:
    """A row for each model and a column for each workload. A later result replaces an earlier."""
    panels = {
        (figure["model"], figure["name"]): figure
        for result in results
        for figure in result["figures"]
        if figure["part"] == "throughput"
    }
    if not panels:
        raise SystemExit("There is nothing to draw: the throughput part was not run.")
    processor, *others = {result["machine"]["name"] for result in results}
    if others:
        raise SystemExit(f"One chart cannot hold both {processor} and {others[0]}.")

    models, names = (list(dict.fromkeys(keys)) for keys in zip(*panels, strict=True))
    page = Figure(figsize=(11, 0.5 + 1.9 * len(models)), layout="constrained")
    page.supxlabel(
        f"Output tokens a second on {processor}.\n"
        "Bars are medians, and lines span the repeats. "
        f"On the rollouts, {OURS} also returns logprobs and masks; llama.cpp and OpenVINO do not.",
        fontsize=9,
        color="#555",
    )
    for model, row in zip(models, page.subfigures(len(models), squeeze=False)[:, 0], strict=True):
        figures = [panels.get((model, name)) for name in names]
        row.suptitle(_row_title(model, figures), x=0.01, ha="left", fontsize=10, weight="bold")
        for axes, figure in zip(
            row.subplots(1, len(names), squeeze=False)[0], figures, strict=True
        ):
            if figure:
                _panel(axes, figure)
            else:
                axes.set_axis_off()
    return page


def _row_title(model: str, figures: Sequence[Mapping[str, Any] | None]) -> str:
    title = model.rpartition("/")[2]
    for figure in filter(None, figures):
        if kld := figure["details"]["bfloat16_kld"]:
            return f"{title} (KL of {OURS}'s bfloat16 from its float32: {kld['mean']:.2g} nats)"
    return title


def _panel(axes: Axes, figure: Mapping[str, Any]) -> None:
    samples, fastest = figure["samples"], figure["details"]["fastest_peer"]
    labels = sorted(samples, key=lambda label: (not label.startswith(OURS), label.lower()))
    for label in labels:
        low, middle, high = (f(samples[label]) for f in (min, statistics.median, max))
        peer = _FASTEST_PEER if label == fastest else _OTHER_PEER
        colour = _OURS if label.startswith(OURS) else peer
        bars = axes.barh(label, middle, xerr=[[middle - low], [high - middle]], color=colour)
        axes.bar_label(bars, [short(middle)], padding=3, fontsize=9)
    title = figure["name"]
    if fastest and labels[0].startswith(OURS):
        title += f"\n{figure['value']:.2f}x {fastest.rpartition(' ')[0]}, the fastest peer"
    axes.set_title(title, fontsize=9, loc="right")
    axes.set(xlim=(0, 1.25 * max(map(max, samples.values()))), xticks=[])
    axes.tick_params(labelsize=9, length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def save(paths: Sequence[Path], output: Path) -> None:
    draw([json.loads(path.read_bytes()) for path in paths]).savefig(output, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="PNG")
    arguments = parser.parse_args()
    save(arguments.results, arguments.output)
