"""Turns `structured_outputs` into a Lark grammar, and checks it on the caller's thread.

llguidance is imported inside the functions, so that a process without grammars never loads it.
"""

import functools
import json
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams, StructuredOutputsParams
from tokenshard.kernels.sampling import BITMAP_WORD
from tokenshard.protocol.grammars import WHITESPACE, Vocabulary, json_rule, literal
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.utils import cdiv

if TYPE_CHECKING:
    from tokenshard.sampling.matching import Compiler, Matcher

FIELD = "structured_outputs"
MAX_GRAMMAR_BYTES = 2**19
_KINDS = "json", "json_object", "regex", "choice", "grammar"
_LONGEST_ERROR = 600


class GrammarChecker:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)

    def grammar_of(self, params: SamplingParams) -> str | None:
        """The request's grammar, once it is known to compile and to fit any trace."""
        if params.structured_outputs is None:
            return None
        from tokenshard.sampling.matching import GrammarError

        if self._tokenizer is None or not self._eos_ids:
            raise _refusal("the checkpoint needs a tokenizer and an EOS token")
        grammar = to_lark(params.structured_outputs)
        try:
            start = self._compiled(grammar)
        except GrammarError as error:
            raise _refusal(str(error)) from error
        if trace := params.trace_decode_token_ids:
            _check_trace(start.copy(), trace)
        return grammar

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer, size = self._tokenizer, self._vocab_size
        assert tokenizer is not None
        eos_ids = sorted(self._eos_ids)
        special_ids = {token for token in tokenizer.special_tokens.values() if token < size}
        return Vocabulary(tokenizer.token_bytes(size), sorted({*special_ids, *eos_ids}), eos_ids)

    @functools.cached_property
    def _compiler(self) -> "Compiler":
        from tokenshard.sampling.matching import Compiler

        return Compiler(self.vocabulary)

    def _compile(self, grammar: str) -> "Matcher":
        if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
            raise _refusal(f"it has {size:,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}")
        with self._lock:
            compiler = self._compiler
        start = compiler.compile(grammar)
        # A trial of one token shows an empty language, and rules that drafts could not roll back.
        trial, mask = start.copy(), np.zeros(cdiv(len(self.vocabulary.tokens), BITMAP_WORD), "i4")
        trial.fill(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        if not len(allowed):
            raise _refusal("no token can begin it")
        trial.consume(int(allowed[-1]))
        trial.roll_back(0)
        return start


def to_lark(given: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    kinds = [kind for kind in _KINDS if getattr(given, kind) not in (None, False)]
    if len(kinds) != 1:
        raise _refusal(f"give exactly one of {', '.join(_KINDS)}")
    whitespace_options = given.disable_any_whitespace, given.whitespace_pattern is not None
    is_json = kinds[0].startswith("json")
    if all(whitespace_options) or (any(whitespace_options) and not is_json):
        raise _refusal("only JSON takes disable_any_whitespace or whitespace_pattern, and not both")
    try:
        if given.regex is not None:
            return f"start: /{regex_to_lark(given.regex, 'dw')}/"
        if given.choice is not None:
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, given.choice))}"
        if given.grammar is not None:
            return any_to_lark(given.grammar)
        schema = {"type": "object"} if given.json_object else given.json
        schema = json.loads(schema) if isinstance(schema, str) else schema
        whitespace = given.whitespace_pattern or WHITESPACE
        return f"start: {json_rule(schema, None if given.disable_any_whitespace else whitespace)}"
    except Exception as error:  # The converter of GBNF raises plain Exception.
        raise _refusal(f"{kinds[0]} cannot be read: {error}") from error


def _check_trace(matcher: "Matcher", trace: Sequence[int]) -> None:
    for index, token in enumerate(trace):
        if not matcher.accepts([token]):
            raise _refusal(f"trace_decode_token_ids[{index}], which is {token}, does not fit it")
        matcher.consume(token)


def _refusal(reason: str) -> InvalidRequestError:
    if len(reason) > _LONGEST_ERROR:  # llguidance quotes the bad line, which may be a whole schema.
        reason = f"{reason[: _LONGEST_ERROR // 2]} ... {reason[-_LONGEST_ERROR // 2 :]}"
    return InvalidRequestError(f"{FIELD}: {reason}", FIELD)
