"""Narrows the branches of a `oneOf` until no value fits two, so that a grammar may offer all."""

import dataclasses
from collections import Counter
from collections.abc import Callable

from tokenshard.text.schemas.shapes import (
    NOTHING,
    Array,
    Branches,
    Constants,
    Number,
    Object,
    Schema,
    Shape,
    Text,
    identity,
)

_OVERLAP = "a value could fit several branches of oneOf, which a grammar cannot rule out; use anyOf"
_DEPTH = 3  # Two objects are told apart by a property at most this far down.


def exclusive_shapes(schema: Schema, spend: Callable[[int], None]) -> tuple[Shape, ...]:
    """The schema's shapes, each with only values that no other branch has, or with a problem."""
    if not any(branches for _, branches in schema.alternatives):
        return schema.shapes
    # Some unions have a branch for each of thousands of constants, so those are counted instead.
    enums = [pair for pair in schema.alternatives if isinstance(pair[0], Constants) and pair[1]]
    others = [pair for pair in schema.alternatives if not isinstance(pair[0], Constants)]
    holders = {
        (value, *branch)
        for shape, branches in enums
        if isinstance(shape, Constants)
        for value in shape.identities
        for branch in branches
    }
    counts = Counter((value, union) for value, union, _ in holders)
    shapes = []
    for shape, branches in schema.alternatives:
        rivals = others if isinstance(shape, Constants) else schema.alternatives
        spend(len(rivals))
        if isinstance(shape, Constants):
            values = tuple(
                value
                for value in shape.values
                if all(counts[identity(value), union] == 1 for union, _ in branches)
            )
            if len(values) < len(shape.values):
                shape = dataclasses.replace(shape, values=values)
        for rival, theirs in rivals:
            if _compete(branches, theirs) and not shape.problem:
                shape = _outside(shape, rival) or dataclasses.replace(shape, problem=_OVERLAP)
        shapes.append(shape)
    return tuple(dict.fromkeys(shapes))


def _compete(ours: Branches, theirs: Branches) -> bool:
    chosen = dict(ours)
    return any(chosen.get(union, branch) != branch for union, branch in theirs)


def _outside(shape: Shape, rival: Shape) -> Shape | None:
    """A part of `shape` that has no value of `rival`, if there is a simple one."""
    if _are_apart(shape, rival, _DEPTH):
        return shape
    if isinstance(shape, Object) and isinstance(rival, Object):
        if needed := sorted(rival.required - shape.required):
            key = min(needed, key=shape.properties.__contains__)
            return dataclasses.replace(shape, properties={**shape.properties, key: NOTHING})
        # A tag with a default is optional, as pydantic writes it, and so must be demanded.
        for key, own in shape.properties.items():
            if own.shapes and _share_nothing(own, rival.value_of(key), _DEPTH):
                return dataclasses.replace(shape, required=shape.required | {key})
    if isinstance(shape, Array) and isinstance(rival, Array):
        filled = dataclasses.replace(shape, min_items=max(shape.min_items, 1))
        return filled if shape.max_items != 0 and _are_apart(filled, rival, _DEPTH) else None
    if isinstance(shape, Text) and isinstance(rival, Text) and shape.patterns:
        for pattern in set(rival.patterns[:1]).difference(shape.patterns):
            excluded = (*shape.excluded_patterns, pattern)
            return dataclasses.replace(shape, excluded_patterns=excluded)
    return None


def _share_nothing(ours: Schema, theirs: Schema, depth: int) -> bool:
    return all(_are_apart(a, b, depth - 1) for a in ours.shapes for b in theirs.shapes)


def _are_apart(a: Shape, b: Shape, depth: int) -> bool:
    """True only if it is plain that no value has both shapes."""
    match a, b:
        case Constants() as constants, other:
            return not any(map(other.accepts, constants.values))
        case _, Constants():
            return _are_apart(b, a, depth)
        case Text() as a, Text() as b:
            differ = a.formats and b.formats and a.formats != b.formats
            return bool(differ) or _gap(a.min_length, a.max_length, b.min_length, b.max_length)
        case Number() as a, Number() as b:
            low, high = sorted((a, b), key=lambda n: (n.minimum, n.maximum))
            is_open = low.excludes_maximum or high.excludes_minimum
            return low.maximum < high.minimum or (low.maximum == high.minimum and is_open)
        case Array() as a, Array() as b:
            if _gap(a.min_items, a.max_items, b.min_items, b.max_items):
                return True
            is_filled = bool(a.min_items or b.min_items)
            return is_filled and depth > 0 and _share_nothing(a.item(0), b.item(0), depth)
        case Object() as a, Object() as b:
            keys = sorted(a.required | b.required) if depth > 0 else ()
            return any(_share_nothing(a.value_of(key), b.value_of(key), depth) for key in keys)
    return Shape not in (type(a), type(b))


def _gap(least: int, most: int | None, other_least: int, other_most: int | None) -> bool:
    below = most is not None and most < other_least
    return below or (other_most is not None and other_most < least)
