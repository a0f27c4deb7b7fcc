"""`tokenshard kld`."""

import contextlib
import dataclasses
import importlib.util
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.fields import Heading
from tokenshard.capture.reader import Capture
from tokenshard.capture.report import FailedCandidate, Report
from tokenshard.cli import SUMMARIES, kld_view
from tokenshard.cli.capture import scoring_flags
from tokenshard.cli.flags import flags_of
from tokenshard.cli.kld_comparison import Comparison
from tokenshard.cli.kld_outputs import Outputs
from tokenshard.cli.loading import loading
from tokenshard.cli.parser import flag_of
from tokenshard.cli.settings import SettingsParser
from tokenshard.cli.terminal import printable
from tokenshard.cli.values import at_least, input_path, or_standard, output_file


def parser() -> SettingsParser:
    parser = SettingsParser(
        "kld",
        "(MODEL... | --logits PATH) --reference FOLDER [OPTIONS]",
        f"{SUMMARIES['kld']} It is taken over the whole vocabulary. Weights, activations and the "
        "KV cache are rounded as each checkpoint says.",
    )
    parser.add(
        "--reference",
        required=True,
        type=Path,
        metavar="FOLDER",
        help="The folder that tokenshard capture wrote.",
    )
    parser.add(
        "--logits",
        type=input_path,
        metavar="PATH",
        help="In place of MODEL: another engine's logits, as .safetensors, .npy or a folder of "
        "them.",
    )
    parser.add(
        "--min-context",
        type=at_least(1),
        default=1,
        metavar="N",
        help="Score only the tokens that have at least this many before them in their window. "
        "[default: %(default)s]",
    )
    parser.add(
        "--worst",
        type=at_least(0),
        default=5,
        metavar="N",
        help="How many of the worst positions to report. [default: %(default)s]",
    )
    parser.add(
        "--breakdown",
        action="store_true",
        help="Also give the KL of the weights alone, and then with activations, where a model "
        "rounds more than its weights. Each takes another run.",
    )
    parser.add(
        "--json",
        type=or_standard(output_file()),
        metavar="FILE",
        help="Write the report to this file, or with - to standard output in place of the table.",
    )
    parser.add(
        "--plot",
        type=output_file(".png", ".svg", ".pdf"),
        metavar="FILE",
        help="Draw KL to a .png, .svg or .pdf file: in detail for one MODEL, against size for "
        "several.",
    )
    parser.add(
        "--overwrite",
        action="store_true",
        help="Replace what --json and --plot hold. Without this, an earlier report or plot is kept "
        "under a numbered name, and any other file is refused.",
    )
    # Nothing is drafted here. These flags pass with a notice, so that the flags that made a capture
    # can also measure against it.
    drafts = flags_of(EngineConfig, only=[Heading.SPECULATION])
    parser.add_settings(
        *scoring_flags(),
        *(dataclasses.replace(flag, heading=None) for flag in drafts),
    )
    return parser


def run(options: Namespace) -> int:
    _check_usage(options)
    capture = Capture(options.reference)
    if options.min_context >= (longest := capture.manifest.longest):
        raise ConfigError(
            f"--min-context {options.min_context}: the capture's longest window has {longest} "
            "tokens, so nothing is left to score"
        )

    comparison = Comparison(capture, options.min_context, options.worst, options.breakdown)
    with Outputs(options.json, options.plot, options.overwrite) as outputs:
        if len(options.positionals) > 1:
            return _several(comparison, options.positionals, options.engine, outputs)
        _one(comparison, options.logits, options.engine, outputs)
    return 0


def _one(
    comparison: Comparison, logits: Path | None, settings: dict[str, Any], outputs: Outputs
) -> None:
    if logits:
        report, tally = comparison.of_logits(logits, settings.get("tokenizer"))
    else:
        with loading():
            from tokenshard.capture import scoring  # This imports torch.

            model = scoring.prepare(settings)
        report, tally = comparison.of_model(model)
    if not outputs.prints_json:
        kld_view.show_one(report)  # This comes first, so that a full disk does not lose the result.
    outputs.write_json(report)
    if outputs.has_plot:
        from tokenshard.capture.plot import one_candidate

        outputs.write_plot(one_candidate(_for_plot(report), tally))


def _several(
    comparison: Comparison, names: Sequence[str], settings: dict[str, Any], outputs: Outputs
) -> int:
    """What has been measured is kept, whether a later candidate fails or the run is cut short."""
    results: list[Report | FailedCandidate] = []
    reports: list[Report] = []
    try:
        for result in comparison.of_models(names, settings):
            results.append(result)
            if isinstance(result, Report):
                reports.append(result)
                if not outputs.prints_json:
                    with contextlib.suppress(OSError):  # The last write reports the error.
                        outputs.write_json(results)
    finally:
        if reports and not outputs.prints_json:
            kld_view.show_several(reports[0].reference, results)
        if results:
            outputs.write_json(results)
    if outputs.has_plot and reports:
        from tokenshard.capture.plot import against_size

        failed = [
            printable(result.candidate) for result in results if isinstance(result, FailedCandidate)
        ]
        outputs.write_plot(against_size([_for_plot(report) for report in reports], failed))
    return 0 if len(reports) == len(names) else 1


def _for_plot(report: Report) -> Report:
    names = {"reference": printable(report.reference), "candidate": printable(report.candidate)}
    return msgspec.structs.replace(report, **names)


def _check_usage(options: Namespace) -> None:
    given = [*(["config"] if options.config else []), *options.engine]
    for name in given:
        if options.logits and name != "tokenizer":
            option = "MODEL" if name == "model" else flag_of(name)
            raise ConfigError(f"{option} does not go with --logits, which runs no model")
        if len(options.positionals) > 1 and name in ("served_model_name", "profile"):
            raise ConfigError(f"{flag_of(name)} goes with one MODEL only")
    if options.logits and options.breakdown:
        raise ConfigError("--breakdown does not go with --logits, which runs no model")
    if not options.logits and "model" not in given:
        raise ConfigError("MODEL is missing: give a hub name or a folder, or --logits")
    paths = [path.resolve() for path in (options.logits, options.json, options.plot) if path]
    if len(set(paths)) < len(paths):
        raise ConfigError("--logits, --json and --plot must name different files")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: install tokenshard[plot]")
