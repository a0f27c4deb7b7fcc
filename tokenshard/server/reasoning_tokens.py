"""Counts the tokens that a reply spends on reasoning, for its `usage`."""

import bisect
import itertools
from collections.abc import Iterable

from tokenshard.text.tools.parser import ReplyForm


class ReasoningCounter:
    """Counts one choice's tokens between the markers of its reasoning."""

    def __init__(self, form: ReplyForm) -> None:
        assert form.reasoning
        self._opener, self._closer = (marker.encode() for marker in form.reasoning)
        self._call_opener = form.calls.opener.encode() if form.calls else b""
        self._text = bytearray()
        self._offsets = [0]  # Where each token begins in `_text`, and then where the last ends.
        self._start = 0 if form.starts_in_reasoning else None  # of the reasoning in `_text`
        self._call = -1  # A call ends the reasoning here, unless a closer shows it to be a draft.
        self._has_ended = False
        self._count = 0

    def add(self, tokens: Iterable[bytes]) -> int:
        """Reads the next tokens, and returns by how much they change the count."""
        if self._has_ended:
            return 0
        pieces, searched = list(tokens), len(self._text)
        self._text += b"".join(pieces)
        self._offsets[-1:] = itertools.accumulate(map(len, pieces), initial=searched)
        if self._start is None:
            begun = self._text.lstrip()
            if not begun.startswith(self._opener):
                self._has_ended = not self._opener.startswith(begun)
                return 0
            self._start = len(self._text) - len(begun) + len(self._opener)

        start = self._start

        def find(marker: bytes) -> int:
            return self._text.find(marker, max(start, searched - len(marker))) if marker else -1

        closer = find(self._closer)
        self._call = self._call if self._call >= 0 else find(self._call_opener)
        self._has_ended = closer >= 0
        end = next(place for place in (closer, self._call, len(self._text)) if place >= 0)
        first = bisect.bisect_left(self._offsets, start)
        last = bisect.bisect_right(self._offsets, end) - 1
        before, self._count = self._count, max(0, last - first)
        return self._count - before
