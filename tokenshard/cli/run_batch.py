"""`tokenshard run-batch`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from tokenshard.api.config import EngineConfig
from tokenshard.cli import SUMMARIES, file_runs
from tokenshard.cli.batch import run_in_window
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.flags import flags_of
from tokenshard.cli.reply_files import batch_layout, batch_request_id
from tokenshard.cli.request_files import Entry, read_lines
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.values import input_file, or_standard, output_stream
from tokenshard.driver.defaults import sampling_defaults
from tokenshard.server.config import ServerConfig

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine
    from tokenshard.server.batch_file import BatchRoutes, Line


_SERVER_SETTINGS = "return_tokens_as_token_ids", "enable_prompt_tokens_details"


def parser() -> SettingsParser:
    parser = SettingsParser("run-batch", "MODEL -i FILE -o FILE [OPTIONS]", SUMMARIES["run-batch"])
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
        type=or_standard(output_stream),
        metavar="FILE",
        help="Where an answer for each line goes, in order, or - for standard output.",
    )
    file_runs.add_flags(parser)
    server = flags_of(ServerConfig, only=_SERVER_SETTINGS)
    parser.add_settings(*flags_of(EngineConfig), *server)
    return parser


def run(options: Namespace) -> int:
    settings, source, output = one_model(options), options.input_file, options.output_file
    file_runs.check_output(options, source, output)
    total = file_runs.count_lines(source)

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(file_runs.open_output(options, output))
        engine, weights = file_runs.start_engine(stack, settings, stores_replies=True)
        from tokenshard.server import batch_file  # This imports torch.

        config = ServerConfig(**options.server)
        routes = stack.enter_context(
            batch_file.BatchRoutes(engine, config, options.ignored_columns)
        )
        entries = _entries(routes, stack.enter_context(source.open("rb")))
        fingerprints = Fingerprints(engine, weights, _defaults(engine, config))
        kept = file.start(entries, fingerprints, batch_layout())

        def problems() -> Iterator[str | None]:
            for entry, respond, outputs in run_in_window(
                engine, entries, lambda e: routes.admit(e.request), options.max_pending_bytes
            ):
                response = respond(outputs)
                file.append(batch_file.encode(entry.request, response, fingerprints.of(entry)))
                yield f"{entry.place}: {response.failure.message}" if response.failure else None

        return file_runs.finish(engine, problems(), kept, total, output)


def _entries(routes: "BatchRoutes", file: BinaryIO) -> Iterator[Entry["Line"]]:
    for number, text in read_lines(file):
        line = routes.read(number, text)
        request_id = batch_request_id(line.custom_id)
        yield Entry(f"line {number}", request_id, line, text, line.has_max_tokens)


def _defaults(engine: "Engine", config: ServerConfig) -> dict[str, Any]:
    """What decides an answer of the OpenAI routes, and no reply of `generate`."""
    return sampling_defaults(engine.model.generation_config) | {
        "enable_auto_tool_choice": engine.config.enable_auto_tool_choice,
        "reasoning_parser": engine.config.reasoning_parser,
        **{name: getattr(config, name) for name in _SERVER_SETTINGS},
    }
