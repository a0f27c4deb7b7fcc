"""Turns a file of any size into token ids, however it was saved, in bounded memory."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tokenshard.api.errors import CaptureError, InvalidRequestError
from tokenshard.api.prompts import Prompt, TokenLimit, as_document, parse_prompt, with_our_names
from tokenshard.capture.manifest import Recipe
from tokenshard.formats import input_files
from tokenshard.formats.example_parts import is_example_part
from tokenshard.formats.requests import has_input, parse_json_value
from tokenshard.text.rendering import Renderer
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.utils import without_nulls

BLOCK = 2**16  # This many characters are tokenised at once.
_OVERLAP = 2**12


class Document(NamedTuple):
    """A whole text, or a line of JSON Lines."""

    place: str
    token_ids: Iterable[int]
    is_one_window: bool = False


def special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    bare, framed = (tokenizer.encode("a", special) for special in (False, True))
    start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def text_tokens(path: Path, tokenizer: Tokenizer | None) -> Iterator[int]:
    """The ids that the whole text would get as one prompt."""
    if tokenizer is None:
        raise CaptureError("this checkpoint has no tokenizer; give --tokenizer, or token ids")
    before, after = special_ids(tokenizer)
    with _opened(path) as file:
        yield from before
        yield from _stream(_blocks(file, path), tokenizer)
        yield from after


def line_documents(
    path: Path,
    tokenizer: Tokenizer | None,
    recipe: Recipe,
    max_model_len: int,
    ignored: Collection[str] = (),
    opens_turns: bool = False,
) -> Iterator[Document]:
    """The lines of a JSON Lines file, without the `ignored` columns.

    With `opens_turns`, even a finished chat gets a new turn.
    """
    strict = recipe.windowing > 1
    renderer = Renderer(tokenizer, strict=strict)
    # Under --generate, a line's own sampling parameters are kept, so that validation refuses them.
    fields = [*Prompt.__struct_fields__, *["sampling_params"] * bool(strict and recipe.generate)]
    columns = input_files.ExtraColumns(fields, is_example_part if strict else lambda *_: False)
    place = str(path)
    with _opened(path) as file:
        try:
            for number, line in input_files.json_lines(file):
                place = f"{path} line {number}"
                if (given := _prompt(line, columns, ignored, place)) is None:
                    yield Document(place, [])
                    continue
                prompt = parse_prompt(given if opens_turns else as_document(given))
                if prompt.lora is not None:
                    raise InvalidRequestError("a capture is of one adapter, which --lora gives")
                is_chat = prompt.messages is not None
                if strict and (is_chat or not recipe.context):
                    ids = _one_window(renderer, prompt, max_model_len, recipe.generate)
                    yield Document(place, ids, is_one_window=True)
                else:
                    yield Document(place, renderer.render(prompt).token_ids)
        except InvalidRequestError as error:
            raise CaptureError(f"{place}: {error}") from error


class _WindowLimit(TokenLimit):
    def refusal(self) -> InvalidRequestError:
        return InvalidRequestError(f"the line does not fit {self.name}")


def _one_window(renderer: Renderer, prompt: Prompt, max_model_len: int, generate: int) -> list[int]:
    name = f"max_model_len ({max_model_len})" + (" with --generate" if generate else "")
    if prompt.messages is None:
        remedy = "shorten it, or give --context to cut such lines into windows"
    else:
        remedy = "shorten or remove it, since an answer that is cut off would lose its question"
    limit = _WindowLimit(max(0, max_model_len - generate), f"{name}; {remedy}")
    if len(ids := renderer.render(prompt, limit).token_ids) > limit.tokens:
        raise limit.refusal()
    return ids


def _prompt(
    line: str, columns: input_files.ExtraColumns, ignored: Collection[str], place: str
) -> Any:
    """A line's text, chat or ids, in a form that a `Renderer` takes. None for an empty row."""
    try:
        value = parse_json_value(line.encode())
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{error}; {input_files.JSON_LINES}") from error
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]:
        raise InvalidRequestError(f"this is a JSON array, and no chat; {input_files.JSON_LINES}")
    if not isinstance(value, dict):
        return value
    value = input_files.without_columns(value, ignored)
    row = with_our_names(without_nulls(value))
    row.pop("request_id", None)  # `generate` may read the same file.
    if "text" in row:  # This is what data sets call the prompt.
        if has_input(row):
            raise InvalidRequestError("give exactly one of text, prompt, token_ids and messages")
        row["prompt"] = row.pop("text")
    if row and not (has_input(row) or has_input(value) or "text" in value):
        return row  # With no input column at all, validation names the columns that are there.
    row = columns.drop(row, place)
    return row if has_input(row) else None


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
