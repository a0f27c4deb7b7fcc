"""Reads requests one line at a time, however the file was saved."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from tokenshard.schema.bodies import GenerateRequest, parse_json
from tokenshard.schema.errors import InvalidRequestError

_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Entry:
    place: str  # where it came from, such as "line 3"
    request_id: str
    request: GenerateRequest | InvalidRequestError
    text: str  # as the user wrote it


def read_lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bytes that do not decode are kept."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    start = buffered.peek(4)
    wide = next((name for bom, name in _WIDE_ENCODINGS.items() if start.startswith(bom)), None)
    text = io.TextIOWrapper(buffered, wide or "utf-8", "replace" if wide else "surrogateescape")
    for number, line in enumerate(text, 1):
        # Joining files leaves a byte order mark at the start of any line.
        if content := line.lstrip("\ufeff").strip():
            yield number, content


def read_entries(file: BinaryIO) -> Iterator[Entry]:
    for number, line in read_lines(file):
        request_id = f"line-{number}"
        request: GenerateRequest | InvalidRequestError
        try:
            body = parse_json(line.encode(errors="surrogateescape"))
            if isinstance(body.get("request_id"), str):
                request_id = body["request_id"]
            request = GenerateRequest.parse(body)
            if request.stream or request.stream_options:
                raise InvalidRequestError("stream does not apply to a file", "stream")
        except InvalidRequestError as error:
            request = error
        yield Entry(f"line {number}", request_id, request, line)
