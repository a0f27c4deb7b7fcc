"""Reads JSON schemas into shapes. The `referencing` library finds what each reference means.

A schema is first multiplied out into clauses: it holds if any clause does, and a clause holds if
all its schema objects do. Each clause then gives one shape for each type that it allows.

The libraries that multiply a schema out themselves sort its properties, and a model writes an
object in the order of its schema.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from tokenshard.text.schemas.keywords import JSON_TYPES, Keywords
from tokenshard.text.schemas.shapes import (
    NOTHING,
    Array,
    Branches,
    Constants,
    Number,
    Object,
    Patterns,
    Place,
    Schema,
    Shape,
    Text,
    identity,
    lowest,
)
from tokenshard.text.schemas.terminals import FORMATS, portable
from tokenshard.utils import shown

# Unions multiply, so a small schema can spell out to any size.
MOST_STEPS = 2**19
TOO_DEEP = "its definitions refer to each other in too long a chain"
_NO_KEYWORDS, _FALSE, _NULL = Keywords(), {"not": True}, {"type": "null"}
_UNIONS = "anyOf", "oneOf"


class _Node(NamedTuple):
    """A schema as it was given."""

    given: Any
    resolver: Any  # Looks up references from where the schema stands.

    def child(self, given: Any) -> "_Node":
        if isinstance(given, dict) and isinstance(given.get("$id"), str):
            return _Node(given, self.resolver.in_subresource(DRAFT202012.create_resource(given)))
        return _Node(_FALSE if given is False else given, self.resolver)


@dataclass(frozen=True, eq=False)
class _Demand:
    """One schema object's own keywords."""

    node: _Node
    keywords: Keywords
    problems: dict[str, str]


class _Clause(NamedTuple):
    demands: tuple[_Demand, ...] = ()
    branches: Branches = ()


class SchemaReader:
    """Reads the schemas of one request, which share a limit on work.

    Reading never fails. What cannot be read allows any value, and has a `problem` for a grammar.
    """

    def __init__(self) -> None:
        self._steps, self._matcher = 0, Patterns()
        self._schemas: dict[tuple[object, ...], Schema] = {}
        self._shapes: dict[tuple[_Demand, ...], list[Shape]] = {}
        # Each node is kept beside its clauses, so that its id is never that of another.
        self._clauses: dict[tuple[str | None, int], tuple[_Node, list[_Clause]]] = {}

    def read(self, given: dict[str, Any], tool: str | None = None) -> Schema:
        place = Place(tool)
        return Schema(place, lambda: self._resolve([_Node(given, resolver_of(given))], place))

    def _schema(self, nodes: Iterable[_Node], place: Place) -> Schema:
        """The schema of the values that fit all of `nodes`."""
        unique = {id(n.given): n for n in nodes if n.given is not True and n.given is not None}
        self._spend(1 + len(unique))
        if id(_FALSE) in unique:
            return NOTHING
        if (key := (place.tool, *unique)) not in self._schemas:
            resolve = functools.partial(self._resolve, [*unique.values()], place)
            self._schemas[key] = Schema(place, resolve)
        return self._schemas[key]

    def _resolve(self, nodes: list[_Node], place: Place) -> list[tuple[Shape, Branches]]:
        try:
            clauses = self._all_of(self._expand(node, place) for node in nodes)
            return [(s, c.branches) for c in clauses for s in self._shapes_of(c.demands, place)]
        except (ValueError, RecursionError) as error:
            problem = TOO_DEEP if isinstance(error, RecursionError) else str(error)
            return [(Shape(place=place, problem=problem), ())]

    def _expand(self, node: _Node, place: Place) -> list[_Clause]:
        if isinstance(node.given, bool):
            return [_Clause()] if node.given else []
        if not isinstance(node.given, dict):
            raise ValueError(f"a schema must be a JSON object, not {shown(node.given)}")
        if (key := (place.tool, id(node.given))) not in self._clauses:
            self._clauses[key] = node, []  # A reference that leads back here adds no value.
            try:
                clauses = self._all_of(self._factors(node, place))
            finally:
                del self._clauses[key]
            if node.given.get("nullable") is True:  # This is OpenAPI's way to allow null.
                clauses += self._expand(node.child(_NULL), place)
            self._clauses[key] = node, clauses
        return self._clauses[key][1]

    def _factors(self, node: _Node, place: Place) -> Iterator[list[_Clause]]:
        """The clauses of each keyword, in the schema's order, which is also that of properties."""
        given = node.given
        self._spend(len(given))
        keywords, problems = Keywords.read(given)
        is_annotation = keywords == _NO_KEYWORDS and not problems
        own = [_Clause(() if is_annotation else (_Demand(node, keywords, problems),))]
        for name, value in given.items():
            if name == "properties":
                yield own
            elif name == "$ref" and value is not None:
                yield self._expand(_target(node, value), place)
            elif name in ("allOf", *_UNIONS) and value is not None:
                if not isinstance(value, list):
                    raise ValueError(f"{name} must be a list of schemas")
                each = [self._expand(node.child(item), place) for item in value]
                self._spend(sum(map(len, each)))
                if name == "allOf":
                    yield from each
                    continue
                yield [
                    _Clause(demands, (*branches, (id(value), i)) if name == "oneOf" else branches)
                    for i, clauses in enumerate(each)
                    for demands, branches in clauses
                ]
        if "properties" not in given:
            yield own
        # An array or an object in an enum becomes a schema that only it fits.
        if exact := [_exactly(v) for v in keywords.enum or () if isinstance(v, list | dict)]:
            scalars = [v for v in keywords.enum or () if not isinstance(v, list | dict)]
            yield self._expand(node.child({"anyOf": [{"enum": scalars}, *exact]}), place)

    def _all_of(self, factors: Iterable[list[_Clause]]) -> list[_Clause]:
        product = [_Clause()]
        for factor in factors:
            longest = max((len(c.demands) + len(c.branches) for c in product + factor), default=0)
            self._spend(len(product) * len(factor) * (1 + longest))
            joined = (
                _Clause(_unique(a.demands + b.demands), _unique(a.branches + b.branches))
                for a in product
                for b in factor
            )
            product = list(_unique(joined))
        return product

    def _shapes_of(self, demands: tuple[_Demand, ...], place: Place) -> list[Shape]:
        if demands and demands in self._shapes:
            return self._shapes[demands]
        keywords = [demand.keywords for demand in demands]
        types = JSON_TYPES.intersection(
            *(JSON_TYPES if k.types is None else k.types for k in keywords)
        )
        shapes: list[Shape] = []
        words = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        if words:
            shapes.append(Constants(place=place, values=tuple(words)))
        if "integer" in types:
            shapes += _number(keywords, "number" not in types, place)
        if "string" in types:
            shapes += _text(keywords, self._matcher, place)
        if enums := [k.enum for k in keywords if k.enum is not None]:
            self._spend(sum(map(len, enums)))
            shapes = _constants(enums, shapes, place)
            types &= {"array", "object"} if all(map(_has_containers, enums)) else set()
        if "array" in types:
            shapes += self._array(demands, place)
        if "object" in types:
            shapes += self._object(demands, place)
        problems = {kind: problem for d in demands for kind, problem in d.problems.items()}
        for index, shape in enumerate(shapes):
            if problem := problems.get("any") or problems.get(type(shape).__name__.lower()):
                shapes[index] = dataclasses.replace(shape, problem=problem)
        self._shapes[demands] = shapes
        return shapes

    def _array(self, demands: Sequence[_Demand], place: Place) -> list[Shape]:
        def item(index: int) -> Schema:
            nodes = []
            for demand in demands:
                first, later = demand.keywords.first_items, demand.keywords.later_items
                nodes.append(demand.node.child(first[index] if index < len(first) else later))
            return self._schema(nodes, place.under("[]"))

        keywords = [demand.keywords for demand in demands]
        length = max((len(k.first_items) for k in keywords), default=0)
        least = max((k.min_items for k in keywords), default=0)
        most = lowest(k.max_items for k in keywords)
        if most is not None and most < least:
            return []
        *prefix, items = map(item, range(length + 1))
        return [
            Array(place=place, prefix=tuple(prefix), items=items, min_items=least, max_items=most)
        ]

    def _object(self, demands: Sequence[_Demand], place: Place) -> list[Shape]:
        def value(key: str | None, pattern: str | None = None) -> Schema:
            """The schema of a named key, of the keys that match only `pattern`, or of the rest."""
            nodes: list[_Node] = []
            for demand in demands:
                named, by_pattern = demand.keywords.properties, demand.keywords.pattern_properties
                self._spend(len(by_pattern or ()))
                own = [named[key]] if named and key is not None and key in named else []
                for given, schema in (by_pattern or {}).items():
                    if given == pattern or (key is not None and self._matcher.match(given, key)):
                        own.append(schema)
                nodes += map(demand.node.child, own or [demand.keywords.additional_properties])
            return self._schema(nodes, place.under(f".{'*' if key is None else key}"))

        keywords = [demand.keywords for demand in demands]
        required = [key for k in keywords if isinstance(k.required, list) for key in k.required]
        named = _unique([*(key for k in keywords for key in k.properties or ()), *required])
        patterns = _unique(pattern for k in keywords for pattern in k.pattern_properties or ())
        names = [d.node.child(d.keywords.property_names) for d in demands]
        keys = self._schema(names, place.under(".*"))
        limits_keys = any(k.property_names is not None for k in keywords)
        is_listed = any(k.properties is not None for k in keywords) or bool(required)
        speaks_of_others = any(k.additional_properties is not None for k in keywords)
        shape = Object(
            place=place,
            matcher=self._matcher,
            properties={
                key: NOTHING if limits_keys and not keys.accepts(key) else value(key)
                for key in named
            },
            required=frozenset(required),
            patterns={pattern: value(None, pattern) for pattern in patterns},
            others=value(None),
            keys=keys,
            expects_others=speaks_of_others or limits_keys or bool(patterns) or not is_listed,
            min_properties=max((k.min_properties for k in keywords), default=0),
            max_properties=lowest(k.max_properties for k in keywords),
        )
        least, most = max(shape.min_properties, len(shape.required)), shape.max_properties
        return [] if most is not None and most < least else [shape]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise ValueError(f"multiplied out, it is past the limit of {MOST_STEPS:,} steps")


def resolver_of(given: dict[str, Any]) -> Any:
    """Looks up references within a schema. It never fetches another document."""
    dialect = specification_with(str(given.get("$schema")), default=DRAFT202012)
    base = given["$id"].rstrip("#") if isinstance(given.get("$id"), str) else ""
    registry: Registry[Any] = Registry().with_resource(base, dialect.create_resource(given))
    # The search for anchors fails on a malformed schema, whose other references still resolve.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        registry = registry.crawl()
    return registry.resolver(base)


def _target(node: _Node, reference: Any) -> _Node:
    try:
        found = node.resolver.lookup(reference)
    except RecursionError:
        raise
    except Exception as error:  # The library assumes that the document is a well-formed schema.
        raise ValueError(f"$ref {shown(reference)} is not in this schema") from error
    return _Node(found.contents, found.resolver)


def _exactly(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        items = [*map(_exactly, value)]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {key: _exactly(item) for key, item in value.items()}
        closed = {"required": [*value], "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed
    return {"const": value}


def _has_containers(enum: list[Any]) -> bool:
    return any(isinstance(value, list | dict) for value in enum)


def _constants(enums: list[list[Any]], shapes: list[Shape], place: Place) -> list[Shape]:
    """The scalars that stand in every enum and have one of the shapes."""
    first, *others = ({identity(v) for v in e if not isinstance(v, list | dict)} for e in enums)
    common = first.intersection(*others)
    values = [
        value
        for value in enums[0]
        if not isinstance(value, list | dict)
        and identity(value) in common
        and any(shape.accepts(value) for shape in shapes)
    ]
    return [Constants(place=place, values=tuple(values))] if values else []


def _text(keywords: Sequence[Keywords], matcher: Patterns, place: Place) -> list[Shape]:
    """A format that is not among `FORMATS`, such as `binary` or `path`, only annotates.

    So does `time` beside a whole pattern, which is how zod asks for a time without a time zone.
    """
    formats = (k.format for k in keywords if not (k.format == "time" and _is_whole(k.pattern)))
    shape = Text(
        place=place,
        matcher=matcher,
        min_length=max((k.min_length for k in keywords), default=0),
        max_length=lowest(k.max_length for k in keywords),
        patterns=_unique(portable(k.pattern) for k in keywords if k.pattern),
        formats=_unique(name for name in formats if str(name) in FORMATS),
    )
    return [] if shape.max_length is not None and shape.max_length < shape.min_length else [shape]


def _is_whole(pattern: str | None) -> bool:
    return bool(pattern and pattern.startswith("^") and pattern.endswith("$"))


def _number(keywords: Sequence[Keywords], is_integer: bool, place: Place) -> list[Shape]:
    lows = [bound for k in keywords for bound in _bounds(k.minimum, k.exclusive_minimum)]
    highs = [bound for k in keywords for bound in _bounds(k.maximum, k.exclusive_maximum)]
    low, is_above = max(lows, default=(-math.inf, False))
    high, is_below = min(highs, key=lambda b: (b[0], not b[1]), default=(math.inf, False))
    if is_integer and abs(low) != math.inf:
        low, is_above = math.floor(low) + 1 if is_above else math.ceil(low), False
    if is_integer and abs(high) != math.inf:
        high, is_below = math.ceil(high) - 1 if is_below else math.floor(high), False
    if low > high or (low == high and (is_above or is_below)):
        return []
    shape = Number(
        place=place,
        is_integer=is_integer,
        minimum=low,
        maximum=high,
        excludes_minimum=is_above,
        excludes_maximum=is_below,
        multiples=_unique(k.multiple_of for k in keywords if k.multiple_of),
    )
    return [shape]


def _bounds(bound: float | None, exclusive: bool | float | None) -> Iterator[tuple[float, bool]]:
    """Each bound, and whether it is exclusive."""
    if bound is not None:
        yield bound, exclusive is True
    if not isinstance(exclusive, bool | None):
        yield exclusive, True


def _unique(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))
