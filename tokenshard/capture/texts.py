"""Turns a file of any size into token ids, however it was saved, in bounded memory."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tokenshard.api.errors import CaptureError, InvalidRequestError
from tokenshard.api.prompts import Prompt, as_document, with_our_names
from tokenshard.formats import input_files
from tokenshard.formats.requests import has_input, parse_json_value
from tokenshard.text.rendering import Renderer
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.utils import without_nulls

BLOCK = 2**16  # This many characters are tokenised at once.
_OVERLAP = 2**12
# A completion is the rest of its row's text. The column is refused, and not dropped silently.
_FIELDS = (*Prompt.__struct_fields__, "completion")


def text_tokens(path: Path, tokenizer: Tokenizer | None) -> Iterator[int]:
    """The ids that the whole text would get as one prompt."""
    if tokenizer is None:
        raise CaptureError("this checkpoint has no tokenizer; give --tokenizer, or token ids")
    bare, framed = (tokenizer.encode("a", special) for special in (False, True))
    start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
    with _opened(path) as file:
        yield from framed[:start]
        yield from _stream(_blocks(file, path), tokenizer)
        yield from framed[start + len(bare) :]


def line_tokens(path: Path, tokenizer: Tokenizer | None) -> Iterator[tuple[str, list[int]]]:
    """Where each line of a JSON Lines file stands, and its ids."""
    columns, place = input_files.ExtraColumns(_FIELDS), str(path)
    renderer = Renderer(tokenizer)
    with _opened(path) as file:
        try:
            for number, line in input_files.json_lines(file):
                place = f"{path} line {number}"
                prompt = _prompt(line, columns, place)
                if prompt is None:
                    yield place, []
                    continue
                yield place, renderer.render(as_document(prompt)).token_ids
        except InvalidRequestError as error:
            raise CaptureError(f"{place}: {error}") from error


def _prompt(line: str, columns: input_files.ExtraColumns, place: str) -> Any:
    """A line's text, chat or ids, in a form that a `Renderer` takes. None for an empty row."""
    try:
        value = parse_json_value(line.encode())
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}; {input_files.JSON_LINES}") from error
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]:
        raise InvalidRequestError(f"this is a JSON array, and no chat; {input_files.JSON_LINES}")
    if not isinstance(value, dict):
        return value
    row = with_our_names(without_nulls(value))
    row.pop("request_id", None)  # `generate` may read the same file.
    if "text" in row:  # This is what data sets call the prompt.
        if has_input(row):
            raise InvalidRequestError("give exactly one of text, prompt, token_ids and messages")
        row["prompt"] = row.pop("text")
    if has_input(row):
        return columns.drop(row, place)
    # With no input column at all, validation names the columns that are there.
    return None if has_input(value) or "text" in value or not row else row


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as file:
        text = input_files.as_text(file)
        try:
            yield text
        except UnicodeError as error:
            name = text.encoding.removesuffix("-sig").upper()
            reason = getattr(error, "reason", error)
            raise CaptureError(
                f"{path} is not valid {name} ({reason}); save it as UTF-8"
            ) from error


def _blocks(file: TextIO, path: Path) -> Iterator[str]:
    blank = True
    while block := file.read(BLOCK):
        blank = blank and block.isspace()
        yield block
    if blank:
        raise CaptureError(f"{path} is empty")


def _stream(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[int]:
    """The ids of the joined blocks, as if they had been tokenised in one piece.

    Cutting a text changes the tokens near the cut, so each block is tokenised with the end of the
    one before, and takes over in the middle of that overlap. If the overlap gets other tokens alone
    than within its block, it is not safe to cut there, and the block is joined to the next.
    """
    text, done = "", 0  # The first `done` of the text's tokens have been yielded.
    for block in blocks:
        text += block
        ids, tail = (tokenizer.encode(t, False) for t in (text, text[-_OVERLAP:]))
        agreed, held = len(tail) * 3 // 4, len(tail) // 2
        if held and len(ids) - agreed >= done and ids[-agreed:] == tail[-agreed:]:
            yield from ids[done:-held]
            text, done = text[-_OVERLAP:], len(tail) - held
    yield from tokenizer.encode(text, False)[done:]
