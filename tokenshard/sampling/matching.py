"""llguidance's matchers. Nothing imports this module until a request has a grammar."""

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenshard.protocol.grammars import Vocabulary
from tokenshard.utils import cdiv

if TYPE_CHECKING:
    import numpy as np

# The parser's budget for each mask. Its items follow from the grammar and the output alone. An item
# costs up to the square of the items in its row, and only an ambiguous or right-recursive grammar
# fills a row with more items than its text has parts, so a short grammar is allowed shorter rows.
_ITEMS_A_MASK = 50_000
_FEWEST_ITEMS_A_ROW, _ITEMS_A_CHARACTER, _MOST_ITEMS_A_ROW = 512, 4, 2000
_PAST_THE_BUDGET = re.compile(r"Too many items \(limit|Current row has \d+ items")
# The lexer is a cache that all copies of a matcher share. A state takes about 400 bytes.
_LEXER_STATES, _LEXER_FUEL = 100_000, 1_000_000
_TOKENS_A_REFUEL = 64  # Only a mask renews the lexer's fuel, but consuming a token spends it too.

# By default, llguidance allows only the tokenizer's own spelling of text that the grammar forces.
# Another constraint may ban that very token, and a trace may hold another spelling.
_EVERY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
# Lark's strings, special tokens, comments and regexes, in which "::" marks no parameter.
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"|<[^<>\s]++>|(?:#|//).*|/(?:[^/\\]|\\.)++/')


class GrammarError(ValueError):
    """A grammar does not compile, outgrows a limit, or cannot take a token."""


class MaskBudgetError(GrammarError):
    """A mask needs too much of the parser, as it would with any other matcher of this grammar."""


class Compiler:
    """Compiles grammars for one vocabulary. Other threads run while it does."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._eos_ids, words = vocabulary.eos_ids, cdiv(len(vocabulary.tokens), 32)
        self._eos_mask = sum(1 << token for token in self._eos_ids).to_bytes(4 * words, "little")
        wrapper = TokenizerWrapper(_TokenTable(vocabulary))
        self._tokenizer = LLTokenizer(wrapper, eos_token=vocabulary.eos_ids)

    def compile(self, lark: str) -> "Matcher":
        """A matcher at the start of the output. If the grammar is bad, its methods raise."""
        # llguidance checks its limits between rows, and with parameters one row may never end.
        if "::" in lark and "::" in _QUOTED.sub("", lark):
            raise GrammarError("rules with parameters (`name::_`) are not supported")
        row = min(_FEWEST_ITEMS_A_ROW + _ITEMS_A_CHARACTER * len(lark), _MOST_ITEMS_A_ROW)
        limits = LLParserLimits(
            max_items_in_row=row,
            step_max_items=_ITEMS_A_MASK,
            step_lexer_fuel=_LEXER_FUEL,
            max_lexer_states=_LEXER_STATES,
            verbose_errors=False,  # A verbose error quotes the whole output.
        )
        matcher = LLMatcher(self._tokenizer, lark + _EVERY_SPELLING, log_level=0, limits=limits)
        return Matcher(matcher, self._eos_ids, self._eos_mask)


class Matcher:
    """Follows one output through a grammar. After an EOS it allows only EOS."""

    def __init__(self, matcher: LLMatcher, eos_ids: Sequence[int], eos_mask: bytes) -> None:
        self._matcher, self._eos_ids, self._eos_mask = matcher, eos_ids, eos_mask
        self.length = 0  # tokens consumed
        self._end: int | None = None  # the length before the first EOS
        self._path: list[int] = []  # the tokens consumed, and after them any that were rolled back
        self._unmasked = 0  # tokens consumed since the last mask

    def copy(self) -> "Matcher":
        """A copy of this matcher, which must not have consumed anything."""
        return Matcher(self._matcher.deep_copy(), self._eos_ids, self._eos_mask)

    def accepts(self, tokens: list[int]) -> bool:
        """Whether these tokens may follow. Unlike `consume`, this is safe if they may not."""
        text = list(itertools.takewhile(lambda token: token not in self._eos_ids, tokens))
        if not all(token in self._eos_ids for token in tokens[len(text) :]):
            return False
        if self._is_over():
            return not text
        checked = tokens[: len(text) + 1]
        if self._matcher.validate_tokens(checked) == len(checked):
            return True
        self.mask()  # A lexer that is full refuses every token, and only a mask reports that.
        return False

    def consume(self, token: int) -> None:
        # llguidance keeps its last mask through a rollback, and would return it on another path
        # that reaches the same lexer state. A mask at the fork replaces it.
        leaves_path = self.length < len(self._path) and self._path[self.length] != token
        if leaves_path or self._unmasked >= _TOKENS_A_REFUEL:
            self.mask()
        # llguidance never sees an EOS, because it does not count one when it rolls back.
        if token in self._eos_ids and self._matcher.is_accepting():
            self._end = self.length if self._end is None else self._end
        elif token in self._eos_ids or self._end is not None:
            raise GrammarError(f"token {token} does not fit the grammar")
        elif not self._matcher.consume_token(token):
            raise self._error()
        if leaves_path or self.length == len(self._path):
            self._path[self.length :] = [token]
        self.length += 1
        self._unmasked += 1

    def roll_back(self, length: int) -> None:
        """Forget all but the first `length` tokens, at a cost that does not grow with them."""
        seen = self.length if self._end is None else self._end
        if seen > length and not self._matcher.rollback(seen - length):
            raise self._error()
        self.length = length
        self._end = None if seen >= length else self._end

    def mask(self) -> bytes:
        """The next tokens, as a bitmap of little-endian words of 32 bits."""
        self._unmasked = 0
        bitmap = self._eos_mask if self._is_over() else self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise self._error()
        return bitmap[: len(self._eos_mask)]  # llguidance keeps a spare bit after the last token.

    def fill(self, bitmap: "np.ndarray") -> bool:
        """Write the next tokens to int32 `bitmap` [words]. True if only EOS is among them."""
        bitmap.data.cast("B")[:] = self.mask()
        return self._is_over()

    def _is_over(self) -> bool:
        if self._matcher.is_error():
            raise self._error()
        return self._end is not None or self._matcher.is_stopped()

    def _error(self) -> GrammarError:
        message = self._matcher.get_error().removesuffix("<non-verbose/>").strip()
        if _PAST_THE_BUDGET.search(message):
            return MaskBudgetError(
                "a mask takes more than its budget of work, as it does if the grammar is ambiguous "
                "or deeply right-recursive, or offers over about 500 optional properties or 2,000 "
                f"alternatives at one place ({message})"
            )
        return GrammarError(message)


class _TokenTable:
    """A vocabulary in the form that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self.special_token_ids = vocabulary.tokens, vocabulary.special_ids
        self.eos_token_id = vocabulary.eos_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenises only text that it forces, and it forces none here."""
        return []
