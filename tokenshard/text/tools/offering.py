"""Fits tools to a template that lists their parameters itself, as Gemma 4's and gpt-oss's do.

Such a template follows no reference and looks into no union, so the model would not see what they
hold. Only the prompt gets the schemas from here. Grammars and parsers read the given ones.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenshard.text.schemas.reading import resolver_of
from tokenshard.text.tools.calls import dumps
from tokenshard.text.tools.formats import trial_rendering

_COMBINERS = "allOf", "anyOf", "oneOf"
_MOST_VALUES, _MOST_DEPTH = 2**16, 48  # Past these limits, a reference stays as it is.
_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class _Habits(NamedTuple):
    needs_all_fields: bool  # The template fails on a tool that has only a name.
    needs_text_defaults: bool  # It fails on an enum whose default is no string.
    shows_definitions: bool


def for_template(tools: Sequence[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """`tools` are as `read_tools` has returned them."""
    habits = _habits(template)
    functions = [tool["function"] for tool in tools]
    if habits.needs_all_fields:
        functions = [f | {k: v for k, v in _DEFAULTS.items() if k not in f} for f in functions]
    if not habits.shows_definitions:
        speller = _Speller(habits.needs_text_defaults)
        functions = [
            f | {"parameters": speller.spell_out(f["parameters"])} if "parameters" in f else f
            for f in functions
        ]
    return [{"type": "function", "function": function} for function in functions]


@functools.lru_cache(maxsize=8)
def _habits(template: str) -> _Habits:
    def listing(**fields: Any) -> str | None:
        tool = {"type": "function", "function": {"name": "f"} | fields}
        return trial_rendering(template, [{"role": "user", "content": "?"}], [tool])

    properties = {"A_KEY": {"type": "string", "description": ""}}
    schema = {"type": "object", "properties": properties, "$defs": {"A_DEFINITION": {}}}
    full = listing(description="", parameters=schema) or ""
    choice = {"A_KEY": properties["A_KEY"] | {"enum": ["a"], "default": None}}
    with_default = listing(description="", parameters=schema | {"properties": choice})
    return _Habits(
        needs_all_fields=bool(full) and listing() is None,
        needs_text_defaults=bool(full) and with_default is None,
        shows_definitions="A_DEFINITION" in full or "A_KEY" not in full,
    )


class _Speller:
    def __init__(self, needs_text_defaults: bool) -> None:
        self._needs_text_defaults, self._values = needs_text_defaults, 0

    def spell_out(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema without references, and with the properties of all its variants at the top."""
        whole = self._spell(schema, resolver_of(schema), (id(schema),))
        for name in _COMBINERS:
            listed = whole.get(name)
            if isinstance(listed, list) and all(isinstance(part, dict) for part in listed):
                whole = _joined(whole, listed, is_union=name != "allOf")
        if self._needs_text_defaults and isinstance(named := whole.get("properties"), dict):
            whole = whole | {"properties": {k: _with_text_default(v) for k, v in named.items()}}
        return whole

    def _spell(self, value: Any, resolver: Any, within: tuple[int, ...]) -> Any:
        """`within` has the definitions that are being spelt out, which cannot be so again."""
        self._values += 1
        if isinstance(value, list):
            return [self._spell(item, resolver, within) for item in value]
        if not isinstance(value, dict):
            return value
        spelt = dict(value)
        for name, item in value.items():
            if name == "properties" and isinstance(item, dict):
                # A key may have a keyword's name, and templates take each schema as an object.
                schemas: list[Any] = [{} if each is True else each for each in item.values()]
                spelt[name] = dict(zip(item, self._spell(schemas, resolver, within), strict=True))
            elif name not in ("$defs", "definitions"):
                spelt[name] = self._spell(item, resolver, within)
        if isinstance(reference := spelt.get("$ref"), str):
            try:
                found = resolver.lookup(reference)
            except Exception:  # The schema's own reading says what is wrong, if that matters.
                return spelt
            is_small = self._values < _MOST_VALUES and len(within) < _MOST_DEPTH
            if isinstance(found.contents, dict) and id(found.contents) not in within and is_small:
                del spelt["$ref"]
                inner = *within, id(found.contents)
                return self._spell(found.contents, found.resolver, inner) | spelt
        match spelt:
            case {"allOf": [dict(only)], **rest}:
                return only | rest
            case {"anyOf": [dict(only), {"type": "null"}], **rest}:
                return only | rest | {"nullable": True}
            case {"const": str(word), **rest}:
                return {"type": "string"} | rest | {"enum": [word]}
        return spelt


def _with_text_default(schema: Any) -> Any:
    """gpt-oss's template joins the default of an enum or a `oneOf` to a string."""
    match schema:
        case {"default": default} if schema.get("enum") or schema.get("oneOf"):
            return schema if isinstance(default, str) else schema | {"default": dumps(default)}
    return schema


def _joined(schema: dict[str, Any], parts: list[dict[str, Any]], is_union: bool) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for part in schema, *parts:
        named = part.get("properties")
        for key, value in named.items() if isinstance(named, dict) else ():
            match properties.setdefault(key, value), value:
                case {"enum": list(first)} as tag, {"enum": list(more)} if (
                    is_union and more != first
                ):
                    properties[key] = tag | {"enum": [*first, *more]}
    own, *listed = ([*map(str, _listed(part.get("required")))] for part in (schema, *parts))
    counts = Counter(key for keys in listed for key in dict.fromkeys(keys))
    required = [key for key, count in counts.items() if count == len(parts) or not is_union]
    joined = {"properties": properties, "required": [*dict.fromkeys(own + required)]}
    return {"type": "object"} | schema | joined


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
