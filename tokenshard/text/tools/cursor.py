"""Reads markers and values from a reply. A value may be spelt as in JSON, Python or Gemma 4."""

import ast
import decimal
import json
import math
import re
from collections.abc import Iterable
from typing import Any

GEMMA_QUOTE = '<|"|>'
SPACE = r"[ \t\r\n]*"

_SPACE = re.compile(SPACE)
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile("|".join(_WORDS))
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NUMBER = re.compile(r"[+-]?(?:0|[1-9](?:_?[0-9])*|(?=\.[0-9]))((?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?)")
_PYTHONS_OWN_STRING = re.compile(  # It is raw, or has three quotes.
    r"""(?:r|(?='{3}|"{3}))('{3}|"{3}|'|")((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL
)
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_DOUBLE_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_PYTHON_ESCAPE = re.compile(
    r"""\\([\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
)
_BARE_KEY = re.compile(r"[^:,{}\[\]<\"'][^:,{}\[\]<]*")
_MOST_DIGITS = 4000  # Python refuses to write a much longer integer.
_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks into strings unescaped.


class Cursor:
    """Each method first skips whitespace. One that finds something else raises ValueError."""

    def __init__(self, text: str, at: int = 0, is_cut_off: bool = False) -> None:
        self.text, self.at, self.is_cut_off = text, at, is_cut_off
        # Whether a value had a spelling that no template writes, and that may as well be text.
        self.has_rare_spelling = False

    def next_start(self) -> int:
        return _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]

    def is_at_end(self) -> bool:
        return self.next_start() == len(self.text)

    def sees(self, *markers: str) -> bool:
        return self.text.startswith(markers, self.next_start())

    def take(self, marker: str) -> bool:
        if is_there := self.sees(marker):
            self.at = self.next_start() + len(marker)
        return is_there

    def expect(self, marker: str) -> None:
        if not self.take(marker):
            raise ValueError(f"{marker} is missing")

    def find(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Takes what the pattern matches next, if anything."""
        if found := re.compile(pattern).match(self.text, self.next_start()):
            self.at = found.end()
        return found

    def match(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        if not (found := self.find(pattern)):
            raise ValueError("a part of the call is missing")
        return found

    def value(self, is_gemma: bool = False) -> Any:
        """Gemma 4 leaves keys bare, and puts strings between two of its own quotes, unescaped."""
        if self.take("{"):
            return self._in_braces(is_gemma)
        if self.take("["):
            return self._items([], "]", is_gemma)
        if self.take("("):  # Without a comma, parentheses make no tuple.
            self.has_rare_spelling = True
            first = [] if self.sees(")") else [self.value(is_gemma)]
            return first[0] if first and self.take(")") else self._items(first, ")", is_gemma)
        if word := self.find(_WORD):
            return _WORDS[word[0]]
        if number := self.find(_NUMBER):
            self.has_rare_spelling |= not _JSON_NUMBER.fullmatch(number[0])
            return _fraction(number[0]) if number[1] else int(number[0])
        return self._string(is_gemma)

    def ends_items(self, closer: str, is_first: bool) -> bool:
        """Takes the comma before the next item, or else the closer."""
        if is_first or self.take(","):
            return self.take(closer)
        self.expect(closer)
        return True

    def whole_value(self) -> Any:
        value = self.value()
        if not self.is_at_end():
            raise ValueError("text follows a value")
        return value

    def _items(self, items: list[Any], closer: str, is_gemma: bool) -> list[Any]:
        while not self.ends_items(closer, is_first=not items):
            items.append(self.value(is_gemma))
        return items

    def _in_braces(self, is_gemma: bool) -> dict[str, Any] | list[Any]:
        """An object, whose keys may be integers as in Python, or a set, which becomes a list."""
        pairs: dict[str, Any] = {}
        while not self.ends_items("}", is_first=not pairs):
            bare = self.find(_BARE_KEY) if is_gemma else None
            key = bare[0].rstrip() if bare else self.value(is_gemma)
            if not (pairs or is_gemma or isinstance(key, dict) or self.sees(":")):
                self.has_rare_spelling = True
                return self._items([key], "}", is_gemma)
            if type(key) not in (str, int):
                raise ValueError("a key is neither a string nor an integer")
            self.has_rare_spelling |= isinstance(key, int)
            self.expect(":")
            pairs[str(key)] = self.value(is_gemma)
        return pairs

    def _string(self, is_gemma: bool) -> str:
        if is_gemma and self.take(GEMMA_QUOTE):
            start, end = self.at, self.text.index(GEMMA_QUOTE, self.at)
            self.at = end + len(GEMMA_QUOTE)
            return self.text[start:end]
        if quoted := self.find(_PYTHONS_OWN_STRING):
            text = quoted[2] if quoted[0].startswith("r") else _unescaped(quoted[2])
        elif quoted := self.find(_DOUBLE_QUOTED):
            try:
                text = _DECODER.decode(quoted[0])
            except ValueError:
                # Beside a stray backslash, the `\n` of "C:\new\dir" may be no escape either.
                # Nor may those of "C:\app\venv", which Python knows but never writes.
                escapes = set(_PYTHON_ESCAPE.findall(quoted[1]))
                if escapes & {"a", "v"} or (escapes and "\\" in _PYTHON_ESCAPE.sub("", quoted[1])):
                    raise
                text = _unescaped(quoted[1])
        else:
            text = _unescaped(self.match(_SINGLE_QUOTED)[1])
        text.encode()  # No reply can carry half of a surrogate pair.
        return text


def name_group(known: Iterable[str], other: str) -> str:
    """A regex group that matches a `known` name, whatever its characters, or else `other`."""
    return f"({'|'.join([*map(re.escape, sorted(known, key=len, reverse=True)), other])})"


def _unescaped(text: str) -> str:
    try:
        return _PYTHON_ESCAPE.sub(lambda escape: ast.literal_eval(f"'{escape[0]}'"), text)
    except SyntaxError as error:
        raise ValueError("an escape names no character") from error


def _fraction(text: str) -> float:
    """JSON has no infinity, so a number past the largest double is kept as an integer."""
    if not math.isinf(value := float(text)):
        return value
    if len(text) > _MOST_DIGITS or abs(int(text.lower().partition("e")[2] or 0)) > _MOST_DIGITS:
        raise ValueError("a number is too large")
    if (exact := decimal.Decimal(text)).adjusted() > _MOST_DIGITS:
        raise ValueError("a number is too large")
    return int(exact)
