"""How large each field of a request may be. docs/limits.md states these.

A field is measured before it is converted, and only as far as its limit, so that a refusal costs
little however large the value is, and also if it holds itself.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from tokenshard.api.errors import InvalidRequestError, reading
from tokenshard.utils import shown

MAX_GRAMMAR_BYTES = 2**19
MAX_FIELDS = 1024


class Limit(NamedTuple):
    entries: int  # of the outermost list or object
    values: int  # in all its lists and objects together
    characters: int = 2**24  # of all its strings and keys together
    holds_ids: bool = False  # Its inner lists are then counted by their lengths, and not read.


_TABLE = Limit(2**19, 2**19, holds_ids=True)  # No vocabulary is as large.
_ROWS = Limit(2**20, 2**26, holds_ids=True)
_LABEL = Limit(MAX_FIELDS, MAX_FIELDS, 2**16)
LIMITS = {
    "logit_bias": _TABLE,
    "allowed_token_ids": _TABLE,
    "stop_token_ids": _TABLE,
    "logprob_token_ids": _TABLE,
    "trace_decode_token_ids": Limit(2**20, 2**20, holds_ids=True),
    "trace_sampling_mask": _ROWS,
    "prompt_logprob_token_ids": _ROWS,
    "bad_words": Limit(2**13, 2**13, 2**17),
    "stop": Limit(2**17, 2**17, 2**21),
    "structured_outputs": Limit(MAX_FIELDS, 2**18, MAX_GRAMMAR_BYTES),
    "extra_args": Limit(2**19, 2**19),
    **dict.fromkeys(("messages", "input", "system"), Limit(2**14, 2**18, 2**23)),
    "tools": Limit(2**12, 2**17, 2**22),
    "chat_template_kwargs": Limit(MAX_FIELDS, 2**18, 2**23),
    "cache_salt": _LABEL,
    "lora": _LABEL,
    "request_id": _LABEL,
}
_SCALARS = {int, float, bool, type(None)}


def check_count(fields: Mapping[str, Any]) -> None:
    if len(fields) > MAX_FIELDS:
        raise InvalidRequestError(f"there are too many fields: the limit is {MAX_FIELDS:,}")


def check_sizes(fields: Mapping[str, Any]) -> None:
    check_count(fields)
    for name, value in fields.items():
        if value is not None and name in LIMITS:
            with reading(name):
                _check(name, value, LIMITS[name])
        elif isinstance(name, str) and len(name) > _LABEL.characters:
            raise InvalidRequestError(f"unknown field {shown(name)}")


def _check(name: str, given: Any, limit: Limit) -> None:
    def refusal(most: int, unit: str) -> InvalidRequestError:
        return InvalidRequestError(f"{name} has too many {unit}: the limit is {most:,}", name)

    if isinstance(given, list | tuple | Mapping) and len(given) > limit.entries:
        raise refusal(limit.entries, "entries")
    pending, values, characters = [given], 0, 0
    while pending:
        if isinstance(value := pending.pop(), str | bytes):
            characters += len(value)
        elif hasattr(value, "shape"):
            values += math.prod(value.shape)
        elif members := _members(value):
            values += len(members)
            is_outermost = values == len(members)
            if values <= limit.values and (is_outermost or not limit.holds_ids):
                pending += _not_scalars(members)
                pending += _not_scalars(value) if isinstance(value, Mapping) else ()
        if values > limit.values:
            raise refusal(limit.values, "values")
        if characters > limit.characters:
            raise refusal(limit.characters, "characters")


def _members(value: Any) -> Collection[Any]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, Collection) else ()


def _not_scalars(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) not in _SCALARS]
