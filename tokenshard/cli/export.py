"""`tokenshard export`."""

import contextlib
from argparse import Namespace
from pathlib import Path

from tokenshard.api.errors import ConfigError
from tokenshard.cli import SUMMARIES
from tokenshard.cli.meter import meter
from tokenshard.cli.parser import Parser
from tokenshard.cli.result_files import OVERWRITE, ResultFile
from tokenshard.cli.values import output_file

_REMEDY = "no part of it is written, so export that file again"


def parser() -> Parser:
    parser = Parser(
        "export",
        "CAPTURE [--logits FILE] [--token-ids FILE]",
        f"{SUMMARIES['export']} CAPTURE is a folder that tokenshard capture wrote.",
    )
    parser.add(
        "--logits",
        type=output_file(".safetensors", ".npy"),
        metavar="FILE",
        help="Write float32 [positions, vocabulary] to this .safetensors or .npy file.",
    )
    parser.add(
        "--token-ids",
        type=output_file(),
        metavar="FILE",
        help="Write each window's ids to this JSON Lines file, for another engine to score.",
    )
    parser.add("--overwrite", action="store_true", help="Replace what these files hold.")
    return parser


def run(options: Namespace) -> int:
    if len(options.positionals) != 1:
        raise ConfigError(f"give one CAPTURE folder, not {len(options.positionals)}")
    paths = [path for path in (options.logits, options.token_ids) if path]
    if not paths:
        raise ConfigError("give --logits or --token-ids")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ConfigError("--logits and --token-ids name the same file")
    refusal = None if options.overwrite else OVERWRITE
    with contextlib.ExitStack() as stack:
        logits, token_ids = (
            stack.enter_context(ResultFile(path, refusal, _REMEDY)) if path else None
            for path in (options.logits, options.token_ids)
        )
        from tokenshard.capture.logits import export_logits, export_token_ids  # This imports torch.
        from tokenshard.capture.reader import Capture

        capture = Capture(Path(options.positionals[0]))
        if logits:
            with meter("Exporting") as progress, logits.replacing() as file:
                export_logits(capture, file, logits.path.suffix, progress)
        if token_ids:
            with token_ids.replacing() as file:
                export_token_ids(capture, file)
    return 0
