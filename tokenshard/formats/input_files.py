"""Reads the files that users bring: requests, texts and settings."""

import io
import itertools
import json
import logging
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import LACKING, OTHER_NAMES, is_empty, typo_of

logger = logging.getLogger(__name__)

JSON_LINES = "the file must be JSON Lines, with one whole value a line"

# Other engines and APIs act on these, so a file that has them expects another result.
_UNSUPPORTED = {
    *LACKING,
    *OTHER_NAMES,
    *("system", "chat_template", "lora_request", "multi_modal_data", "features", "prompt_embeds"),
}
_MOST_WARNINGS = 20


def as_text(file: BinaryIO) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Any line end reads as \\n."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]))


def json_lines(text: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers.

    Raises InvalidRequestError if the file is one JSON document that is spread over many lines.
    """
    # Joining files leaves a byte order mark at the start of any line.
    numbered = ((number, line.lstrip("\ufeff")) for number, line in enumerate(text, 1))
    lines = ((number, line.rstrip()) for number, line in numbered if line.strip())
    head = list(itertools.islice(lines, 2))
    if len(head) == 2:
        (_, first), (_, second) = head
        if first.strip() in ("[", "{", "[{") and (second[0].isspace() or second.endswith(",")):
            kind = "array" if "[" in first else "object"
            raise InvalidRequestError(f"a JSON {kind} spans several lines; {JSON_LINES}")
    return ((number, line.lstrip()) for number, line in itertools.chain(head, lines))


class ExtraColumns:
    """Drops the columns that a data set has beside a request's fields, and names each once."""

    def __init__(self, fields: Collection[str]) -> None:
        self._fields = fields
        self._named: set[str] = set()

    def drop(self, row: Mapping[str, Any], place: str) -> dict[str, Any]:
        """A column that seems meant to change the result stays, and validation refuses it."""
        kept = {}
        for name, value in row.items():
            if name in self._fields or (not is_empty(value) and self._seems_meant(name, row)):
                kept[name] = value
            elif name not in self._named and len(self._named) < _MOST_WARNINGS:
                self._named.add(name)
                logger.warning("%s: the column %s is not used", place, reprlib.repr(name))
        return kept

    def _seems_meant(self, name: str, row: Mapping[str, Any]) -> bool:
        # Flattening a table gives columns such as `sampling_params.top_k`.
        stem = name.strip().lower().partition(".")[0]
        absent = [field for field in self._fields if field not in row]
        if stem in _UNSUPPORTED or stem in self._fields:
            return True
        return typo_of(stem, absent) is not None
