"""Finds stop strings in a choice's text, a token at a time."""

import array
import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenshard.api.params import SamplingParams
from tokenshard.text.tokenizer import Detokenizer, Tokenizer
from tokenshard.text.tools.parser import CONTENT_ONLY, ReplyForm


@dataclass(eq=False, slots=True)
class _Node:
    """The longest suffix of the text so far that is the beginning of a stop string."""

    length: int
    candidates: range  # The indices of the sorted stop strings that begin with this suffix.
    shorter: "_Node | None" = None  # The next longest suffix that begins a stop string.
    match: str | None = None  # Of the stop strings that end here, the one that is listed first.
    following: dict[str, "_Node"] = field(default_factory=dict)


class _Automaton:
    """Aho-Corasick, so that a character costs the same however many stop strings there are.

    States are made when the text first reaches them, so a long list costs little more than a sort.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._ranks = {stop: rank for rank, stop in enumerate(dict.fromkeys(stops))}
        self._sorted = sorted(self._ranks)
        self.start = _Node(0, range(len(self._sorted)))

    def step(self, state: _Node, character: str) -> _Node:
        unexplored, link = [], state
        while character not in link.following:
            unexplored.append(link)
            if link.shorter is None:
                reached = self.start
                break
            link = link.shorter
        else:
            reached = link.following[character]
        for link in reversed(unexplored):
            reached = link.following[character] = self._extend(link, character, reached)
        return reached

    def _extend(self, state: _Node, character: str, shorter: _Node) -> _Node:
        """The state one character longer, or `shorter` if no stop string goes on that way."""
        at, within = state.length, state.candidates
        first, last = (
            find(self._sorted, character, within.start, within.stop, key=lambda s: s[at : at + 1])
            for find in (bisect.bisect_left, bisect.bisect_right)
        )
        if first == last:
            return shorter
        match, stop = shorter.match, self._sorted[first]
        if len(stop) == at + 1 and (match is None or self._ranks[stop] < self._ranks[match]):
            match = stop
        return _Node(at + 1, range(first, last), shorter, match)


class StopStrings:
    """A request's stop strings, which all its choices share on the engine's thread."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, form: ReplyForm = CONTENT_ONLY
    ) -> None:
        stops = params.stop or ()
        self.form, markers = form, form.markers
        # Reasoning is no place for a stop string, unless that names a marker such as `</think>`.
        self.in_reasoning = {s for s in stops if any(marker in s for marker in markers)}
        self.params, self.in_text = params, _Automaton(stops)
        # A stop string that spells out a special token must be found even where the text leaves
        # such tokens out. No other one may match inside such a token, as "end" in "<|im_end|>".
        named = params.skip_special_tokens and list(filter(tokenizer.holds_special_token, stops))
        self.with_special_tokens = _Automaton(named) if named else None


class _AnswerFinder:
    """Finds where the text after a reply's reasoning begins."""

    def __init__(self, form: ReplyForm) -> None:
        self._tags = form.reasoning
        self.start = None if form.reasoning else 0
        self.may_think = bool(form.reasoning) and not form.starts_in_reasoning
        self._recent = ""  # As many of the last characters as a marker has.

    def add(self, character: str, index: int) -> None:
        assert self._tags
        opener, closer = self._tags
        if self.may_think:
            self._recent = (self._recent + character).lstrip()
            if not opener.startswith(self._recent):
                self.start, self.may_think = 0, False
            elif self._recent == opener:
                self._recent, self.may_think = "", False
        elif self._recent != closer:
            self._recent = (self._recent + character)[-len(closer) :]
        elif not character.isspace():
            self.start = index


class StopFinder:
    """Looks for a request's stop strings in the text of one choice."""

    def __init__(self, stops: StopStrings, detokenizer: Detokenizer) -> None:
        self._stops, self._detokenizer = stops, detokenizer
        self._tokens = self._length = 0
        self._state = stops.in_text.start
        self._special_state = (stops.with_special_tokens or stops.in_text).start
        # Maps each position in the text with its special tokens to one in the text without them.
        self._places = array.array("q", [0])
        self._answer = _AnswerFinder(stops.form)
        self._first: tuple[str, int] | None = None  # A match, and its end, before any reasoning.
        self.settled = 0  # No stop string can take away this many leading characters.

    def add(self, token: int) -> str | None:
        """Read a token. If it completes a stop string, `settled` ends the text there."""
        params, special = self._stops.params, self._stops.with_special_tokens
        self._tokens += 1
        text = self._detokenizer.add(token)
        skipped = self._detokenizer.skipped_text(token) if special else ""
        for character in text or skipped:
            if text:
                if self._answer.start is None:
                    self._answer.add(character, self._length)
                self._length += 1
                self._state = self._stops.in_text.step(self._state, character)
            if special:
                self._places.append(self._length)
                self._special_state = special.step(self._special_state, character)
            if self._tokens <= params.min_tokens:
                continue
            if text and (found := self._match()):
                match, end = found
                self.settled = end if params.include_stop_str_in_output else end - len(match)
                return match
            if stop := self._special_state.match:
                self._settle(self._places[-1 - len(stop)])
                return stop
        undecided = self._places[-1 - self._special_state.length] if special else self._length
        self._settle(min(undecided, self._length - self._state.length))
        if self._first and self._answer.may_think:
            self.settled = min(self.settled, self._first[1] - len(self._first[0]))
        return None

    def _match(self) -> tuple[str, int] | None:
        """A stop string that ends the text, and where it ends."""
        stop, answer = self._state.match, self._answer
        if stop and stop in self._stops.in_reasoning:
            return stop, self._length
        if stop and answer.may_think:  # It counts only if no reasoning follows.
            self._first = self._first or (stop, self._length)
        if answer.start is None:
            return None
        if answer.start == 0 and self._first:
            return self._first
        return (stop, self._length) if stop and self._length - len(stop) >= answer.start else None

    def _settle(self, stop_start: int) -> None:
        self.settled = self._length if self._stops.params.include_stop_str_in_output else stop_start
