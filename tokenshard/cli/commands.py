"""The commands as one group, and what they all need from the process."""

import io
import os
import signal
import sys

import click

from tokenshard.api.errors import CaptureError, ConfigError, InvalidRequestError, TokenshardError
from tokenshard.cli.capture import capture
from tokenshard.cli.export import export
from tokenshard.cli.generate import generate
from tokenshard.cli.kld import kld
from tokenshard.cli.run_batch import run_batch
from tokenshard.cli.serve import serve
from tokenshard.cli.terminal import printable, start_logging


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tokenshard")
def cli() -> None:
    """A tensor-parallel LLM engine that returns the numbers behind each token."""


cli.add_command(generate)
cli.add_command(serve)
cli.add_command(run_batch)
cli.add_command(capture)
cli.add_command(kld)
cli.add_command(export)


def run() -> None:
    """Exit with 0 when done, 1 if a request or the engine failed, 2 for bad usage or settings."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    start_logging()
    try:
        cli(prog_name="tokenshard")
    except (TokenshardError, OSError) as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        sys.exit(2 if isinstance(error, CaptureError | ConfigError | InvalidRequestError) else 1)
