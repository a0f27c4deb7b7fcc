"""`tokenshard capture`."""

import dataclasses
import logging
from argparse import BooleanOptionalAction, Namespace

from rich import filesize

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.fields import Heading
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.capture.manifest import WINDOWING, Recipe
from tokenshard.cli import SUMMARIES
from tokenshard.cli.flags import Flag, flags_of
from tokenshard.cli.loading import loading
from tokenshard.cli.meter import meter
from tokenshard.cli.parser import flag_of
from tokenshard.cli.request_files import add_column_flag
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.terminal import printable
from tokenshard.cli.values import at_least, input_file, output_folder

logger = logging.getLogger(__name__)


_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "ignore_eos"
_SCORING_SETTINGS = (
    *(Heading.MODEL, Heading.DEVICES, Heading.SCHEDULING, Heading.FAILURES, Heading.LOGS),
    *("lora", "trust_remote_code"),
)
_OTHER_SETTINGS = (
    *(Heading.SPECULATION, Heading.EXTENSIONS),
    *("chat_template", "default_chat_template_kwargs", "max_output_bytes"),
)
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"


def parser() -> SettingsParser:
    parser = SettingsParser(
        "capture", "MODEL --text FILE --output FOLDER [OPTIONS]", SUMMARIES["capture"]
    )
    parser.add(
        "--text",
        required=True,
        type=input_file,
        metavar="FILE",
        help="Plain text, or JSON Lines of prompts, chats or token ids.",
    )
    parser.add(
        "--jsonl",
        action=BooleanOptionalAction,
        help="Whether --text is JSON Lines. By default it is if named .jsonl, .ndjson or .json.",
    )
    add_column_flag(parser)
    parser.add(
        "--output",
        required=True,
        type=output_folder,
        metavar="FOLDER",
        help="A new or empty folder, or one with an interrupted capture to resume.",
    )
    parser.add(
        "--context",
        type=at_least(2, most=10_000_000),
        metavar="N",
        help="Cut the text, or each line that is no chat, into windows of this many tokens. By "
        "default a line is one window, and a text's windows have 512, or twice the index_topk of "
        "a model with an indexer.",
    )
    parser.add(
        "--generate",
        type=at_least(1),
        metavar="N",
        help="Let the model continue each window by up to this many tokens, and capture those too. "
        "Sampling, speculation and extensions apply to these tokens alone.",
    )
    parser.add(
        "--teacher-top-k",
        type=at_least(1),
        metavar="N",
        help="Also store this many of each position's best ids and logprobs, for distillation.",
    )
    parser.add(
        "--hidden-states",
        action=BooleanOptionalAction,
        default=True,
        help="Store what kld and export need. Teacher scores alone are much smaller. [default: on]",
    )
    parser.add(
        "--shard-tokens",
        type=at_least(1),
        default=8192,
        metavar="N",
        help="Write a shard after about this many tokens. An interruption loses at most one shard. "
        "[default: %(default)s]",
    )
    parser.add(
        "--seed",
        heading=Heading.SAMPLING,
        type=at_least(0),
        metavar="N",
        help="Window i uses seed + i. [default: 0]",
    )
    sampling = flags_of(SamplingParams, only=_SAMPLING)
    parser.add_settings(
        *(dataclasses.replace(flag, heading=Heading.SAMPLING) for flag in sampling),
        *scoring_flags(),
        *flags_of(EngineConfig, only=_OTHER_SETTINGS),
    )
    return parser


def scoring_flags() -> list[Flag]:
    """The settings of an engine that only scores windows, as it does for `kld`."""
    flags = {flag.name: flag for flag in flags_of(EngineConfig, only=_SCORING_SETTINGS)}
    text = "Keep KV blocks for reuse. It is off here, since every position must be computed."
    flags["enable_prefix_caching"] = dataclasses.replace(flags["enable_prefix_caching"], help=text)
    return list(flags.values())


def run(options: Namespace) -> int:
    settings, recipe = one_model(options), _recipe(options)
    text, output, shard_tokens = options.text, options.output, options.shard_tokens
    jsonl = text.suffix.lower() in _JSON_SUFFIXES if options.jsonl is None else options.jsonl
    if options.ignored_columns and not jsonl:
        raise ConfigError("--ignore-column needs JSON Lines: add --jsonl")

    with meter("Capturing") as progress:
        with loading():
            from tokenshard.capture import corpus, record, scoring, writer  # These import torch.

            begun, ignored = writer.check_folder(output), options.ignored_columns
            model = scoring.prepare(settings, generates=bool(recipe.generate))
        with corpus.open_corpus(text, jsonl, model, recipe, ignored, begun) as windows:
            try:
                made = record.record(model, windows, output, shard_tokens, progress)
            except KeyboardInterrupt:
                logger.info("Interrupted. Finished shards are kept, and the same command resumes.")
                raise
    size = (
        f"{made.positions:,} positions in {made.windows:,} windows, {filesize.decimal(made.bytes)}"
    )
    print(f"{printable(str(output))}: {size}")
    return 0


def _recipe(options: Namespace) -> Recipe:
    sampling = options.sampling | ({} if options.seed is None else {"seed": options.seed})
    if sampling and not options.generate:
        name = next(iter(sampling))
        hint = "; for teacher scores, use --teacher-top-k" if name == "top_k" else ""
        raise ConfigError(f"{flag_of(name)} needs --generate{hint}")
    checked(SamplingParams, sampling, "sampling parameter")
    if not options.hidden_states and not options.teacher_top_k:
        raise ConfigError("--no-hidden-states leaves nothing to store: add --teacher-top-k")
    # A manifest keeps the order of these keys, which must not depend on the order of the flags.
    ordered = {name: sampling[name] for name in (*_SAMPLING, "seed") if name in sampling}
    return Recipe(
        context=options.context or 0,
        windowing=WINDOWING,
        generate=options.generate or 0,
        sampling={"seed": 0} | ordered if options.generate else {},
        teacher_top_k=options.teacher_top_k or 0,
        hidden_states=options.hidden_states,
    )
