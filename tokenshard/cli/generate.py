"""`tokenshard generate`."""

import contextlib
import functools
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.cli import SUMMARIES, file_runs
from tokenshard.cli.batch import Result, run_batch
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.flags import flags_of
from tokenshard.cli.parser import flag_of
from tokenshard.cli.reply_files import Kept, generate_layout, write_reply
from tokenshard.cli.request_files import Entry, GenerateEntry, check_columns, read_entries
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.values import STANDARD, input_file, or_standard, output_stream
from tokenshard.cli.view import View
from tokenshard.driver.defaults import sampling_defaults
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

logger = logging.getLogger(__name__)


_GENERATION_SETTINGS = "generation_config", "override_generation_config"
_ARRAYS_ONLY = (
    "return_prompt_logits",
    "return_sample_logits",
    "prompt_logprob_token_ids",
    "return_routed_experts",
)


def parser() -> SettingsParser:
    parser = SettingsParser(
        "generate", "MODEL (--prompt TEXT | --input FILE) [OPTIONS]", SUMMARIES["generate"]
    )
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
    file_runs.add_flags(parser)
    # Three names are in both structs. `--seed` is the request's, and these two are the engine's.
    by_engine = "return_sampling_mask", "logprobs_mode"
    parser.add_settings(
        *flags_of(SamplingParams, without=["output_kind", *by_engine]),
        *flags_of(EngineConfig, without=["seed", "enable_auto_tool_choice"]),
    )
    return parser


def run(options: Namespace) -> int:
    settings, defaults = one_model(options), options.sampling
    prompts, source = options.prompts, options.input
    checked(SamplingParams, defaults, "sampling parameter")
    output = options.output or (STANDARD if source else None)
    _check_usage(prompts, source, output, defaults)
    file_runs.check_output(options, source, output)
    if "spaces_between_special_tokens" in defaults:
        logger.warning("--spaces-between-special-tokens has no effect: no space is ever added")
    check = functools.partial(check_columns, ignored=options.ignored_columns)
    lines = file_runs.count_lines(source, check) if source else 0
    total = None if lines is None else len(prompts) + lines

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(file_runs.open_output(options, output)) if output else None
        engine, weights = file_runs.start_engine(stack, settings, stores_replies=bool(file))
        defaults = _generation_defaults(options, engine) | defaults
        entries = _entries(stack, prompts, source, defaults, options.ignored_columns)
        results = run_batch(engine, entries, defaults, options.max_pending_bytes)
        if file:
            flags = defaults | _ignored_fields(options.ignored_columns)
            fingerprints = Fingerprints(engine, weights, flags)
            kept = file.start(entries, fingerprints, generate_layout(file.path))
            failures = (write_reply(file, e, result, fingerprints.of(e)) for e, result in results)
        else:
            kept, view = Kept(), _view(engine)
            failures = (_show(view, result) for _, result in results)
        problems = (failure.message if failure else None for failure in failures)
        return file_runs.finish(engine, problems, kept, total, output)


def _check_usage(
    prompts: list[str], source: Path | None, output: Path | None, defaults: dict[str, Any]
) -> None:
    if not prompts and not source:
        raise ConfigError("give --prompt or --input")
    for name in _ARRAYS_ONLY:
        if defaults.get(name) and not output:
            raise ConfigError(f"{flag_of(name)} gives an array: add --output")


def _generation_defaults(options: Namespace, engine: "Engine") -> dict[str, Any]:
    """The sampling parameters of a generation config that a flag gives.

    Those of a settings file are for the server. Stored replies were made without them, and resume.
    """
    given = sampling_defaults(engine.model.given_generation_config)
    if any(name.partition(".")[0] in _GENERATION_SETTINGS for name in vars(options)):
        return given
    if unused := sorted(given.keys() - options.sampling.keys()):
        flags = ", ".join(map(flag_of, unused))
        logger.warning("the sampling defaults in --config are the server's; here, give %s", flags)
    return {}


def _entries(
    stack: contextlib.ExitStack,
    prompts: list[str],
    source: Path | None,
    defaults: dict[str, Any],
    ignored: list[str],
) -> Iterator[GenerateEntry]:
    params = {"max_tokens": defaults.get("max_tokens", SamplingParams().max_tokens)}
    for number, prompt in enumerate(prompts, 1):
        request = GenerateRequest(prompt=prompt, sampling_params=params)
        yield Entry(
            f"prompt {number}", f"prompt-{number}", request, prompt, bool(params["max_tokens"])
        )
    if source:
        file = sys.stdin.buffer if source == STANDARD else stack.enter_context(source.open("rb"))
        yield from read_entries(file, ignored)


def _ignored_fields(columns: list[str]) -> dict[str, None]:
    """Ignoring any other column can only spare a line its refusal, so a resume may differ in it."""
    fields = *GenerateRequest.__struct_fields__, "prompt_token_ids"
    return dict.fromkeys(name for name in columns if name in fields)


def _view(engine: "Engine") -> View:
    tokenizer = engine.model.tokenizer
    return View(
        tokenizer.decode if tokenizer else None, logits=not engine.config.logprobs_mode.normalised
    )


def _show(view: View, result: Result | Failure) -> Failure | None:
    if isinstance(result, Failure):
        return result
    view.show(result.output)
    return None
