"""Finds stop strings in a choice's text, a token at a time."""

import array
import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenshard.api.params import SamplingParams
from tokenshard.text.tokenizer import Detokenizer, Tokenizer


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

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        stops = params.stop or ()
        self.params, self.in_text = params, _Automaton(stops)
        # A stop string that spells out a special token must be found even where the text leaves
        # such tokens out. No other one may match inside such a token, as "end" in "<|im_end|>".
        named = params.skip_special_tokens and list(filter(tokenizer.holds_special_token, stops))
        self.with_special_tokens = _Automaton(named) if named else None


class StopFinder:
    """Looks for a request's stop strings in the text of one choice."""

    def __init__(self, stops: StopStrings, detokenizer: Detokenizer) -> None:
        self._stops, self._detokenizer = stops, detokenizer
        self._tokens = self._length = 0
        self._state = stops.in_text.start
        self._special_state = (stops.with_special_tokens or stops.in_text).start
        # Maps each position in the text with its special tokens to one in the text without them.
        self._places = array.array("q", [0])
        self.settled = 0  # No stop string can take away this many leading characters.

    def add(self, token: int) -> str | None:
        """Read a token. If it completes a stop string, `settled` ends the text there."""
        params, special = self._stops.params, self._stops.with_special_tokens
        self._tokens += 1
        text = self._detokenizer.add(token)
        skipped = self._detokenizer.skipped_text(token) if special else ""
        for character in text or skipped:
            if text:
                self._length += 1
                self._state = self._stops.in_text.step(self._state, character)
            if special:
                self._places.append(self._length)
                self._special_state = special.step(self._special_state, character)
            if self._tokens <= params.min_tokens:
                continue
            if text and (stop := self._state.match):
                self._settle(self._length - len(stop))
                return stop
            if stop := self._special_state.match:
                self._settle(self._places[-1 - len(stop)])
                return stop
        undecided = self._places[-1 - self._special_state.length] if special else self._length
        self._settle(min(undecided, self._length - self._state.length))
        return None

    def _settle(self, stop_start: int) -> None:
        self.settled = self._length if self._stops.params.include_stop_str_in_output else stop_start
