"""`tokenshard kld`."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.capture import files
from tokenshard.capture.reader import Capture
from tokenshard.capture.report import FailedCandidate, Report
from tokenshard.cli import flags, kld_view
from tokenshard.cli.kld_comparison import Comparison
from tokenshard.cli.output_paths import OutputFile
from tokenshard.cli.terminal import printable

STANDARD = Path("-")


@click.command(cls=flags.Command, params=flags.engine_parameters())
@click.argument("more_models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--reference",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIRECTORY",
    help="What `tokenshard capture` wrote.",
)
@click.option(
    "--logits",
    type=click.Path(exists=True, path_type=Path),
    help="In place of MODEL: another engine's logits, as .safetensors, .npy or a folder of them.",
)
@click.option(
    "--min-context",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Score only the tokens that have at least this many before them in their window.",
)
@click.option(
    "--worst",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    help="How many of the worst positions to report.",
)
@click.option(
    "--json",
    "json_path",
    type=OutputFile(allow_dash=True),
    help="Write the report to this file, or with - to standard output in place of the table.",
)
@click.option(
    "--plot",
    type=OutputFile(".png", ".svg", ".pdf"),
    help="Draw KL to a .png, .svg or .pdf file: in detail for one MODEL, against size for several.",
)
def kld(
    more_models: tuple[str, ...],
    reference: Path,
    logits: Path | None,
    min_context: int,
    worst: int,
    json_path: Path | None,
    plot: Path | None,
    **values: Any,
) -> None:
    """Measure the KL divergence from a captured reference to each MODEL, over the whole vocabulary.

    Activations and the KV cache are never quantised, so this measures weight error only.
    """
    _check_usage(bool(more_models), logits, json_path, plot, values)
    settings = {} if logits else flags.engine_settings(values)
    capture = Capture(reference)
    if min_context >= (longest := capture.manifest.longest):
        message = f"The capture's longest window has {longest} tokens, so nothing is left to score."
        raise click.BadParameter(message, param_hint="--min-context")

    comparison = Comparison(capture, min_context, worst)
    if more_models:
        _several(comparison, [settings["model"], *more_models], settings, json_path, plot)
        return

    from tokenshard.capture import scoring  # This imports torch.

    if logits:
        report, tally = comparison.of_logits(logits, values["tokenizer"])
    else:
        report, tally = comparison.of_model(scoring.prepare(settings))
    if json_path != STANDARD:
        kld_view.show_one(report)  # This comes first, so that a full disk does not lose the result.
    _write_json(report, json_path)
    if plot:
        from tokenshard.capture.plot import one_candidate, save

        save(one_candidate(_for_plot(report), tally), plot)


def _several(
    comparison: Comparison,
    names: Sequence[str],
    settings: dict[str, Any],
    json_path: Path | None,
    plot: Path | None,
) -> None:
    """What has been measured is kept, whether a later candidate fails or the run is cut short."""
    results: list[Report | FailedCandidate] = []
    reports: list[Report] = []
    try:
        for result in comparison.of_models(names, settings):
            results.append(result)
            if isinstance(result, Report):
                reports.append(result)
                if json_path != STANDARD:
                    with contextlib.suppress(OSError):  # The last write, below, reports it.
                        _write_json(results, json_path)
    finally:
        if reports and json_path != STANDARD:
            kld_view.show_several(reports[0].reference, results)
        if results:
            _write_json(results, json_path)
    if plot and reports:
        from tokenshard.capture.plot import against_size, save

        failed = [
            printable(result.candidate) for result in results if isinstance(result, FailedCandidate)
        ]
        save(against_size([_for_plot(report) for report in reports], failed), plot)
    sys.exit(0 if len(reports) == len(names) else 1)


def _write_json(value: object, path: Path | None) -> None:
    encoded = msgspec.json.format(msgspec.json.encode(value)) + b"\n"
    if path == STANDARD:
        click.echo(encoded, nl=False)
    elif path:
        with files.replacing(path) as file:
            file.write(encoded)


def _for_plot(report: Report) -> Report:
    names = {"reference": printable(report.reference), "candidate": printable(report.candidate)}
    return msgspec.structs.replace(report, **names)


def _check_usage(
    several: bool,
    logits: Path | None,
    json_path: Path | None,
    plot: Path | None,
    values: dict[str, Any],
) -> None:
    if several:
        for name in flags.given(values, ["served_model_name", "profile"]):
            raise click.UsageError(f"--{name.replace('_', '-')} goes with one MODEL only.")
    if logits:
        for name in flags.given(
            values, {"config", *EngineConfig.__struct_fields__} - {"tokenizer"}
        ):
            option = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{option} does not go with --logits, which runs no model.")
    taken = [path.resolve() for path in (logits, json_path, plot) if path]
    if len(set(taken)) < len(taken):
        raise click.UsageError("--logits, --json and --plot must name different files.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib: install tokenshard[plot].")
