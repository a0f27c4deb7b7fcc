"""Checks values against a struct's field definitions, with messages that name the field."""

import difflib
import enum
import functools
import math
import reprlib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, TypeVar

import msgspec

from tokenshard.schema.errors import InvalidRequestError

S = TypeVar("S", bound=msgspec.Struct)


@dataclass(frozen=True)
class Problem:
    field: str
    message: str


def doc(description: str, **limits: Any) -> msgspec.Meta:
    """A field's help text and range."""
    return msgspec.Meta(description=description, **limits)


@functools.cache
def field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def check_fields(
    struct: type[msgspec.Struct], values: Mapping[str, Any], noun: str
) -> tuple[dict[str, Any], list[Problem]]:
    """The good values, converted to their fields' types, and what is wrong with the others."""
    types = field_types(struct)
    good, problems = {}, []
    for name, value in values.items():
        if name not in types:
            message = f"unknown or unsupported {noun} {name!r}{suggestion(str(name), types)}"
            problems.append(Problem(str(name), message))
            continue
        try:
            good[name] = _convert(value, types[name])
        except (msgspec.ValidationError, OverflowError, UnicodeError, RecursionError) as error:
            reason = _choices(types[name]) or str(error).replace("`", "")
            message = f"{name}={reprlib.repr(value)}: {reason[0].lower()}{reason[1:]}"
            problems.append(Problem(name, message))
    return good, problems


def checked(struct: type[S], values: Mapping[str, Any], noun: str) -> S:
    """A part of a request, built from `values` if they are all good."""
    good, problems = check_fields(struct, values, noun)
    if problems:
        raise InvalidRequestError("; ".join(p.message for p in problems), problems[0].field)
    return struct(**good)


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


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


def _convert(value: Any, annotation: Any) -> Any:
    # JSON spells the ids that key a mapping as strings.
    converted = msgspec.convert(plain(_integer_keys(value, annotation)), annotation, str_keys=True)
    if isinstance(converted, float) and not math.isfinite(converted):
        raise msgspec.ValidationError("Expected a finite number")
    return converted


def _integer_keys(value: Any, annotation: Any) -> Any:
    if isinstance(value, dict) and any(typing.get_origin(t) is dict for t in _members(annotation)):
        return {str(plain(key)): item for key, item in value.items()}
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
    return None
