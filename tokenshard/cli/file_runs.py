"""What `generate` and `run-batch` share: their flags, their start and their progress."""

import contextlib
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.api.fields import Heading
from tokenshard.cli.batch import MAX_PENDING_BYTES
from tokenshard.cli.flags import default_note
from tokenshard.cli.loading import loading
from tokenshard.cli.meter import meter
from tokenshard.cli.parser import Parser
from tokenshard.cli.reply_files import Kept, ReplyFile
from tokenshard.cli.request_files import add_column_flag, read_lines
from tokenshard.cli.terminal import stderr
from tokenshard.cli.values import STANDARD, at_least

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

logger = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    add_column_flag(parser)
    parser.add(
        "--resume", action="store_true", help="Keep the replies in the output, and run the rest."
    )
    parser.add(
        "--overwrite",
        action="store_true",
        help="Replace what the output holds. Without this or --resume, such a file is refused.",
    )
    parser.add(
        "--max-pending-bytes",
        heading=Heading.LIMITS,
        type=at_least(1),
        default=MAX_PENDING_BYTES,
        metavar="N",
        help="Start a line only while the unwritten results could not pass this size. Raise it if "
        f"lines with large outputs run too few at a time. {default_note(MAX_PENDING_BYTES)}",
    )


def check_output(options: Namespace, source: Path | None, output: Path | None) -> None:
    if options.resume and options.overwrite:
        raise ConfigError("give --resume or --overwrite, not both")
    if output is None or output == STANDARD:
        if options.resume:
            raise ConfigError("--resume needs an --output file")
        return
    for name, path in ("input", source), ("--config", options.config):
        if path not in (None, STANDARD) and output.exists() and output.samefile(path):
            raise ConfigError(f"the output would overwrite the {name} file")
    if output.resolve() == Path(str(options.engine.get("profile", ""))).resolve():
        raise ConfigError("--profile would overwrite --output")


def open_output(options: Namespace, output: Path) -> ReplyFile:
    return ReplyFile(output, resume=options.resume, overwrite=options.overwrite)


def count_lines(source: Path, check: Callable[[str], None] = lambda line: None) -> int | None:
    """`check` refuses the whole file before any reply is stored, since a resume would keep it."""
    if source == STANDARD or not source.is_file():  # A pipe can be read only once.
        return None
    count, place = 0, ""
    with source.open("rb") as file:
        try:
            for number, line in read_lines(file):
                count, place = count + 1, f"line {number}: "
                check(line)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{source}: {place}{error}") from error
    if not count:
        logger.warning("%s holds no requests", source)
    return count


def start_engine(
    stack: contextlib.ExitStack, settings: dict[str, Any], stores_replies: bool
) -> tuple["Engine", str]:
    """Returns the engine, and the fingerprint of its weights if stored replies need one."""
    # The weights are hashed while the workers load them. A ThreadPoolExecutor would wait for the
    # hash after Ctrl-C, and a ThreadPool does not.
    with stderr.status("Starting the workers"), ThreadPool(1) as pool:
        with loading():
            # These import torch, which bad usage should not have to wait for.
            from tokenshard.capture import identity
            from tokenshard.driver.engine import Engine
            from tokenshard.driver.startup.settings import prepare

            model = prepare(settings)
        hashing = pool.apply_async(identity.of_model, [model]) if stores_replies else None
        engine = stack.enter_context(contextlib.closing(Engine(model)))
        return engine, hashing.get().fingerprint if hashing else ""


def finish(
    engine: "Engine",
    problems: Iterable[str | None],
    kept: Kept,
    total: int | None,
    output: Path | None,
) -> int:
    """Shows the progress of a run, and returns its exit status.

    Taking an item of `problems` runs and writes an entry. The item says why the entry failed.
    """
    (done, failed), started = kept, time.monotonic()

    def summary() -> str:
        return _summary(engine, done, failed, time.monotonic() - started)

    # Results that go to the terminal show the progress themselves.
    on_terminal = output in (None, STANDARD) and sys.stdout.isatty()
    with meter("Generating", summary, draw=not on_terminal) as progress:
        progress(done, total)
        for problem in problems:
            if problem:
                logger.error("%s", problem)
            done, failed = done + 1, failed + bool(problem)
            progress(done, total)
        logger.info(summary())
    return 1 if failed else 0


def _summary(engine: "Engine", done: int, failed: int, seconds: float) -> str:
    stats = engine.stats()
    speed = stats.generated_tokens / max(seconds, 1e-9)
    text = f"{done} done, {failed} failed; {stats.generated_tokens} tokens at {speed:.0f} a second"
    if stats.acceptance_rate is not None:
        text += f"; {stats.acceptance_rate:.0%} of {stats.draft_tokens} drafts accepted"
    return text
