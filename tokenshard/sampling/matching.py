"""llguidance's matchers. Nothing imports this module until a request has a grammar."""

import itertools
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenshard.kernels.sampling import BITMAP_WORD
from tokenshard.protocol.grammars import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)  # A verbose error quotes the whole output.
# By default, llguidance allows only the tokenizer's own spelling of text that the grammar forces.
# Another constraint may ban that very token, and a trace may hold another spelling.
_EVERY_SPELLING = '\n%llguidance {"no_forcing": true}\n'


class GrammarError(ValueError):
    """A grammar does not compile, outgrows a limit, or cannot take a token."""


class Compiler:
    """Compiles grammars for one vocabulary. Other threads run while it does."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._eos_ids = vocabulary.eos_ids
        wrapper = TokenizerWrapper(_TokenTable(vocabulary))
        self._tokenizer = LLTokenizer(wrapper, eos_token=vocabulary.eos_ids)

    def compile(self, lark: str) -> "Matcher":
        """A matcher at the start of the output. If the grammar is bad, its methods raise."""
        grammar = LLMatcher.grammar_from_lark(lark + _EVERY_SPELLING)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return Matcher(matcher, self._eos_ids)


class Matcher:
    """Follows one output through a grammar. After an EOS it allows only EOS."""

    def __init__(self, matcher: LLMatcher, eos_ids: Sequence[int]) -> None:
        self._matcher, self._eos_ids = matcher, eos_ids
        self.length = 0  # tokens consumed
        self._end: int | None = None  # the length before the first EOS

    def copy(self) -> "Matcher":
        """A copy of this matcher, which must not have consumed anything."""
        return Matcher(self._matcher.deep_copy(), self._eos_ids)

    def accepts(self, tokens: list[int]) -> bool:
        """Whether these tokens may follow. Unlike `consume`, this is safe if they may not."""
        text = list(itertools.takewhile(lambda token: token not in self._eos_ids, tokens))
        if not all(token in self._eos_ids for token in tokens[len(text) :]):
            return False
        if self._end is not None or self._matcher.is_stopped():
            return not text
        checked = tokens[: len(text) + 1]
        return self._matcher.validate_tokens(checked) == len(checked)

    def consume(self, token: int) -> None:
        # llguidance never sees an EOS, because it does not count one when it rolls back.
        if token in self._eos_ids and self._matcher.is_accepting():
            self._end = self.length if self._end is None else self._end
        elif token in self._eos_ids or self._end is not None:
            raise GrammarError(f"token {token} does not fit the grammar")
        elif not self._matcher.consume_token(token):
            raise self._error()
        self.length += 1

    def roll_back(self, length: int) -> None:
        """Forget all but the first `length` tokens, at a cost that does not grow with them."""
        seen = self.length if self._end is None else self._end
        if seen > length and not self._matcher.rollback(seen - length):
            raise self._error()
        self.length = length
        self._end = None if seen >= length else self._end

    def fill(self, bitmap: np.ndarray) -> bool:
        """Write the next tokens to int32 `bitmap` [words]. True if only EOS is among them."""
        if self._end is None and not self._matcher.is_stopped():
            self._matcher.unsafe_compute_mask_ptr(bitmap.ctypes.data, bitmap.nbytes)
        if self._matcher.is_error():
            raise self._error()
        if self._end is None and not self._matcher.is_stopped():
            return False
        bitmap.fill(0)
        for token in self._eos_ids:
            bitmap.view(np.uint32)[token // BITMAP_WORD] |= 1 << token % BITMAP_WORD
        return True

    def _error(self) -> GrammarError:
        return GrammarError(self._matcher.get_error().removesuffix("<non-verbose/>").strip())


class _TokenTable:
    """A vocabulary in the form that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self.special_token_ids = vocabulary.tokens, vocabulary.special_ids
        self.eos_token_id = vocabulary.eos_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenises only text that it forces, and it forces none here."""
        return []
