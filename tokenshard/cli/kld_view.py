"""KL reports on the terminal."""

import functools
import textwrap
from collections.abc import Callable, Sequence

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenshard.capture.report import PART_NAMES, FailedCandidate, Figures, Part, Position, Report
from tokenshard.capture.statement import mean_with_error, what_was_measured
from tokenshard.cli.terminal import printable

_UNLIMITED_WIDTH = 10_000
_ROWS: dict[str, Callable[[Figures], str]] = {
    "Scored tokens": lambda f: f"{f.tokens:,}",
    "Perplexity, reference": lambda f: f"{f.reference_perplexity:,.4f}",
    "  candidate": lambda f: f"{f.candidate_perplexity:,.4f}",
    "  ratio": lambda f: f"{f.perplexity_ratio:,.5f}",
    "KL in nats, mean": lambda f: f"{f.mean_kld:.4g}",
    "  its standard error": lambda f: "" if f.windows == 1 else f"{f.mean_kld_window_stderr:.2g}",
    "  median": lambda f: f"{f.median_kld:.4g}",
    "  90th percentile": lambda f: f"{f.p90_kld:.4g}",
    "  99th percentile": lambda f: f"{f.p99_kld:.4g}",
    "  99.9th percentile": lambda f: f"{f.p999_kld:.4g}",
    "  maximum": lambda f: f"{f.max_kld:.4g}",
    "Change in p(true token), mean": lambda f: f"{f.mean_delta_p:+.3%}",
    "  root mean square": lambda f: f"{f.rms_delta_p:.3%}",
    "Same top token": lambda f: f"{f.same_top_token:.2%}",
}
_COLUMNS: dict[str, Callable[[Report], str]] = {
    "Size": lambda r: filesize.decimal(r.size_bytes or 0),
    "Mean KL\nin nats": mean_with_error,
    "99th\npercentile": lambda r: f"{r.p99_kld:.3g}",
    "Same top\ntoken": _ROWS["Same top token"],
    "Perplexity\nratio": _ROWS["  ratio"],
}


def show_one(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Reference  {_line(report.reference)}", soft_wrap=True)
    console.print(f"Candidate  {_line(report.candidate)}", soft_wrap=True)
    console.print()
    console.print(_table(report))
    _state(console, [report])
    if report.worst:
        console.print("\nWorst positions, with the true token in brackets", style="bold")
    for position in report.worst:
        console.print(_position(position), soft_wrap=True)


def show_several(reference: str, results: Sequence[Report | FailedCandidate]) -> None:
    """Shows a row for each result, in the order given."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Reference  {_line(reference)}\n", soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Candidate", overflow="fold")
    reports = [result for result in results if isinstance(result, Report)]
    columns = _COLUMNS | _breakdown_columns(reports)
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    for result in results:
        cells = [c(result) for c in columns.values()] if isinstance(result, Report) else ["failed"]
        table.add_row(Text(_line(result.candidate)), *cells)
    if not console.is_terminal:  # A file or a pipe has room for whole names.
        console.width = _UNLIMITED_WIDTH
    console.print(table)
    _state(console, reports)


def _breakdown_columns(reports: Sequence[Report]) -> dict[str, Callable[[Report], str]]:
    def cell(part: Part, report: Report) -> str:
        mean = (report.breakdown or {}).get(part)
        return "" if mean is None else f"{mean:.4g}"

    return {
        textwrap.fill(f"KL, {name}", 12): functools.partial(cell, part)
        for part, name in PART_NAMES.items()
        if any(part in (report.breakdown or {}) for report in reports)
    }


def _state(console: Console, reports: Sequence[Report]) -> None:
    console.print()
    for sentence in what_was_measured(reports):
        console.print(_line(sentence), soft_wrap=True)


def _table(report: Report) -> Table:
    columns: dict[str, Figures] = {"All": report}
    if report.text and report.generated:
        columns |= {"Text": report.text, "Generated": report.generated}
    table = Table("", box=box.SIMPLE_HEAD, show_header=len(columns) > 1, show_edge=False)
    table.pad_edge = False
    for title in columns:
        table.add_column(title, justify="right", overflow="fold")
    for label, cell in _ROWS.items():
        table.add_row(label, *map(cell, columns.values()))
    if report.breakdown:
        table.add_row("Mean KL by what is rounded")
        for part, mean in report.breakdown.items():
            table.add_row(f"  {PART_NAMES[part]}", f"{mean:.4g}")
    return table


def _position(at: Position) -> Text:
    tops = f"[{_line(at.reference_top.text)}] -> [{_line(at.candidate_top.text)}]"
    return Text.assemble(
        f"{at.kld:<9.4g} {_line(at.context)}",
        (f"[{_line(at.token.text)}]", "bold"),
        (
            f"\n{'':10}window {at.window}, token {at.position}: "
            f"p {at.reference_p:.3g} -> {at.candidate_p:.3g}, top token {tops}",
            "dim",
        ),
    )


def _line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")
