"""The arguments of XML calls, where a string is bare (has no quotes) and other values are JSON.

Only the tool's schema then tells the string `12` from the number.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenshard.protocol.grammars import json_rule, literal
from tokenshard.text.tools.calls import UnfinishedCallError, dumps, loads

# Chat templates write these three values as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
# A string with one of these keywords is written as JSON, since only then can llguidance check it.
_NEEDS_JSON = {"pattern", "format", "allOf", "anyOf", "oneOf", "not", "$ref"}


def keys(schema: dict[str, Any]) -> list[str]:
    """The parameters that a tool's schema names, in its order."""
    required = schema.get("required")
    named = [*_properties(schema), *(required if isinstance(required, list) else ())]
    return list(dict.fromkeys(key for key in named if isinstance(key, str)))


def find_end(text: str, start: int, closer: str, key: str, schema: dict[str, Any]) -> int:
    """Where the closer of the value at `start` begins. JSON may hold that tag in a string."""
    if not all(map(_is_bare, _forms(key, schema))):
        with contextlib.suppress(ValueError):
            end = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
            start = end if text[end:].lstrip().startswith(closer) else start
    if (end := text.find(closer, start)) < 0:
        raise UnfinishedCallError
    return end


def read(texts: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, from the text of each."""
    return {key: _typed(raw, _forms(key, schema)) for key, raw in texts.items()}


def _typed(raw: str, options: list[dict[str, Any]]) -> Any:
    """The JSON value that `raw` spells, if the parameter may have its type, or else the text."""
    if any(option.get("const") == raw for option in options):
        return raw
    try:
        value = loads(_PYTHON_WORDS.get(raw.strip(), raw))
    except ValueError:
        return raw
    kinds = [option.get("type") for option in options if not _is_bare(option)]
    fits = any(not isinstance(kind, str) or kind in _TYPES[type(value)] for kind in kinds)
    return value if fits else raw


def write(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


class Grammar:
    """Writes Lark for arguments. `end` follows each value, and no bare string holds `closer`."""

    def __init__(self, closer: str, end: str, end_is_text: bool = True) -> None:
        """`end` is a Lark expression. If it is a special token, no terminal can include it."""
        self._closer, self._end, self._end_is_text = closer, end, end_is_text
        self._strings: dict[str, str] = {}  # Maps a terminal's definition to its name.

    def arguments(self, schema: dict[str, Any], head: Callable[[str], str]) -> str:
        """All of a tool's arguments. `head` gives what stands before the value of a parameter."""
        parts, required = [], schema.get("required") or []
        for key in keys(schema):
            values = " | ".join(self._value(option, schema) for option in _forms(key, schema))
            parts.append(f"({head(key)} ({values})){'' if key in required else '?'}")
        return " ".join(parts)

    def terminals(self) -> list[str]:
        """The definitions that the expressions so far refer to."""
        return [f"{name}: {definition}" for definition, name in self._strings.items()]

    def _value(self, option: dict[str, Any], root: dict[str, Any]) -> str:
        if not _is_bare(option):
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{json_rule(definitions | option)} {self._end}"
        if "const" in option:
            text = literal(option["const"])
        else:
            length = f"{{{int(option.get('minLength', 0))},{option.get('maxLength', '')}}}"
            text = f"(/(?s:.{length})/ & ~(/(?s:.*)/ {literal(self._closer)} /(?s:.*)/))"
        # A terminal takes all the text that it can, so it must include an end that is text too.
        inside, after = (self._end, "") if self._end_is_text else ("", self._end)
        name = self._strings.setdefault(f"{text} {inside}", f"STRING_{len(self._strings)}")
        return f"{name} {after}"


def _is_bare(option: dict[str, Any]) -> bool:
    if "const" in option:
        return isinstance(option["const"], str)
    return option.get("type") == "string" and _NEEDS_JSON.isdisjoint(option)


def _forms(key: str, schema: dict[str, Any]) -> list[dict[str, Any]]:
    return list(_options(_properties(schema).get(key), schema))


def _options(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The forms that a schema allows, each with at most one type or one constant."""
    pending, followed = [schema if isinstance(schema, dict) else {}], set()
    while pending:
        match option := pending.pop():
            # A reference is followed once, so that a schema which refers to itself ends.
            case {"$ref": str(path)} if path not in followed and (found := _target(path, root)):
                followed.add(path)
                key, changes = "$ref", [found]
            case {"anyOf": [_, *_] as alternatives} if option.keys().isdisjoint(("enum", "type")):
                key, changes = "anyOf", alternatives
            case {"enum": [_, *_] as values}:
                key, changes = "enum", [{"const": value} for value in values]
            case {"type": [_, *_] as kinds} if "const" not in option:
                key, changes = "type", [{"type": str(kind)} for kind in kinds]
            case _:
                yield option
                continue
        rest = {name: value for name, value in option.items() if name != key}
        pending += [rest | change for change in changes if isinstance(change, dict)]


def _target(path: str, root: dict[str, Any]) -> Any:
    found: Any = {"#": root}
    for key in path.split("/"):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}
