"""`tokenshard generate`."""

import contextlib
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.api.fields import Heading
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.cli.batch import MAX_PENDING_BYTES, Result, run_batch
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.flags import default_note, flags_of
from tokenshard.cli.meter import meter
from tokenshard.cli.parser import flag_of
from tokenshard.cli.reply_files import ReplyFile
from tokenshard.cli.request_files import Entry, read_entries, read_lines
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.terminal import stderr
from tokenshard.cli.values import STANDARD, at_least, input_file, or_standard, output_stream
from tokenshard.cli.view import View
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

logger = logging.getLogger(__name__)

SUMMARY = "Run prompts, or a file of requests, and report each token's numbers."

_ARRAYS_ONLY = (
    "return_prompt_logits",
    "return_sample_logits",
    "prompt_logprob_token_ids",
    "return_routed_experts",
)


def parser() -> SettingsParser:
    parser = SettingsParser("generate", "MODEL (--prompt TEXT | --input FILE) [OPTIONS]", SUMMARY)
    parser.add(
        "--prompt",
        dest="prompts",
        action="append",
        default=[],
        metavar="TEXT",
        help="A prompt. Repeat the flag for several.",
    )
    parser.add(
        "--input",
        type=or_standard(input_file),
        metavar="FILE",
        help="JSON Lines of requests, or - for standard input. A line has prompt, token_ids or "
        "messages, and its sampling_params win over the flags. If neither gives max_tokens, it "
        "runs to the checkpoint's max_new_tokens or the end of the context.",
    )
    parser.add(
        "--output",
        type=or_standard(output_stream),
        metavar="FILE",
        help="Where replies go: JSON Lines, MessagePack for a .msgpack name, or - for standard "
        "output. By default --prompt shows a table of tokens, and --input prints JSON Lines.",
    )
    parser.add(
        "--resume", action="store_true", help="Keep the replies in --output, and run the rest."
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
    # Three names are in both structs. `--seed` is the request's, and these two are the engine's.
    by_engine = "return_sampling_mask", "logprobs_mode"
    parser.add_settings(
        *flags_of(SamplingParams, without=["output_kind", *by_engine]),
        *flags_of(EngineConfig, without=["seed", "enable_auto_tool_choice", "reasoning_parser"]),
    )
    return parser


def run(options: Namespace) -> int:
    settings, defaults = one_model(options), options.sampling
    prompts, source, resume = options.prompts, options.input, options.resume
    checked(SamplingParams, defaults, "sampling parameter")
    output = options.output or (STANDARD if source else None)
    _check_usage(prompts, source, output, resume, defaults)
    if output and output.resolve() == Path(str(settings.get("profile", ""))).resolve():
        raise ConfigError("--profile would overwrite --output")
    _warn_of_unused(settings, defaults)
    if (total := _count(prompts, source)) == 0:
        logger.warning("%s holds no requests", source)

    with contextlib.ExitStack() as stack:
        # An existing file is locked at once, so that a second run is refused before it loads the
        # model. A new file is made only after that, so that a failed start leaves nothing behind.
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
        for entry, result in run_batch(engine, entries, defaults, options.max_pending_bytes):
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
    return 1 if failed else 0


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

    # The weights are hashed while the workers load them. A ThreadPoolExecutor would wait for the
    # hash after Ctrl-C, and a ThreadPool does not.
    with stderr.status("Starting the workers"), ThreadPool(1) as pool:
        model = prepare(settings)
        hashing = pool.apply_async(identity.of_model, [model]) if stores_replies else None
        engine = stack.enter_context(contextlib.closing(Engine(model)))
        if hashing is None:
            return engine, None
        return engine, Fingerprints(engine, hashing.get().fingerprint, defaults)


def _check_usage(
    prompts: list[str],
    source: Path | None,
    output: Path | None,
    resume: bool,
    defaults: dict[str, Any],
) -> None:
    if not prompts and not source:
        raise ConfigError("give --prompt or --input")
    for name in _ARRAYS_ONLY:
        if defaults.get(name) and not output:
            raise ConfigError(f"{flag_of(name)} gives an array: add --output")
    if output is None or output == STANDARD:
        if resume:
            raise ConfigError("--resume needs an --output file")
    elif source and source != STANDARD and output.exists() and output.samefile(source):
        raise ConfigError("--output would overwrite --input")


def _warn_of_unused(settings: dict[str, Any], defaults: dict[str, Any]) -> None:
    if "spaces_between_special_tokens" in defaults:
        logger.warning("--spaces-between-special-tokens has no effect: no space is ever added")
    overrides = settings.get("override_generation_config")
    if isinstance(overrides, dict) and overrides.keys() - {"max_new_tokens"}:
        logger.warning(
            "only the max_new_tokens of --override-generation-config applies here; "
            "give the others as sampling flags"
        )


def _entries(
    stack: contextlib.ExitStack,
    prompts: list[str],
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


def _count(prompts: list[str], source: Path | None) -> int | None:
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
