"""`tokenshard generate`."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.cli import flags
from tokenshard.cli.batch import MAX_PENDING_BYTES, Result, run_batch
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.meter import meter
from tokenshard.cli.reply_files import STANDARD, ReplyFile
from tokenshard.cli.request_files import Entry, read_entries, read_lines
from tokenshard.cli.terminal import stderr
from tokenshard.cli.view import View
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

logger = logging.getLogger(__name__)

_SAMPLING = [
    name
    for name in SamplingParams.__struct_fields__
    if name == "seed" or name not in (*EngineConfig.__struct_fields__, "output_kind")
]
_ARRAYS_ONLY = (
    "return_prompt_logits",
    "return_sample_logits",
    "prompt_logprob_token_ids",
    "return_routed_experts",
)


@click.command(
    cls=flags.Command,
    params=[
        *flags.engine_parameters(skip=["seed"]),
        *flags.flags_for(SamplingParams, set(SamplingParams.__struct_fields__) - set(_SAMPLING)),
    ],
)
@click.option("--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt (repeatable).")
@click.option(
    "--input",
    "source",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="JSON Lines of generate requests, or - for standard input. Sampling flags are defaults. "
    "Without max_tokens, a line runs to the checkpoint's max_new_tokens or the context's end.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    help="Where replies go: JSON Lines, MessagePack for a .msgpack name, or - for standard output.",
)
@click.option("--resume", is_flag=True, help="Keep the replies in --output, and run the rest.")
@click.option(
    "--max-pending-bytes",
    type=click.IntRange(min=1),
    default=MAX_PENDING_BYTES,
    show_default=True,
    help="Start a line only while the unwritten results could not pass this size. "
    "Raise it if lines with large outputs run too few at a time.",
)
def generate(
    prompts: tuple[str, ...],
    source: Path | None,
    output: Path | None,
    resume: bool,
    max_pending_bytes: int,
    **values: Any,
) -> None:
    """Run prompts, or a file of requests, on MODEL: a hub name or a folder."""
    settings, defaults = flags.engine_settings(values), flags.given(values, _SAMPLING)
    checked(SamplingParams, defaults, "sampling parameter")
    output = output or (STANDARD if source else None)
    _check_usage(prompts, source, output, resume, defaults)
    if output and output.resolve() == Path(str(settings.get("profile", ""))).resolve():
        raise click.UsageError("--profile would overwrite --output.")
    if (total := _count(prompts, source)) == 0:
        logger.warning("%s holds no requests", source)

    with contextlib.ExitStack() as stack:
        # An existing file is locked at once, so that a second run is refused before it loads the
        # model. A new one is made only after that, so that a failed start leaves nothing behind.
        file = stack.enter_context(ReplyFile(output)) if output and output.exists() else None
        engine, fingerprints = _start(stack, settings, defaults, stores_replies=bool(output))
        entries = _entries(stack, prompts, source, defaults)
        done = failed = 0
        if output and fingerprints:
            file = file or stack.enter_context(ReplyFile(output))
            done, failed = file.start(entries, fingerprints, resume)
        view, started = _view(engine), time.monotonic()

        def summary() -> str:
            return _summary(engine, done, failed, time.monotonic() - started)

        # Results that go to the terminal show the progress themselves.
        on_terminal = output in (None, STANDARD) and sys.stdout.isatty()
        progress = stack.enter_context(meter("Generating", summary, draw=not on_terminal))
        progress(done, total)
        for entry, result in run_batch(engine, entries, defaults, max_pending_bytes):
            failure = result if isinstance(result, Failure) else None
            if file and fingerprints:
                failure = file.write(entry, result, fingerprints.of(entry))
            elif isinstance(result, Result):
                view.show(result.output)
            if failure:
                logger.error(failure.message)
            done, failed = done + 1, failed + bool(failure)
            progress(done, total)
        logger.info(summary())
    sys.exit(1 if failed else 0)


def _start(
    stack: contextlib.ExitStack,
    settings: dict[str, Any],
    defaults: dict[str, Any],
    stores_replies: bool,
) -> tuple["Engine", Fingerprints | None]:
    # These import torch, which bad usage should not have to wait for.
    from tokenshard.capture import identity
    from tokenshard.driver.engine import Engine
    from tokenshard.driver.startup.settings import prepare

    # The weights are hashed while the workers load them. Unlike an executor's, this pool's thread
    # is not waited for after Ctrl-C.
    with stderr.status("Starting the workers"), ThreadPool(1) as pool:
        model = prepare(settings)
        hashing = pool.apply_async(identity.of_model, [model]) if stores_replies else None
        engine = stack.enter_context(contextlib.closing(Engine(model)))
        if hashing is None:
            return engine, None
        return engine, Fingerprints(engine, hashing.get().fingerprint, defaults)


def _check_usage(
    prompts: tuple[str, ...],
    source: Path | None,
    output: Path | None,
    resume: bool,
    defaults: dict[str, Any],
) -> None:
    if not prompts and not source:
        raise click.UsageError("Give --prompt or --input.")
    for name in _ARRAYS_ONLY:
        if defaults.get(name) and not output:
            raise click.UsageError(f"--{name.replace('_', '-')} gives an array: add --output.")
    if output is None or output == STANDARD:
        if resume:
            raise click.UsageError("--resume needs an --output file.")
    elif not os.access(output if output.exists() else output.parent, os.W_OK):
        raise click.UsageError(f"Cannot write {output}: its folder is missing or read-only.")
    elif source and source != STANDARD and output.exists() and output.samefile(source):
        raise click.UsageError("--output would overwrite --input.")


def _entries(
    stack: contextlib.ExitStack,
    prompts: tuple[str, ...],
    source: Path | None,
    defaults: dict[str, Any],
) -> Iterator[Entry]:
    params = {"max_tokens": defaults.get("max_tokens", SamplingParams().max_tokens)}
    for number, prompt in enumerate(prompts, 1):
        request = GenerateRequest(prompt=prompt, sampling_params=params)
        yield Entry(f"prompt {number}", f"prompt-{number}", request, prompt)
    if source:
        yield from read_entries(
            sys.stdin.buffer if source == STANDARD else stack.enter_context(source.open("rb"))
        )


def _count(prompts: tuple[str, ...], source: Path | None) -> int | None:
    if source is None:
        return len(prompts)
    if source == STANDARD or not source.is_file():  # A pipe can be read only once.
        return None
    with source.open("rb") as file:
        try:
            return len(prompts) + sum(1 for _ in read_lines(file))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{source}: {error}") from error


def _view(engine: "Engine") -> View:
    tokenizer = engine.model.tokenizer
    return View(
        tokenizer.decode if tokenizer else None, logits=not engine.config.logprobs_mode.normalised
    )


def _summary(engine: "Engine", done: int, failed: int, seconds: float) -> str:
    stats = engine.stats()
    speed = stats.generated_tokens / max(seconds, 1e-9)
    text = f"{done} done, {failed} failed; {stats.generated_tokens} tokens at {speed:.0f} a second"
    if stats.acceptance_rate is not None:
        text += f"; {stats.acceptance_rate:.0%} of {stats.draft_tokens} drafts accepted"
    return text
