"""Splits a reply into reasoning, content and tool calls, the same however its text is cut up.

transformers' response parser does not serve here. It raises on a malformed call, where the text of
that call must come back, and the oldest transformers that we support lacks it.
"""

import enum
import functools
from dataclasses import dataclass, field

from tokenshard.text.tools import harmony
from tokenshard.text.tools.blocks import BlockReader, Markers, Part, call_beginnings
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools
from tokenshard.text.tools.formats import HARMONY_ANSWER, Tags


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold beside content."""

    reasoning: Tags | None = None
    starts_in_reasoning: bool = False  # True if the prompt has already opened the reasoning.
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)
    answer: Tags | None = None  # Some families put their content between markers too.
    starts_in_answer: bool = False
    earlier_calls: int = 0
    unknown_calls: str | None = None  # Why `calls` is None although the prompt has tools.

    @property
    def has_channels(self) -> bool:
        return self.answer == HARMONY_ANSWER

    @property
    def markers(self) -> list[str]:
        markers = [*(self.reasoning or ()), *(self.answer or ())]
        markers += harmony.MARKERS if self.has_channels else ()
        if calls := self.calls:
            markers += [calls.opener, calls.closer or "", *calls.other_openers]
            markers += calls.inner_markers
        return [marker for marker in markers if marker]

    def call_id(self, name: str, index: int) -> str:
        """A new id for the reply's call with this index."""
        assert self.calls
        return self.calls.new_id(name, self.earlier_calls + index)

    @functools.cached_property
    def scanners(self) -> "_Scanners":
        """All choices of a request share these."""
        return _Scanners(self)


CONTENT_ONLY = ReplyForm()


class _Scanners:
    def __init__(self, form: ReplyForm) -> None:
        beginnings = call_beginnings(form.calls, form.tools) if form.calls else []
        self.blocks = BlockReader(form.calls, form.tools) if form.calls else None
        self.thought_end = Markers([form.reasoning.closer] if form.reasoning else [])
        others = harmony.NEXT_MESSAGE if form.has_channels else beginnings
        self.thought = Markers([*(form.reasoning or ())[1:], *others])
        self.content = Markers(beginnings)
        self.answer_ends = [*(form.answer or ())[1:], *[harmony.RETURN] * form.has_channels]
        self.answer = Markers([*self.answer_ends, *beginnings])


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Part(enum.Enum):
    START = enum.auto()  # Reasoning may still open.
    HEADER = enum.auto()  # The header of one of Harmony's messages.
    REASONING = enum.auto()
    ANSWER_START = enum.auto()  # A call without an opener, or the answer's opener, may still come.
    CONTENT = enum.auto()
    CALLS = enum.auto()


class ReplyParser:
    """Parses one choice. All text from the start of a call is held until the reply ends.

    A call inside the reasoning counts if nothing follows it, and otherwise is only a draft.
    If the model ends its turn in the reasoning, that may be its answer, and so is content too.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._scanners = form, form.scanners
        self._part = _Part.START if form.reasoning else _Part.ANSWER_START
        self._unread = ""  # This text is held back, since it may be the beginning of a marker.
        self._spaces = ""  # Whitespace is held back, since it is dropped if a marker follows.
        self._follows_marker = self._is_bare = False
        self._is_in_answer = form.starts_in_answer
        self._held: list[str] = []  # The text from where a call may have begun.
        self._before_held = ""  # The character before that.
        self._thought: list[str] = []  # The reasoning that has been returned.
        if form.has_channels and not (form.starts_in_reasoning or form.starts_in_answer):
            self._part = _Part.HEADER

    def feed(self, text: str) -> Parsed:
        """Reads more text, and returns the parts that no later text can change."""
        self._unread += text
        parsed = Parsed()
        while self._advance(parsed):
            pass
        return parsed

    def finish(self, text: str, is_cut_off: bool, is_stopped: bool = False) -> Parsed:
        """Reads the last text, and returns all that `feed` has held back too.

        A reply that `is_stopped` has met one of the request's own stop strings or tokens.
        """
        parsed = self.feed(text)
        rest, self._unread = self._unread, ""
        parts: list[Part] = [rest]
        if self._part is _Part.START and self._form.starts_in_reasoning:
            self._enter(_Part.REASONING)
        if self._part is _Part.HEADER:
            parts = [] if is_cut_off else [rest.removeprefix(harmony.START)]
        elif self._part is _Part.CALLS:
            parts = self._split(rest, is_cut_off)
        elif self._part is _Part.REASONING:
            parts = self._end_thought(parsed, rest, is_cut_off, is_closed=False)
            if not (parts or is_cut_off or is_stopped):
                parts = ["".join(self._thought)]
        elif self._held:
            parts = self._end_thought(parsed, "", is_cut_off or bool(rest.strip()), is_closed=True)
            parts.append(rest)
        for part in parts:
            if isinstance(part, str):
                parsed.content += self._release(part)
            else:
                parsed.calls += part
                self._enter(_Part.CONTENT)
        parsed.content += self._spaces
        return parsed

    def _end_thought(
        self, parsed: Parsed, rest: str, is_cut_off: bool, is_closed: bool
    ) -> list[Part]:
        """Ends a reply in which nothing follows the reasoning. Returns any calls at its end."""
        thought, answer = "".join(self._held) + rest, list[Part]()
        if self._held and not is_cut_off:
            first, *later = self._split(rest, is_cut_off=False)
            has_text = [isinstance(part, str) and bool(part.strip()) for part in later]
            if later and not any(has_text):
                thought, answer = str(first), later
            elif later or not is_closed or thought.rstrip().endswith(self._call_ends()):
                thought, answer = "", [thought]  # It is unclear which calls were meant.
        self._reason(parsed, thought)
        self._enter(_Part.CONTENT)
        return answer

    def _call_ends(self) -> tuple[str, ...]:
        """How a malformed call ends, as against a mere mention of its opener."""
        assert self._form.calls
        return tuple(filter(None, [self._form.calls.closer, "}", "]"]))

    def _reason(self, parsed: Parsed, text: str) -> None:
        self._thought.append(self._release(text))
        parsed.reasoning += self._thought[-1]

    def _split(self, rest: str, is_cut_off: bool) -> list[Part]:
        assert self._scanners.blocks
        text, start = "".join([self._before_held, *self._held, rest]), len(self._before_held)
        return self._scanners.blocks.split(text, start, self._is_bare, is_cut_off)

    def _advance(self, parsed: Parsed) -> bool:
        """Reads up to the next change of part. Returns False if that takes more text."""
        match self._part:
            case _Part.START:
                return self._read_start()
            case _Part.HEADER:
                return self._read_header()
            case _Part.REASONING:
                return self._read_reasoning(parsed)
            case _Part.ANSWER_START:
                return self._read_answer_start(parsed)
            case _Part.CONTENT:
                return self._read_content(parsed)
        self._held.append(self._unread)
        self._unread = ""
        return False

    def _read_start(self) -> bool:
        assert self._form.reasoning
        if (opens := self._take_first(self._form.reasoning.opener)) is None:
            return False
        if opens or self._form.starts_in_reasoning:  # A model may repeat the prompt's opener.
            self._enter(_Part.REASONING)
        else:
            self._part = _Part.ANSWER_START
        return True

    def _read_header(self) -> bool:
        begun = self._unread.lstrip()
        if not begun.startswith(harmony.HEADER_STARTS):
            if any(start.startswith(begun) for start in harmony.HEADER_STARTS):
                return False
            self._part, self._is_in_answer = _Part.CONTENT, True
            return True
        header, found, rest = self._unread.partition(harmony.MESSAGE)
        if not found:
            return False
        if "to=" in header and self._form.calls:
            self._unread = harmony.START + begun.removeprefix(harmony.START)
            self._part, self._before_held = _Part.CALLS, ""
        elif f"{harmony.CHANNEL}analysis" in header and self._form.reasoning:
            self._unread = rest
            self._enter(_Part.REASONING)
        else:
            self._unread, self._is_in_answer = rest, True
            self._enter(_Part.CONTENT)
        return True

    def _read_reasoning(self, parsed: Parsed) -> bool:
        assert self._form.reasoning
        scanner = self._scanners.thought_end if self._held else self._scanners.thought
        text, marker, self._unread = scanner.split(self._unread)
        if self._held:
            self._held.append(text)
        else:
            self._reason(parsed, text)
        if marker and self._form.has_channels:
            self._unread = marker.removeprefix(self._form.reasoning.closer) + self._unread
            self._enter(_Part.HEADER)
        elif marker != self._form.reasoning.closer:
            self._held += [marker] if marker else []
        elif self._held:
            self._part = _Part.ANSWER_START
        else:
            self._close_thought(parsed)
        return bool(marker)

    def _close_thought(self, parsed: Parsed) -> None:
        self._reason(parsed, "".join(self._held))
        self._held = []
        self._enter(_Part.ANSWER_START)

    def _read_answer_start(self, parsed: Parsed) -> bool:
        calls, answer, begun = self._form.calls, self._form.answer, self._unread.lstrip()
        if not begun and (self._held or answer or (calls and calls.bare_start)):
            return False
        if self._held:
            self._close_thought(parsed)
        if answer and not self._is_in_answer:
            if (opens := self._take_first(answer.opener)) is None:
                return False
            if opens:
                self._is_in_answer = True
                self._enter(_Part.CONTENT)
                return True
        self._is_bare = bool(calls and calls.bare_start and begun.startswith(calls.bare_start))
        self._part = _Part.CALLS if self._is_bare else _Part.CONTENT
        return True

    def _read_content(self, parsed: Parsed) -> bool:
        scanner = self._scanners.answer if self._is_in_answer else self._scanners.content
        text, marker, self._unread = scanner.split(self._unread)
        parsed.content += self._release(text)
        if marker in self._scanners.answer_ends:
            self._is_in_answer = False
            self._enter(_Part.HEADER if self._form.has_channels else _Part.CONTENT)
        elif marker:
            self._part, self._held = _Part.CALLS, [marker]
        return bool(marker)

    def _take_first(self, marker: str) -> bool | None:
        """Whether the unread text begins with the marker, or None if more text must show that."""
        begun = self._unread.lstrip()
        if begun.startswith(marker):
            self._unread = begun.removeprefix(marker)
            return True
        return None if marker.startswith(begun) else False

    def _release(self, text: str) -> str:
        """The text to show now, without whitespace that follows a marker or may precede one."""
        self._before_held = text[-1:] or self._before_held
        text = self._spaces + (text.lstrip() if self._follows_marker else text)
        shown = text.rstrip()
        self._spaces, self._follows_marker = text[len(shown) :], self._follows_marker and not shown
        return shown

    def _enter(self, part: _Part) -> None:
        self._part, self._spaces, self._follows_marker, self._before_held = part, "", True, ""
