"""Splits a reply into reasoning, content and tool calls, the same however its text is cut up.

transformers' response parser does not serve here. It raises on a malformed call, where the text of
that call must come back, and the oldest transformers that we support lacks it.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, UnfinishedCallError
from tokenshard.text.tools.formats import ReasoningFormat


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold beside content."""

    reasoning: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # True if the prompt has already opened the reasoning.
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)

    @property
    def markers(self) -> list[str]:
        markers = [*(self.reasoning or ())]
        if calls := self.calls:
            markers += [
                calls.opener,
                calls.closer or "",
                *calls.other_openers,
                *calls.inner_markers,
            ]
        return [marker for marker in markers if marker]


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Part(enum.Enum):
    START = enum.auto()  # Reasoning may still open.
    REASONING = enum.auto()
    ANSWER_START = enum.auto()  # A call without an opener may still begin.
    CONTENT = enum.auto()
    CALL = enum.auto()


class ReplyParser:
    """Parses one choice. A call is held until it is whole, since a malformed one is content."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._part = _Part.START if form.reasoning else _Part.ANSWER_START
        self._unread = ""  # This text is held back, since it may be the beginning of a marker.
        self._spaces = ""  # Whitespace is held back, since it is dropped if a marker follows.
        self._follows_marker = False
        self._opener = ""  # The marker that opened the call that is being read.
        self._call: list[str] = []
        if form.starts_in_reasoning:
            self._enter(_Part.REASONING)

    def feed(self, text: str) -> Parsed:
        """Reads more text, and returns the parts that no later text can change."""
        self._unread += text
        parsed = Parsed()
        while self._advance(parsed):
            pass
        return parsed

    def finish(self, text: str, is_cut_off: bool) -> Parsed:
        """Reads the last text, and returns all that `feed` has held back too."""
        parsed = self.feed(text)
        rest, self._unread = self._unread, ""
        if self._part is _Part.REASONING:
            parsed.reasoning += self._release(rest)
            return parsed
        if self._part is _Part.CALL:
            body = "".join(self._call) + rest
            try:
                if not is_cut_off and (calls := self._read(body)):
                    parsed.calls += calls
                    return parsed
            except UnfinishedCallError:
                pass
            rest = self._opener + body
        parsed.content += self._release(rest)
        parsed.content += self._spaces
        return parsed

    def _advance(self, parsed: Parsed) -> bool:
        """Read up to the next change of part. Returns False if that takes more text."""
        reasoning, calls = self._form.reasoning, self._form.calls
        begun = self._unread.lstrip()
        if self._part is _Part.START and reasoning:
            if begun.startswith(reasoning.opener):
                self._unread = begun.removeprefix(reasoning.opener)
                self._enter(_Part.REASONING)
            elif reasoning.opener.startswith(begun):
                return False
            else:
                self._part = _Part.ANSWER_START
        elif self._part is _Part.REASONING and reasoning:
            text, closer = self._take([reasoning.closer])
            parsed.reasoning += self._release(text)
            if not closer:
                return False
            self._enter(_Part.ANSWER_START)
        elif self._part is _Part.ANSWER_START:
            if calls and calls.bare_start and not begun:
                return False
            is_bare = calls and calls.bare_start and begun.startswith(calls.bare_start)
            self._part = _Part.CALL if is_bare else _Part.CONTENT
        elif self._part is _Part.CONTENT:
            text, self._opener = self._take([calls.opener, *calls.other_openers] if calls else [])
            parsed.content += self._release(text)
            if not self._opener:
                return False
            self._part = _Part.CALL
        else:
            return self._advance_call(parsed)
        return True

    def _advance_call(self, parsed: Parsed) -> bool:
        assert self._form.calls
        text, closer = self._take([self._form.calls.closer] if self._form.calls.closer else [])
        self._call.append(text)
        if not closer:
            return False
        body = "".join(self._call)
        try:
            calls = self._read(body)
        except UnfinishedCallError:
            self._call.append(closer)
            return True
        self._call, self._part = [], _Part.CONTENT
        if calls:
            parsed.calls += calls
            self._enter(_Part.CONTENT)
        else:
            parsed.content += self._release(self._opener + body + closer)
        return True

    def _read(self, body: str) -> list[ToolCall]:
        """The calls in `body`, or none if it is malformed.

        JSON without an opener counts as a call only if it names a known tool.
        """
        assert self._form.calls
        try:
            calls = self._form.calls.read(body, self._form.tools)
        except UnfinishedCallError:
            raise
        except (ValueError, RecursionError):
            return []
        return calls if self._opener or all(name in self._form.tools for name, _ in calls) else []

    def _take(self, markers: Sequence[str]) -> tuple[str, str]:
        """Takes the text before the first marker, and that marker.

        If there is no marker, it takes all but an end that may be the beginning of one.
        """
        text = self._unread
        if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            at, marker = min(found)
            self._unread = text[at + len(marker) :]
            return text[:at], marker
        beginnings = (n for m in markers for n in range(1, len(m)) if text.endswith(m[:n]))
        settled = len(text) - max(beginnings, default=0)
        self._unread = text[settled:]
        return text[:settled], ""

    def _release(self, text: str) -> str:
        """The text to show now, without whitespace that follows a marker or may precede one."""
        text = self._spaces + (text.lstrip() if self._follows_marker else text)
        shown = text.rstrip()
        self._spaces, self._follows_marker = text[len(shown) :], self._follows_marker and not shown
        return shown

    def _enter(self, part: _Part) -> None:
        self._part, self._spaces, self._follows_marker = part, "", True
