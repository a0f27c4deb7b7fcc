"""Checks values against a struct's field definitions, with messages that name the field."""

import difflib
import enum
import functools
import math
import typing
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.limits import check_count, check_sizes
from tokenshard.utils import shown

S = TypeVar("S", bound=msgspec.Struct)

# What transformers and OpenAI call some of the sampling parameters.
OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "num_return_sequences": "n",
}
# A data set's column is refused if it seems to be a typo, so "context" must not pass for "content".
_TYPO_SIMILARITY = 0.86
_LONGEST_NAME = 128  # No known name is near this long, and comparing costs time for each letter.
_EXACT_INTEGERS = 2**53  # A float of this size may be another integer that has been rounded.

# The caller's own labels, and hints about billing and caching. None of them changes a result.
_LABELS = {
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# Options that we lack, or that only some routes have. Such an option passes if its value is null,
# empty, or one of the values listed here, which ask for nothing.
LACKING: dict[str, tuple[Any, ...]] = {
    "tools": (),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": (),
    "function_call": ("none", "auto"),
    "documents": (),
    "response_format": ({"type": "text"},),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "store": (False, True),  # OpenAI would keep a copy for its dashboard.
    "suffix": (),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "priority": (0,),
    "echo": (False,),
}


@dataclass(frozen=True)
class Problem:
    field: str
    message: str


@functools.cache
def field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def check_fields(
    struct: type[msgspec.Struct], values: Mapping[str, Any], noun: str
) -> tuple[dict[str, Any], list[Problem]]:
    """The good values, converted to their fields' types, and what is wrong with the others.

    A null asks for nothing, so it counts as absent unless the field gives None a meaning.
    """
    types, defaults = field_types(struct), _defaults(struct)
    good, problems = {}, []
    for name, value in values.items():
        if name in defaults and value is defaults[name]:  # This spares a slow conversion.
            good[name] = value
            continue
        if value is None and name not in _fields_that_keep_null(struct):
            continue
        if name not in types:
            message = f"unknown or unsupported {noun} {name!r}{suggestion(str(name), types)}"
            problems.append(Problem(str(name), message))
            continue
        try:
            good[name] = _convert(value, types[name])
        except (msgspec.ValidationError, ValueError, OverflowError, RecursionError) as error:
            reason = _choices(types[name]) or str(error).replace("`", "")
            message = f"{name}={shown(value)}: {reason[0].lower()}{reason[1:]}"
            problems.append(Problem(name, message))
    return good, problems


def checked(struct: type[S], values: Mapping[str, Any], noun: str) -> S:
    """A part of a request, built from `values` if they are all good."""
    check_sizes(values)
    good, problems = check_fields(struct, values, noun)
    if problems:
        raise InvalidRequestError("; ".join(p.message for p in problems), problems[0].field)
    return struct(**good)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def without_ignored_fields(fields: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """`fields` without those outside `known` that ask for nothing.

    An option that we lack is refused here if it asks for something. An unknown field is left for
    the caller to refuse, unless it is null.
    """
    check_count(fields)
    kept = {}
    for name, value in fields.items():
        if name in known:
            kept[name] = value
        elif name in LACKING:
            if not (is_empty(value) or value in LACKING[name]):
                raise InvalidRequestError(f"{name} is not supported", name)
        elif name not in _LABELS and value is not None:
            kept[name] = value
    return kept


def typo_of(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` seems to misspell, if there is one."""
    name = name[:_LONGEST_NAME].lower()
    # A switch and its opposite are spelt alike, and neither is a typo of the other.
    opposites = {name.replace("disable", "enable"), name.replace("enable", "disable")} - {name}
    candidates = [other for other in known if other not in opposites]
    nearest = difflib.get_close_matches(name, candidates, n=1, cutoff=_TYPO_SIMILARITY)
    return next(iter(nearest or (other for other in candidates if _is_swap(name, other))), None)


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of a message that refuses `name`: a guess at what was meant, or nothing."""
    # By its letters, another API's name may be nearest to a field that means something else.
    meant = OTHER_NAMES.get(name) or typo_of(name, known)
    return f"; did you mean {meant!r}?" if meant in known else ""


def plain(value: Any) -> Any:
    """`value` with NumPy and torch values turned into Python's, and paths into text."""
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def whole_numbers(value: Any) -> Any:
    """`value` with 4.0 as 4, in lists too. A dataframe writes a column with gaps as floats."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS:
        return int(value)
    return list(map(whole_numbers, value)) if isinstance(value, list) else value


def _is_swap(name: str, other: str) -> bool:
    """Whether two neighbouring letters have changed places, which makes short names dissimilar."""
    return len(name) == len(other) and any(
        name[:i] + name[i + 1] + name[i] + name[i + 2 :] == other for i in range(len(name) - 1)
    )


@functools.cache
def _defaults(struct: type[msgspec.Struct]) -> dict[str, Any]:
    fields = msgspec.structs.fields(struct)
    return {f.name: f.default for f in fields if f.default is not msgspec.NODEFAULT}


@functools.cache
def _fields_that_keep_null(struct: type[msgspec.Struct]) -> set[str]:
    """The fields that take None, and those that have no default to fall back on."""
    fields = msgspec.structs.fields(struct)
    return {f.name for f in fields if f.required or {type(None), Any} & {*_members(f.type)}}


def _convert(value: Any, annotation: Any) -> Any:
    value = plain(_as_json_table(value, annotation))
    try:
        converted = msgspec.convert(value, annotation, str_keys=True)
    except msgspec.ValidationError:
        converted = msgspec.convert(whole_numbers(value), annotation, str_keys=True)
    if isinstance(converted, float) and not math.isfinite(converted):
        raise msgspec.ValidationError("Expected a finite number")
    return converted


def _as_json_table(value: Any, annotation: Any) -> Any:
    """A mapping with its keys as JSON spells them, which is as strings even for token ids.

    Arrow gives every row the keys of all rows, with nulls, so a typed mapping drops its nulls.
    """
    if isinstance(value, dict):
        for member in _members(annotation):
            if typing.get_origin(member) is dict:
                keeps_nulls = typing.get_args(member)[1] is Any
                return {str(plain(k)): v for k, v in value.items() if keeps_nulls or v is not None}
    return value


def _members(annotation: Any) -> list[Any]:
    """The types that an annotation allows, without their metadata."""
    if typing.get_origin(annotation) is Annotated:
        return _members(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) in (typing.Union, type(int | None)):
        return [member for arg in typing.get_args(annotation) for member in _members(arg)]
    return [annotation]


def _choices(annotation: Any) -> str | None:
    for member in _members(annotation):
        if isinstance(member, enum.EnumMeta):
            return "Expected one of " + ", ".join(map(str, member._value2member_map_))
        if typing.get_origin(member) is Literal:
            return "Expected one of " + ", ".join(map(str, typing.get_args(member)))
    return None
