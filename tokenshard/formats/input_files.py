"""Reads the files that users bring: requests, texts and settings."""

import io
import itertools
import json
import logging
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import LACKING, OTHER_NAMES, is_empty, typo_of
from tokenshard.formats.example_parts import is_request_part

logger = logging.getLogger(__name__)

JSON_LINES = "the file must be JSON Lines, with one whole value a line"

# Other engines and APIs act on these columns, so dropping one would give an unexpected result.
_UNSUPPORTED = {
    *LACKING,
    *OTHER_NAMES,
    *("system", "chat_template", "lora_request", "multi_modal_data", "features", "prompt_embeds"),
}
_MOST_WARNINGS = 20


def as_text(file: BinaryIO) -> io.TextIOWrapper:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and any line ends."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]))


def json_lines(text: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Returns each line that is not blank, stripped and with its number.

    Raises InvalidRequestError if the file is one JSON document that is spread over many lines.
    """
    # Joining files leaves a byte order mark at the start of any line.
    numbered = ((number, line.lstrip("\ufeff")) for number, line in enumerate(text, 1))
    lines = ((number, line.rstrip()) for number, line in numbered if line.strip())
    head = list(itertools.islice(lines, 2))
    if len(head) == 2:
        (_, first), (_, second) = head
        only_opens = first.strip() in ("[", "{", "[{")
        continues = second[0].isspace() or second.endswith(",")
        if only_opens and continues:
            kind = "array" if "[" in first else "object"
            raise InvalidRequestError(f"a JSON {kind} spans several lines; {JSON_LINES}")
    return ((number, line.lstrip()) for number, line in itertools.chain(head, lines))


def without_columns(row: Mapping[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ignored}


class ExtraColumns:
    """Drops the labels that a data set has beside a request's fields, and warns once of each."""

    def __init__(
        self, fields: Collection[str], is_part: Callable[[str, Any], bool] = is_request_part
    ) -> None:
        """`is_part` tells whether a column and its value belong to the example."""
        self._fields, self._is_part = fields, is_part
        self._named: set[str] = set()

    def drop(self, row: Mapping[str, Any], place: str) -> dict[str, Any]:
        """Keeps a column that seems meant to change the result, so that validation refuses it.

        Raises InvalidRequestError for a column that holds part of the example.
        """
        labels = self.labels(row)
        for name in labels:
            if name not in self._named and len(self._named) < _MOST_WARNINGS:
                self._named.add(name)
                logger.warning("%s: the column %s is not used", place, reprlib.repr(name))
        return without_columns(row, set(labels))

    def labels(self, row: Mapping[str, Any]) -> list[str]:
        """The columns that `drop` would drop. This raises as that does."""
        labels = []
        for name, value in row.items():
            if name in self._fields or (not is_empty(value) and self._seems_meant(name, row)):
                continue
            if self._is_part(name, value):
                raise InvalidRequestError(
                    f"the column {reprlib.repr(name)} seems to hold part of the example, and would "
                    "be left out; put it in the prompt or messages, or name it in --ignore-column",
                    name,
                )
            labels.append(name)
        return labels

    def _seems_meant(self, name: str, row: Mapping[str, Any]) -> bool:
        # Flattening a table gives columns such as `sampling_params.top_k`.
        stem = name.strip().lower().partition(".")[0]
        absent = [field for field in self._fields if field not in row]
        if stem in _UNSUPPORTED or stem in self._fields:
            return True
        return typo_of(stem, absent) is not None
