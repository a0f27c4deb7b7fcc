"""Turns `structured_outputs` into a Lark grammar, and has a process of its own try it.

llguidance is imported inside a function, so that a process without grammars never loads it.
"""

import functools
import json
import re
from collections.abc import Collection

from tokenshard.api.errors import InvalidRequestError, reading
from tokenshard.api.limits import MAX_GRAMMAR_BYTES
from tokenshard.api.params import SamplingParams, StructuredOutputsParams
from tokenshard.protocol.grammars import (
    WHITESPACE,
    Trial,
    TrialResult,
    Vocabulary,
    json_rule,
    literal,
)
from tokenshard.text.grammar_sandbox import GrammarSandbox
from tokenshard.text.schemas.lark import PLACE_COMMENT, DocumentWriter, Rules
from tokenshard.text.schemas.reading import SchemaReader
from tokenshard.text.schemas.shapes import SchemaError
from tokenshard.text.tokenizer import Tokenizer

FIELD = "structured_outputs"
_KINDS = "json", "json_object", "regex", "choice", "grammar"
_LONGEST_ERROR = 600


class GrammarChecker:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._sandbox = GrammarSandbox(lambda: self.vocabulary)
        # Refusals are raised and so not cached, since a deadline may have passed by ill luck.
        self._run_once = functools.lru_cache(64)(self._run)

    def grammar_of(self, params: SamplingParams) -> tuple[str | None, int]:
        """The request's grammar and its bytes once compiled, if it compiles and fits any trace."""
        if params.structured_outputs is None:
            return None, 0
        result = self._try(_as_text(params.structured_outputs), params.trace_decode_token_ids)
        return result.lark, result.compiled_bytes

    def to_lark(self, given: StructuredOutputsParams) -> str:
        """A grammar that is to become part of another."""
        return self._try(_as_text(given), None).lark

    def close(self) -> None:
        self._sandbox.close()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer, size = self._tokenizer, self._vocab_size
        assert tokenizer is not None
        eos_ids = sorted(self._eos_ids)
        special_ids = {token for token in tokenizer.special_tokens.values() if token < size}
        return Vocabulary(tokenizer.token_bytes(size), sorted({*special_ids, *eos_ids}), eos_ids)

    def _try(self, text: str, trace: list[int] | None) -> TrialResult:
        if self._tokenizer is None or not self._eos_ids:
            raise _refusal("the checkpoint needs a tokenizer and an EOS token")
        _check_size(text)
        result = self._run(text, trace) if trace else self._run_once(text)
        _check_size(result.lark)
        return result

    def _run(self, text: str, trace: list[int] | None = None) -> TrialResult:
        result = self._sandbox.run(Trial(text, trace or []))
        if result.refusal is not None:
            raise _refusal(_in_schema_terms(result.refusal, text))
        return result


def _as_text(given: StructuredOutputsParams) -> str:
    """Lark, or the caller's own GBNF, whose conversion may take long and is left to the trial."""
    from llguidance import regex_to_lark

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
            return given.grammar
        schema = {"type": "object"} if given.json_object else given.json
        whitespace = given.whitespace_pattern or WHITESPACE
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        return _json_grammar(text, None if given.disable_any_whitespace else whitespace)
    except SchemaError as error:
        raise _refusal(str(error)) from error
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"{kinds[0]} cannot be read: {error}") from error


@functools.lru_cache(maxsize=16)  # A batch repeats its schema.
def _json_grammar(text: str, whitespace: str | None) -> str:
    if not isinstance(schema := json.loads(text), dict):
        raise TypeError("a schema must be a JSON object")
    if "x-guidance" in schema:  # These options are for llguidance's own reading of a schema.
        return f"start: {json_rule(schema, whitespace)}"
    rules = Rules()
    return rules.grammar(DocumentWriter(rules, whitespace).value(SchemaReader().read(schema)))


def _in_schema_terms(refusal: str, lark: str) -> str:
    """Where llguidance refuses a line that a schema gave, this names the place in that schema."""
    if found := re.match(r"at (\d+)\(\d+\): (.*?)\n *\d+ \| ", refusal, re.DOTALL):
        comment = lark.split("\n")[max(int(found[1]) - 2, 0) :][:1]
        if comment and comment[0].startswith(PLACE_COMMENT):
            return f"{comment[0].removeprefix(PLACE_COMMENT)}: {' '.join(found[2].split())}"
    return refusal


def _check_size(text: str) -> None:
    with reading(FIELD):  # A schema's JSON text may spell half of a surrogate pair.
        size = len(text.encode())
    if size > MAX_GRAMMAR_BYTES:
        raise _refusal(f"it has {size:,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}")


def _refusal(reason: str) -> InvalidRequestError:
    if len(reason) > _LONGEST_ERROR:  # llguidance quotes the bad line, which may be a whole schema.
        reason = f"{reason[: _LONGEST_ERROR // 2]} ... {reason[-_LONGEST_ERROR // 2 :]}"
    return InvalidRequestError(f"{FIELD}: {reason}", FIELD)
