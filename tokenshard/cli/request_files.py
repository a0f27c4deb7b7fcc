"""Reads a file of generate requests, one line at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Generic, TypeVar

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.prompts import with_our_names
from tokenshard.cli.parser import Parser
from tokenshard.formats import input_files
from tokenshard.formats.input_files import JSON_LINES, ExtraColumns, without_columns
from tokenshard.formats.requests import GenerateRequest, as_request_id, has_input, parse_json
from tokenshard.utils import without_nulls

T = TypeVar("T")

# A column that names a sampling parameter is kept, so that validation says where it belongs.
_FIELDS = {*GenerateRequest.__struct_fields__, *SamplingParams.__struct_fields__}


@dataclass(frozen=True)
class Entry(Generic[T]):
    """A line of the input, or a --prompt."""

    place: str  # Where the entry came from, such as "line 3".
    request_id: str
    request: T
    text: str  # The line or prompt as the user wrote it.
    has_max_tokens: bool = False


GenerateEntry = Entry[GenerateRequest | InvalidRequestError]


def add_column_flag(parser: Parser) -> None:
    parser.add(
        "--ignore-column",
        dest="ignored_columns",
        action="append",
        default=[],
        metavar="NAME",
        help="Leave this column of JSON Lines out. Repeat the flag for several. Without it, a "
        "column that seems to hold part of an example is refused.",
    )


def read_lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    text = input_files.as_text(file)
    # Bytes that do not decode must fail their own line only. Either handler makes it bad JSON.
    is_utf8 = text.encoding.startswith("utf-8")
    text.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
    return input_files.json_lines(text)


def read_entries(file: BinaryIO, ignored: Collection[str] = ()) -> Iterator[GenerateEntry]:
    columns = ExtraColumns(_FIELDS)
    for number, line in read_lines(file):
        place, request_id = f"line {number}", f"line-{number}"
        request: GenerateRequest | InvalidRequestError
        try:
            row = _parse_row(line, ignored)
            if isinstance(given := as_request_id(row.get("request_id")), str):
                request_id = given
            # In a row with no input, an unknown column is probably the input under another name.
            request = GenerateRequest.parse(columns.drop(row, place) if has_input(row) else row)
            if request.stream or request.stream_options:
                raise InvalidRequestError("stream does not apply to a file", "stream")
        except InvalidRequestError as error:
            request = error
        params = request.sampling_params if isinstance(request, GenerateRequest) else None
        yield Entry(place, request_id, request, line, bool(params and params.get("max_tokens")))


def check_columns(line: str, ignored: Collection[str]) -> None:
    """Raises InvalidRequestError if a column holds part of the example, and for no other fault."""
    try:
        row = _parse_row(line, ignored)
    except InvalidRequestError:
        return  # Such a line gets its own error reply.
    if has_input(row):
        ExtraColumns(_FIELDS).labels(row)


def _parse_row(line: str, ignored: Collection[str]) -> dict[str, Any]:
    try:
        row = parse_json(line.encode(errors="surrogateescape"))
    except InvalidRequestError as error:
        if line.startswith("{") and line.endswith("}"):
            raise
        raise InvalidRequestError(f"{error}; {JSON_LINES}") from error
    row = with_our_names(without_nulls(without_columns(row, ignored)))
    if isinstance(params := row.get("sampling_params"), dict):
        row["sampling_params"] = without_nulls(params)  # So that the sampling flags apply.
    return row
