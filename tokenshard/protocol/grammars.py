"""A grammar is known by its Lark text. Here are pieces of that, and what workers are told."""

import json
from typing import Any

import msgspec

# Without a bound, a model that does not know what to say next may write whitespace for ever.
WHITESPACE = r"[ \t\r\n]{1,40}"
TRIAL_STACK_BYTES = 8 * 2**20  # No grammar reaches a worker unless it compiles on such a stack.


class Vocabulary(msgspec.Struct, frozen=True):
    """What a grammar needs to know of the tokenizer."""

    tokens: list[bytes]  # by id, what each adds to a text; empty if the tokenizer lacks the id
    special_ids: list[int]  # these match only where a grammar names them, and never as text
    eos_ids: list[int]


class Trial(msgspec.Struct, frozen=True):
    """Asks whether a grammar compiles within the limits, and whether a trace fits it."""

    grammar: str  # in Lark or GBNF
    trace: list[int]


class TrialResult(msgspec.Struct, frozen=True, kw_only=True):
    refusal: str | None = None
    lark: str = ""
    compiled_bytes: int = 0
    is_last: bool  # No further trial is answered on this connection.


class GrammarUpdate(msgspec.Struct, frozen=True):
    vocabulary: Vocabulary | None  # sent with the first grammar
    compile: list[str]
    drop: list[str]


def json_rule(schema: Any, whitespace: str | None = WHITESPACE) -> str:
    """A Lark expression for the JSON values that fit a schema."""
    if not isinstance(schema, dict):
        raise TypeError("a schema must be a JSON object")
    options = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    schema = schema | {"x-guidance": options | schema.get("x-guidance", {})}
    return f"%json {json.dumps(schema, ensure_ascii=False, allow_nan=False)}"


def literal(text: str) -> str:
    """A Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
