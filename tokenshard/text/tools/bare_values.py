"""The arguments of XML calls, where a string is bare (has no quotes) and other values are JSON.

Only the tool's schema then tells the string `12` from the number.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from tokenshard.api.limits import MAX_GRAMMAR_BYTES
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
_DEFINITIONS = "$defs", "definitions"
# Joining JSON constants changes the whitespace that may precede them, and so a seed's output.
_LONG_ENUM = 400
_PLAIN_CONSTANT = {"const", "type", "title", "description", "default"}
# References and alternatives multiply, so a small schema can spell out to any size. The first limit
# is on the keywords of one parameter's forms, and the second on the text of all forms of all tools.
_MOST_KEYWORDS, _MOST_CHARACTERS = 2**18, 8 * MAX_GRAMMAR_BYTES
_CHARACTERS_A_KEYWORD = 16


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
        self._names: dict[str, str] = {}  # Maps the definition of a rule or terminal to its name.
        self._spent = 0

    def arguments(self, schema: dict[str, Any], head: Callable[[str], str]) -> str:
        """All of a tool's arguments. `head` gives what stands before the value of a parameter."""
        parts, required = [], {key for key in schema.get("required") or () if isinstance(key, str)}
        for key in keys(schema):
            values = " | ".join(self._values(_forms(key, schema), schema))
            parts.append(f"({head(key)} ({values})){'' if key in required else '?'}")
        return " ".join(parts)

    def definitions(self) -> list[str]:
        """The rules and terminals that the expressions so far refer to."""
        return [f"{name}: {definition}" for definition, name in self._names.items()]

    def _values(self, options: list[dict[str, Any]], root: dict[str, Any]) -> Iterator[str]:
        """An enum becomes one lexeme, since the parser works for each alternative in each mask."""
        self._spend(_CHARACTERS_A_KEYWORD * sum(map(len, options)))
        words, constants, is_long = [], [], len(options) > _LONG_ENUM
        for option in options:
            if "const" in option and _is_bare(option):
                words.append(literal(option["const"]))
                self._spend(len(words[-1]))
            elif is_long and "const" in option and option.keys() <= _PLAIN_CONSTANT:
                constants.append({key: option[key] for key in ("type", "const") if key in option})
                self._spend(len(dumps(constants[-1])))
            elif _is_bare(option):
                length = f"{{{int(option.get('minLength', 0))},{option.get('maxLength', '')}}}"
                closer = f"/(?s:.*)/ {literal(self._closer)} /(?s:.*)/"
                yield self._string(f"/(?s:.{length})/ & ~({closer})")
            else:
                yield self._json(_with_definitions(option, root))
        if words:
            yield self._string(" | ".join(words))
        if constants:
            yield self._json({"anyOf": constants})

    def _json(self, schema: dict[str, Any]) -> str:
        return f"{self._name('value', json_rule(schema))} {self._end}"

    def _string(self, text: str) -> str:
        # A terminal takes all the text that it can, so it must include an end that is text too.
        inside, after = (self._end, "") if self._end_is_text else ("", self._end)
        return f"{self._name('STRING', f'({text}) {inside}')} {after}"

    def _name(self, kind: str, definition: str) -> str:
        self._spend(len(definition))
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")

    def _spend(self, characters: int) -> None:
        self._spent += characters
        if self._spent > _MOST_CHARACTERS:
            raise ValueError(
                f"with its references spelt out, it is past the limit of {_MOST_CHARACTERS:,} "
                "characters for all tools"
            )


def _with_definitions(option: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """The option as a schema of its own, with those of the root's definitions that it reaches."""
    groups = {key: root[key] for key in _DEFINITIONS if isinstance(root.get(key), dict)}
    reached: dict[str, Any] = {}
    pending: list[Any] = [option]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if not isinstance(path := value.get("$ref"), str):
                continue
            match [part.replace("~1", "/").replace("~0", "~") for part in unquote(path).split("/")]:
                case ["#", group, name, *_] if name in groups.get(group, ()):
                    if name not in reached.setdefault(group, {}):
                        reached[group][name] = groups[group][name]
                        pending.append(groups[group][name])
                case _:  # An anchor or an id may lead into any definition.
                    return groups | option
    return reached | option


def _is_bare(option: dict[str, Any]) -> bool:
    if "const" in option:
        return isinstance(option["const"], str)
    return option.get("type") == "string" and _NEEDS_JSON.isdisjoint(option)


def _forms(key: str, schema: dict[str, Any]) -> list[dict[str, Any]]:
    return list(_options(_properties(schema).get(key), schema))


def _options(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The forms that a schema allows, each with at most one type or one constant."""
    pending, followed = [schema if isinstance(schema, dict) else {}], set()
    keywords = 0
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
        keywords += len(changes) * len(option) + sum(len(c) for c in changes if isinstance(c, dict))
        if keywords > _MOST_KEYWORDS:
            raise ValueError(
                f"a parameter's forms are past the limit of {_MOST_KEYWORDS:,} keywords"
            )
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
