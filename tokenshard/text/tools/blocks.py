"""Takes the end of a reply apart into text and calls, once the reply is over.

Only then is it known whether a tag in a value was text, or whether the model left a tag out. A call
that lacks its opener or its closer counts only if it names a known tool. What is malformed or
ambiguous stays text.
"""

import re

from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools
from tokenshard.text.tools.cursor import Cursor

Part = str | list[ToolCall]

_SEPARATOR = re.compile(r"[;,]")
_LONGEST_NAME = 128  # A stream holds back whatever may begin a call, so that must be short.


class Markers:
    """Finds any of some markers in text that comes in pieces."""

    def __init__(self, markers: list[str]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = {marker[:n] for marker in markers for n in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)

    def split(self, text: str) -> tuple[str, str, str]:
        """The text before the first marker, that marker, and the rest.

        If there is no marker, the rest is an end that may be the beginning of one.
        """
        if found := self.pattern.search(text):
            return text[: found.start()], found[0], text[found.end() :]
        places = range(max(0, len(text) - self._longest), len(text))
        settled = next((at for at in places if text[at:] in self._beginnings), len(text))
        return text[:settled], "", text[settled:]


def call_beginnings(calls: CallFormat, tools: Tools) -> list[str]:
    names = [name for name in tools if len(name) <= _LONGEST_NAME]
    return [calls.opener, *calls.other_openers, *calls.call_starts(names)]


class BlockReader:
    """A block is an opener, one or more calls, and any closer."""

    def __init__(self, calls: CallFormat, tools: Tools) -> None:
        self._calls, self._tools = calls, tools
        self._openers = calls.opener, *calls.other_openers
        self._beginnings = Markers(call_beginnings(calls, tools)).pattern

    def split(self, text: str, start: int, is_bare: bool, is_cut_off: bool) -> list[Part]:
        """Text and calls by turns, from `start`. The first part and the last are text.

        If it `is_bare`, the text at `start` may be calls without an opener.
        """
        parts: list[Part] = []
        kept = at = start
        while is_bare or (found := self._beginnings.search(text, at)):
            begin, marker = (start, "") if is_bare or not found else (found.start(), found[0])
            has_opener = marker in self._openers
            cursor = Cursor(text, begin + len(marker) * has_opener, is_cut_off)
            first = cursor.at
            try:
                if not has_opener and re.fullmatch(
                    r"[\w.-]\w", text[max(begin - 1, 0) : begin + 1]
                ):
                    raise ValueError("a tool's name is only the end of a word")
                calls = self._read(cursor, has_opener, is_bare)
            except (ValueError, RecursionError):
                at = max(cursor.at, begin + len(marker))
                if has_opener and cursor.at > first and (closer := self._calls.closer):
                    # What looks like a call inside a malformed one is none.
                    at = (text + closer).index(closer, first) + len(closer)
            else:
                parts += [text[kept:begin], calls]
                kept = at = cursor.at
            is_bare = False
        parts.append(text[kept:])
        if any(isinstance(part, str) and self._calls.is_remnant(part) for part in parts[1:]):
            return [text[start:]]
        return parts

    def _read(self, cursor: Cursor, has_opener: bool, is_bare: bool) -> list[ToolCall]:
        form, closer = self._calls, self._calls.closer
        calls, is_closed = form.read_call(cursor, self._tools), False
        while not (is_closed := bool(closer and cursor.take(closer))):
            has_separator = cursor.find(_SEPARATOR)
            if cursor.is_at_end() or cursor.sees(*self._openers):
                break
            if not (closer or has_separator or cursor.sees("{")):
                break
            calls += form.read_call(cursor, self._tools)
        if not calls or (cursor.is_cut_off and cursor.is_at_end() and not is_closed):
            raise ValueError("the calls are not whole")
        lacks_tag = not has_opener or (closer and not is_closed)
        if lacks_tag and not all(name in self._tools for name, _ in calls):
            raise ValueError("a call that lacks a tag names no tool")
        if not has_opener:
            # A reply that only shows a call, as in a code block, goes on after it.
            is_last = cursor.is_at_end() or self._beginnings.match(cursor.text, cursor.next_start())
            needs_closer = closer and form.giveaway == closer and not is_bare
            if not is_last or (needs_closer and not is_closed):
                raise ValueError("the text only looks like a call")
        return calls
