"""Writes the Lark rules for the values that fit a schema. Each shape is written once.

`ValueWriter` writes JSON. Subclasses change how strings, constants and keys are spelt.
"""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokenshard.api.limits import MAX_GRAMMAR_BYTES
from tokenshard.protocol.grammars import WHITESPACE, json_rule, literal
from tokenshard.text.schemas import terminals
from tokenshard.text.schemas.one_of import exclusive_shapes
from tokenshard.text.schemas.reading import MOST_STEPS, TOO_DEEP
from tokenshard.text.schemas.shapes import (
    Array,
    Constants,
    Number,
    Object,
    Place,
    Scalar,
    Schema,
    SchemaError,
    Shape,
    Text,
    lowest,
)

# A comment that begins so gives the place of the next line's schema, for llguidance's errors.
PLACE_COMMENT = "#: "
_JSON_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00([01][0-9a-fA-F]|7[fF]))*"/'
_UNESCAPED = r'/[^"\\\x00-\x1F\x7F]*/'
_LARGEST_BOUND = 1e18  # llguidance refuses a bound that is much larger.


class Rules:
    """The definitions of one grammar. Equal definitions get one name."""

    def __init__(self, special_tokens: Mapping[str, int] | None = None) -> None:
        """`special_tokens` are those that the grammar's markers hold."""
        self._special = special_tokens or {}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._size = 0
        self._checks: list[str] = []

    def rule(self, definition: str, place: Place | None = None, lazy: bool = False) -> str:
        return self._name("r", definition, place, "[lazy]" if lazy else "")

    def terminal(self, definition: str, place: Place | None = None) -> str:
        return self._name("T", definition, place, "")

    def either(self, alternatives: Iterable[str]) -> str:
        first, *others = dict.fromkeys(alternatives)
        return self.rule(" | ".join([first, *others])) if others else first

    def define(self, name: str, definition: str, place: Place | None = None) -> None:
        comment = f"{PLACE_COMMENT}{place}\n" if place else ""
        self._lines.append(f"{comment}{name}: {definition}")
        self._size += len(self._lines[-1])
        if self._size > MAX_GRAMMAR_BYTES:
            raise ValueError(f"the grammar is past the limit of {MAX_GRAMMAR_BYTES:,} bytes")

    def spell(self, marker: str) -> str:
        """An expression for a marker, parts of which may be special tokens."""
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else literal(part)
            for part in self._splitter.split(marker)
            if part
        )

    def ended(self, text: str, marker: str, place: Place | None = None, lazy: bool = False) -> str:
        """A terminal's text and then a marker. A `lazy` text ends where it first holds the marker.

        A terminal takes all the text that it can, so it must include an end that is text too.
        """
        head = self._splitter.split(marker, maxsplit=1)[0]
        whole = self.terminal(f"({text}) {literal(head)}" if head else text, place)
        if lazy and head == marker:
            return self.rule(whole, lazy=True)
        return f"{whole} {self.spell(marker.removeprefix(head))}".rstrip()

    def is_text(self, marker: str) -> bool:
        return not self._splitter.search(marker)

    def check(self, rule: str) -> None:
        """Has llguidance compile a rule that no output uses, so that it may refuse the grammar."""
        self._checks.append(rule)

    def grammar(self, start: str) -> str:
        if self._checks:
            start += f" | {self.terminal(terminals.NO_TEXT)} {self.either(self._checks)}"
        return "\n".join([f"start: {start}", *self._lines])

    def _name(self, kind: str, definition: str, place: Place | None, options: str) -> str:
        if (key := (kind + options, definition)) not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self.define(self._names[key] + options, definition, place)
        return self._names[key]


class ValueWriter:
    """Its methods return Lark expressions, or raise a SchemaError that names the place."""

    # A call's arguments are read as numbers, and a longer exponent is past every number type.
    any_number = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/"

    def __init__(self, rules: Rules, whitespace: str | None = WHITESPACE) -> None:
        self.rules, self._whitespace = rules, whitespace
        self._written: dict[Shape, str] = {}
        self._unwritten: list[Array | Object] = []
        self._is_writing = False
        self._shapes: dict[Schema, list[Shape]] = {}
        self._narrowed: dict[Schema, tuple[Shape, ...]] = {}
        self._is_possible: dict[Shape, bool] = {}
        self._comparisons = 0

    def value(self, schema: Schema) -> str:
        return self.rules.either(map(self.shape, self.some_shapes(schema)))

    def some_shapes(self, schema: Schema) -> list[Shape]:
        """As `shapes`, for a value that must be there."""
        if shapes := self.shapes(schema):
            return shapes
        causes = (
            schema.place.under(f".{key}")
            for shape in schema.shapes
            if isinstance(shape, Object)
            for key, value in shape.properties.items()
            if key in shape.required and not self._allows_some(value)
        )
        raise SchemaError(next(causes, schema.place), "no value fits it")

    def shapes(self, schema: Schema) -> list[Shape]:
        """The shapes that a grammar offers: those that some value has."""
        if schema not in self._shapes:
            try:
                self._shapes[schema] = [*filter(self._has_values, self._exclusive(schema))]
            except (ValueError, RecursionError) as error:
                reason = TOO_DEEP if isinstance(error, RecursionError) else str(error)
                raise SchemaError(schema.place, reason) from None
            for shape in self._shapes[schema]:
                if shape.problem:
                    raise SchemaError(shape.place, shape.problem)
        return self._shapes[schema]

    def shape(self, shape: Shape) -> str:
        if shape in self._written:
            return self._written[shape]
        match shape:
            case Constants():
                self._written[shape] = self.constants(shape.values)
            case Text():
                self._written[shape] = self.string(shape)
            case Number():
                self._written[shape] = self.number_terminal(shape) or self._bounded_number(shape)
            case Array() | Object():
                self._written[shape] = f"v{len(self._written)}"
                self._unwritten.append(shape)
                self._write_containers()
        return self._written[shape]

    def constants(self, values: Sequence[Scalar]) -> str:
        """An enum is one lexeme, since the parser works for each alternative in each mask."""
        spellings = (spelling for value in values for spelling in self.spellings(value))
        return self.rules.terminal(" | ".join(map(literal, dict.fromkeys(spellings))))

    def spellings(self, value: Scalar) -> list[str]:
        same = [int(value)] if isinstance(value, float) and value.is_integer() else []
        return [json.dumps(v, ensure_ascii=False, allow_nan=False) for v in (value, *same)]

    def string(self, shape: Text) -> str:
        if shape.excluded_patterns or any(map(terminals.has_lookahead, shape.patterns)):
            return self.rules.terminal(self.quoted(shape), shape.place)
        return self._json_string(shape)

    def bare_text(self, shape: Text) -> str:
        """A terminal for the strings of a shape, as they are.

        Only in `%json` does llguidance refuse limits that contradict each other.
        """
        demands = [*shape.patterns, *shape.formats]
        has_length = bool(shape.min_length) or shape.max_length is not None
        if len(demands) + has_length > 1 and not any(map(terminals.has_lookahead, demands)):
            self.rules.check(self._json_string(shape))
        return terminals.text(shape)

    def _json_string(self, shape: Text) -> str:
        own = {"type": "string", "minLength": shape.min_length, "maxLength": shape.max_length}
        demands = [{"pattern": p} for p in shape.patterns] + [{"format": f} for f in shape.formats]
        return self._leaf(own | {"allOf": demands or None}, shape.place)

    def quoted(self, shape: Text) -> str:
        """A terminal for those strings of a shape that need no escapes."""
        return f'("\\"" ({terminals.text(shape)} & {_UNESCAPED}) "\\"")'

    def number_terminal(self, shape: Number) -> str | None:
        """A terminal for the numbers of a shape, unless only llguidance can spell them."""
        if shape.multiples:
            return None
        if (shape.minimum, shape.maximum) == (-math.inf, math.inf):
            return self.rules.terminal(
                "/-?(0|[1-9][0-9]*)/" if shape.is_integer else self.any_number
            )
        if shape.is_integer:
            return self.rules.terminal(terminals.integers(shape.minimum, shape.maximum))
        return None

    def key(self, key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def other_keys(self, shape: Text, taken: Iterable[str]) -> str:
        """The keys of a shape, but for those that an object names."""
        keys = _JSON_STRING if is_any_text(shape) else self.quoted(shape)
        return self.rules.terminal(without(keys, map(self.key, taken)), shape.place)

    def orders(self, keys: Iterable[str]) -> list[list[str]]:
        """The orders in which an object's properties may come."""
        return [list(keys)]

    def members(
        self,
        shape: Object,
        member: Callable[[str | Text, Schema], str],
        separator: str = "",
        allows_others: bool = True,
    ) -> tuple[list[str], bool]:
        """The expressions for some members of an object, and whether it may also have none.

        `member` writes a named key or the keys of a shape, with the value.
        """
        named = {k: member(k, s) for k, s in shape.properties.items() if self.shapes(s)}
        others = [member(*pair) for pair in self._others(shape)] if allows_others else []
        other = self.rules.either(others) if others else None
        least, most = shape.min_properties, shape.max_properties
        if least <= len(shape.required):
            least = 0
        if most is not None and not other and most >= len(named):
            most = None
        found = []
        for order in self.orders(named):
            items = [(named[key], key in shape.required) for key in order]
            for count, start in self._starts(items, separator, least, most).items():
                left = None if most is None else most - count
                found += _followed(start, other, separator, max(least - count, 0), left)
        if not found:
            raise SchemaError(shape.place, "no value fits it")
        return [expression for expression in found if expression], "" in found

    def _starts(
        self, items: list[tuple[str, bool]], separator: str, least: int, most: int | None
    ) -> dict[int, str]:
        """An expression for the named members, for each count of them that must be told apart."""
        highest = max(least, bool(separator)) if most is None else most
        starts = {0: ""}
        for item, is_required in items:
            ways: dict[int, list[str]] = {}
            for count, start in starts.items():
                added = f"{separator} {item}" if count else item
                if count == highest and most is None:
                    added = added if is_required else f"({added})?"
                    ways.setdefault(count, []).append(f"{start} {added}")
                    continue
                if not is_required:
                    ways.setdefault(count, []).append(start)
                if count < highest:
                    ways.setdefault(count + 1, []).append(f"{start} {added}")
            starts = {count: self.rules.either(found) for count, found in ways.items()}
        return starts

    def _others(self, shape: Object) -> list[tuple[str | Text, Schema]]:
        """The keys that an object does not name, with the schema of their values."""
        pairs: list[tuple[str | Text, Schema]] = []
        for keys in self.shapes(shape.keys) if shape.keys.has_type_of("") else ():
            if isinstance(keys, Constants):
                listed = (
                    k for k in keys.values if isinstance(k, str) and k not in shape.properties
                )
                pairs += [(key, shape.value_of(key)) for key in listed]
            elif isinstance(keys, Text):
                for pattern, values in [*shape.patterns.items(), (None, shape.others)]:
                    own = dataclasses.replace(
                        keys,
                        place=shape.place,
                        patterns=keys.patterns if pattern is None else (*keys.patterns, pattern),
                        excluded_patterns=tuple(p for p in shape.patterns if p != pattern),
                    )
                    pairs.append((own, values))
        return [(keys, values) for keys, values in pairs if self.shapes(values)]

    def _write_containers(self) -> None:
        """A queue takes the place of recursion, since definitions may form a long chain."""
        if self._is_writing:
            return
        self._is_writing = True
        while self._unwritten:
            shape = self._unwritten.pop()
            is_array = isinstance(shape, Array)
            some, may_be_empty = (
                self._items(shape) if isinstance(shape, Array) else self._pairs(shape)
            )
            opener, closer = "[]" if is_array else "{}"
            ends = [f"{inside} {self._sign(closer, after=False)}" for inside in some]
            ends += [literal(closer)] * may_be_empty
            definition = f"{self._sign(opener, before=False)} ({' | '.join(ends)})"
            self.rules.define(self._written[shape], definition)
        self._is_writing = False

    def _pairs(self, shape: Object) -> tuple[list[str], bool]:
        def member(key: str | Text, value: Schema) -> str:
            spelt = (
                self.key(key) if isinstance(key, str) else self.other_keys(key, shape.properties)
            )
            return f"{spelt} {self._sign(':')} {self.value(value)}"

        return self.members(shape, member, self._sign(","))

    def _items(self, shape: Array) -> tuple[list[str], bool]:
        schemas = [*shape.prefix, shape.items][: shape.max_items]
        impossible = (index for index, schema in enumerate(schemas) if not self.shapes(schema))
        most = lowest([shape.max_items, next(impossible, None)])
        if most == 0:
            return [], True
        comma, head = self._sign(","), (shape.prefix or (shape.items,))[:most]
        rest = ""
        if most is None or most > len(head):
            least, left = max(shape.min_items - len(head), 0), most and most - len(head)
            rest = f"({comma} {self.value(shape.items)}){terminals.repeat(least, left)}"
        for index in reversed(range(1, len(head))):
            rest = f"{comma} {self.value(head[index])} {rest}"
            rest = rest if index < shape.min_items else f"{self.rules.rule(rest)}?"
        return [f"{self.value(head[0])} {rest}"], not shape.min_items

    def _sign(self, sign: str, before: bool = True, after: bool = True) -> str:
        """Punctuation and the whitespace beside it are one lexeme."""
        if not self._whitespace:
            return literal(sign)
        space = self.rules.terminal(terminals.regex(self._whitespace)) + "?"
        return self.rules.terminal(f"{space * before} {literal(sign)} {space * after}".strip())

    def _bounded_number(self, shape: Number) -> str:
        def clamped(bound: float) -> float | None:
            return (
                None if abs(bound) == math.inf else max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
            )

        own = {
            "type": "integer" if shape.is_integer else "number",
            "exclusiveMinimum" if shape.excludes_minimum else "minimum": clamped(shape.minimum),
            "exclusiveMaximum" if shape.excludes_maximum else "maximum": clamped(shape.maximum),
            "allOf": [{"multipleOf": step} for step in shape.multiples] or None,
        }
        is_far = shape.minimum >= _LARGEST_BOUND or shape.maximum <= -_LARGEST_BOUND
        ways = [] if is_far else [self._leaf(own, shape.place)]
        if not shape.multiples and (spellings := terminals.with_exponent(shape)):
            ways.append(self.rules.terminal(" | ".join(spellings)))
        if not ways:
            raise SchemaError(shape.place, "its bounds are too large for a grammar")
        return self.rules.either(ways)

    def _leaf(self, schema: Mapping[str, object], place: Place) -> str:
        given = {name: value for name, value in schema.items() if value is not None}
        return self.rules.rule(json_rule(given, whitespace=None), place)

    def _exclusive(self, schema: Schema) -> tuple[Shape, ...]:
        if schema not in self._narrowed:
            self._narrowed[schema] = exclusive_shapes(schema, self._compare)
        return self._narrowed[schema]

    def _allows_some(self, schema: Schema) -> bool:
        return any(map(self._has_values, self._exclusive(schema)))

    def _has_values(self, shape: Shape) -> bool:
        if shape not in self._is_possible:
            self._is_possible[shape] = True  # This stands while a schema leads back to itself.
            match shape:
                case Constants():
                    self._is_possible[shape] = bool(shape.values)
                case Array():
                    needed = [*shape.prefix, shape.items][: shape.min_items]
                    self._is_possible[shape] = all(map(self._allows_some, needed))
                case Object():
                    self._is_possible[shape] = self._has_members(shape)
        return self._is_possible[shape]

    def _has_members(self, shape: Object) -> bool:
        named = shape.properties
        if not all(self._allows_some(s) for key, s in named.items() if key in shape.required):
            return False
        return (
            shape.min_properties <= len(shape.required)
            or shape.min_properties <= sum(map(self._allows_some, named.values()))
            or any(map(self._allows_some, [shape.others, *shape.patterns.values()]))
        )

    def _compare(self, count: int) -> None:
        self._comparisons += count
        if self._comparisons > MOST_STEPS:
            raise ValueError(f"oneOf takes more than the limit of {MOST_STEPS:,} comparisons")


class DocumentWriter(ValueWriter):
    """Writes a response format, whose text the engine does not read."""

    any_number = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"


def is_any_text(shape: Text) -> bool:
    limits = shape.min_length, shape.patterns, shape.excluded_patterns, shape.formats
    return shape.max_length is None and not any(limits)


def without(terminal: str, excluded: Iterable[str]) -> str:
    listed = " | ".join(excluded)
    return f"{terminal} & ~({listed})" if listed else terminal


def _followed(
    start: str, item: str | None, separator: str, least: int, most: int | None
) -> list[str]:
    """The expressions for `start` and then from `least` to `most` items."""
    if item is None or most == 0:
        return [] if least else [start]
    if start:
        return [f"{start} ({separator} {item}){terminals.repeat(least, most)}"]
    some = _followed(item, item, separator, max(least - 1, 0), most and most - 1)
    return some if least else [*some, ""]
