"""`tokenshard run-batch`."""

import asyncio
import contextlib
import logging
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.cli.flags import flags_of
from tokenshard.cli.meter import meter
from tokenshard.cli.request_files import read_lines
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.terminal import stderr
from tokenshard.cli.values import STANDARD, input_file, or_standard, output_file
from tokenshard.server.config import ServerConfig

if TYPE_CHECKING:
    from tokenshard.server.batch_file import Answer

logger = logging.getLogger(__name__)

SUMMARY = "Run a file of requests in OpenAI's batch format."


def parser() -> SettingsParser:
    parser = SettingsParser("run-batch", "MODEL -i FILE -o FILE [OPTIONS]", SUMMARY)
    parser.add(
        "-i",
        "--input-file",
        required=True,
        type=input_file,
        metavar="FILE",
        help="JSON Lines of custom_id, method, url and body.",
    )
    parser.add(
        "-o",
        "--output-file",
        required=True,
        type=or_standard(output_file()),
        metavar="FILE",
        help="Where an answer for each line goes, in order, or - for standard output.",
    )
    server = flags_of(
        ServerConfig, only=["return_tokens_as_token_ids", "enable_prompt_tokens_details"]
    )
    parser.add_settings(*flags_of(EngineConfig), *server)
    return parser


def run(options: Namespace) -> int:
    settings, source, target = one_model(options), options.input_file, options.output_file
    if target.exists() and target.samefile(source):
        raise ConfigError("--output-file would overwrite --input-file")
    total = None
    if source.is_file():  # A pipe can be read only once.
        with source.open("rb") as file:
            total = sum(1 for _ in read_lines(file))

    from tokenshard.driver.engine import Engine  # These import torch.
    from tokenshard.server.batch_file import BatchRunner

    with stderr.status("Starting the workers"):
        engine = Engine(settings)
    with (
        contextlib.closing(engine),
        source.open("rb") as file,
        _opened(target) as output,
    ):
        answers = BatchRunner(engine, ServerConfig(**options.server)).answers(read_lines(file))
        failed = asyncio.run(_write(answers, output, total))
    return 1 if failed else 0


def _opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    return contextlib.nullcontext(sys.stdout.buffer) if path == STANDARD else path.open("wb")


async def _write(answers: AsyncIterator["Answer"], output: IO[bytes], total: int | None) -> int:
    """Returns how many lines failed."""
    done = failed = 0

    def summary() -> str:
        return f"{done} done, {failed} failed"

    with meter("Running", summary) as progress:
        async for answer in answers:
            output.write(answer.line)
            output.flush()
            if answer.problem:
                logger.error("%s", answer.problem)
            done, failed = done + 1, failed + bool(answer.problem)
            progress(done, total)
    logger.info(summary())
    return failed
