"""Chooses the command, sets up the process for it, and turns its end into an exit status."""

import argparse
import importlib
import io
import os
import signal
import sys
from types import ModuleType

from tokenshard import __version__
from tokenshard.api.errors import CaptureError, ConfigError, InvalidRequestError, TokenshardError
from tokenshard.cli import SUMMARIES

_SUMMARY = "A tensor-parallel LLM engine that returns the numbers behind each token."


def run(command: ModuleType, words: list[str]) -> int:
    """0 when done, 1 if a request or the engine failed, 2 for bad usage or settings."""
    from tokenshard.cli.terminal import printable, start_logging  # `choose` does without rich.

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    start_logging()
    try:
        return command.run(command.parser().parse(words))
    except (TokenshardError, OSError) as error:
        if not isinstance(error, BrokenPipeError):  # Then the reader, such as `head`, has enough.
            print(f"error: {printable(str(error))}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # The flush at exit must not fail as well.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2 if isinstance(error, CaptureError | ConfigError | InvalidRequestError) else 1


def choose(words: list[str]) -> ModuleType:
    """The module of the command that the first word names. No other command is imported."""
    commands = "".join(f"\n  {name:<12}{summary}" for name, summary in SUMMARIES.items())
    parser = argparse.ArgumentParser(
        "tokenshard",
        "%(prog)s COMMAND [OPTIONS]",
        f"{_SUMMARY}\n\nCommands:{commands}",
        "tokenshard COMMAND --help lists the options of a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("command", nargs="?", choices=SUMMARIES, help=argparse.SUPPRESS)
    options = parser.add_argument_group("Options")
    options.add_argument("-h", "--help", action="help", help="Show this help.")
    version = f"tokenshard, version {__version__}"
    options.add_argument("--version", action="version", version=version, help="Show the version.")
    name = parser.parse_args(words).command or parser.exit(2, parser.format_help())
    return importlib.import_module(f"tokenshard.cli.{name.replace('-', '_')}")
