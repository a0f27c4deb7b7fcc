"""What a JSON schema says once it is read: a union of shapes, each of one JSON type."""

import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import regex

from tokenshard.utils import shown

Scalar = str | int | float | bool | None
# For each `oneOf` that a shape has come through, the identity of that keyword and the branch.
Branches = tuple[tuple[int, int], ...]

_LONGEST_PATH = 200
_MATCH_SECONDS, _MOST_REPEATS = 1.0, 10**6


class Place(NamedTuple):
    """Where a schema stands, in the words of an error."""

    tool: str | None = None
    path: str = ""

    def __str__(self) -> str:
        parts = [] if self.tool is None else [f"tool {shown(self.tool)}"]
        parts += [f"property {self.path.lstrip('.')!r}"] if self.path else []
        return ", ".join(parts) or "the schema"

    def under(self, step: str) -> "Place":
        return Place(self.tool, (self.path + step)[-_LONGEST_PATH:])


class SchemaError(ValueError):
    """No grammar can hold an output to a schema."""

    def __init__(self, place: Place, reason: str) -> None:
        super().__init__(f"{place}: {reason}")


class Patterns:
    """Matches the patterns of one request's schemas, within a limit on time for them all."""

    def __init__(self) -> None:
        self._seconds = _MATCH_SECONDS

    def match(self, pattern: str, text: str) -> bool:
        """A pattern that cannot be read, or for which no time is left, counts as matching."""
        start = time.thread_time()
        try:
            # Compiling a pattern writes out its repeats, and the timeout does not cover that.
            if self._seconds <= 0 or _repeats(pattern) > _MOST_REPEATS:
                return True
            return regex.search(pattern, text, timeout=self._seconds) is not None
        except (regex.error, TimeoutError, ValueError):
            return True
        finally:
            self._seconds -= time.thread_time() - start


@dataclass(frozen=True, eq=False, kw_only=True)
class Shape:
    """Shapes compare by identity, so what a schema shares by reference is written only once."""

    place: Place
    # Why no grammar can enforce the shape. A parser still reads values by the rest of it.
    problem: str | None = None

    def has_type_of(self, value: Any) -> bool:
        return True

    def accepts(self, value: Any) -> bool:
        return self.has_type_of(value)


class Schema:
    """It is resolved when first used, so that it can refer to itself and costs nothing unused."""

    def __init__(self, place: Place, resolve: Callable[[], list[tuple[Shape, Branches]]]) -> None:
        self.place, self._resolve = place, resolve

    @functools.cached_property
    def alternatives(self) -> list[tuple[Shape, Branches]]:
        return self._resolve()

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(dict.fromkeys(shape for shape, _ in self.alternatives))

    def has_type_of(self, value: Any) -> bool:
        return any(shape.has_type_of(value) for shape in self.shapes)

    def accepts(self, value: Any) -> bool:
        """Whether the value fits, if `oneOf` is taken as `anyOf` and formats are not checked."""
        return any(shape.accepts(value) for shape in self.shapes)


NOTHING = Schema(Place(), list)


@dataclass(frozen=True, eq=False, kw_only=True)
class Constants(Shape):
    """An enum of scalars. Null and the booleans are such enums too."""

    values: tuple[Scalar, ...]

    @functools.cached_property
    def identities(self) -> frozenset[tuple[bool, Scalar]]:
        return frozenset(map(identity, self.values))

    @functools.cached_property
    def _types(self) -> frozenset[type]:
        return frozenset(map(_json_type, self.values))

    def has_type_of(self, value: Any) -> bool:
        return _json_type(value) in self._types

    def accepts(self, value: Any) -> bool:
        return self.has_type_of(value) and identity(value) in self.identities


@dataclass(frozen=True, eq=False, kw_only=True)
class Text(Shape):
    matcher: Patterns
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()
    excluded_patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()

    def has_type_of(self, value: Any) -> bool:
        return isinstance(value, str)

    def accepts(self, value: Any) -> bool:
        return (
            isinstance(value, str)
            and _is_within(len(value), self.min_length, self.max_length)
            and all(self.matcher.match(pattern, value) for pattern in self.patterns)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Number(Shape):
    is_integer: bool = False
    minimum: float = -math.inf
    maximum: float = math.inf
    excludes_minimum: bool = False
    excludes_maximum: bool = False
    multiples: tuple[float, ...] = ()

    def has_type_of(self, value: Any) -> bool:
        return _json_type(value) is float

    def accepts(self, value: Any) -> bool:
        return (
            self.has_type_of(value)
            and not (self.is_integer and value % 1)
            and (self.minimum < value if self.excludes_minimum else self.minimum <= value)
            and (value < self.maximum if self.excludes_maximum else value <= self.maximum)
            and not any(Fraction(str(value)) % Fraction(str(step)) for step in self.multiples)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Array(Shape):
    prefix: tuple[Schema, ...]
    items: Schema  # The schema of the items after the prefix.
    min_items: int = 0
    max_items: int | None = None

    def item(self, index: int) -> Schema:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def has_type_of(self, value: Any) -> bool:
        return isinstance(value, list)

    def accepts(self, value: Any) -> bool:
        return (
            isinstance(value, list)
            and _is_within(len(value), self.min_items, self.max_items)
            and all(self.item(index).accepts(item) for index, item in enumerate(value))
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Object(Shape):
    matcher: Patterns
    properties: Mapping[str, Schema]  # In the schema's order, with every required key among them.
    required: frozenset[str]
    patterns: Mapping[str, Schema]  # The values of other keys, by a pattern of the key.
    others: Schema  # The values of all remaining keys.
    keys: Schema  # What the keys outside `properties` must fit.
    # False if the schema lists properties and is silent on others, which it then only tolerates.
    expects_others: bool
    min_properties: int = 0
    max_properties: int | None = None

    def value_of(self, key: str) -> Schema:
        if key in self.properties:
            return self.properties[key]
        found = (s for pattern, s in self.patterns.items() if self.matcher.match(pattern, key))
        return next(found, self.others)

    def has_type_of(self, value: Any) -> bool:
        return isinstance(value, dict)

    def accepts(self, value: Any) -> bool:
        return (
            isinstance(value, dict)
            and self.required <= value.keys()
            and _is_within(len(value), self.min_properties, self.max_properties)
            and all(key in self.properties or self.keys.accepts(key) for key in value)
            and all(self.value_of(key).accepts(item) for key, item in value.items())
        )


def identity(value: Scalar) -> tuple[bool, Scalar]:
    """In JSON, 1 equals 1.0 but not true."""
    return isinstance(value, bool), value


def lowest(limits: Iterable[int | None]) -> int | None:
    """The lowest of some upper limits, where None is no limit."""
    return min((limit for limit in limits if limit is not None), default=None)


def _repeats(pattern: str) -> int:
    """At least as many as the copies that a pattern's counts stand for."""
    of_groups = math.prod(int(count) or 1 for count in re.findall(r"\)\{(\d+)", pattern))
    return of_groups * sum(map(int, re.findall(r"\{(\d+)", pattern)))


def _json_type(value: Any) -> type:
    return float if type(value) is int else type(value)


def _is_within(count: int, least: int, most: int | None) -> bool:
    return least <= count and (most is None or count <= most)
