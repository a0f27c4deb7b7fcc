"""Tool calls, and the formats that write them as JSON."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenshard.protocol.grammars import json_rule, literal

Tools = Mapping[str, dict[str, Any]]  # Maps a tool's name to the JSON schema of its arguments.
# Gives the Lark expression for a marker, which may be a special token.
Spell = Callable[[str], str]

_SEPARATORS = re.compile(r"[\s;]*")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class UnfinishedCallError(ValueError):
    """The text ends inside a value, so a closing marker that follows is part of that value."""


class CallFormat:
    """How a family of models writes its calls."""

    opener: str
    closer: str | None = None  # There is none if the calls run to the end of the reply.
    # The parser accepts these openers, but no grammar writes them.
    other_openers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    # A reply that begins with this text may be calls without an opener.
    bare_start: str | None = None
    writes_opener = True

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        """The calls between an opener and a closer. Raises ValueError if they are malformed."""
        return [_as_call(value) for value in json_values(text)]

    def write(self, calls: Sequence[ToolCall]) -> str:
        raise NotImplementedError

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        """Lark rules. The one named `calls` matches what follows the first opener."""
        raise NotImplementedError

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


class Hermes(CallFormat):
    """Qwen2, Qwen3 and Granite 4 put each call between tags, and SmolLM2 a list of them."""

    opener, closer = "<tool_call>", "</tool_call>"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{self.opener}\n{dumps(c._asdict())}\n{self.closer}" for c in calls)

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        more = f'("\\n" {spell(self.opener)} rest)*' if parallel else ""
        rest = f'"\\n" call "\\n" {spell("</tool_call>")}'
        return f"calls: rest {more}\nrest: {rest}\n{_call_rule(tools)}"


class JsonList(CallFormat):
    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.opener + dumps([call._asdict() for call in calls])

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        more = '(", " call)*' if parallel else ""
        return f'calls: /[ ]?\\[/ call {more} "]"\n{_call_rule(tools)}'


class Granite(JsonList):
    opener, other_openers, bare_start = "<|tool_call|>", ("<tool_call>",), "["


class Mistral(JsonList):
    """Reads the list of the older tokenizers, and the `name[ARGS]{...}` of the newer ones."""

    opener, inner_markers = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]")
    _NAMED = re.compile(r"\s*([^\s\[{]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(.*)", re.DOTALL)

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        if not self._NAMED.match(text):
            return super().read(text, tools)
        calls = []
        for part in text.split(self.opener):
            if not (match := self._NAMED.match(part)):
                raise ValueError("a call has no name")
            calls.append(_as_call({"name": match[1], "arguments": loads(match[2])}))
        return calls

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9]  # Mistral's templates refuse any other length.


class MistralNamed(Mistral):
    def write(self, calls: Sequence[ToolCall]) -> str:
        return "".join(f"{self.opener}{name}[ARGS]{dumps(given)}" for name, given in calls)

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        more = f"({spell(self.opener)} call)*" if parallel else ""
        each = (f"{literal(name)} {spell('[ARGS]')} {json_rule(tools[name])}" for name in tools)
        return f"calls: call {more}\ncall: {' | '.join(each)}"


class Llama3(CallFormat):
    """The reply is the call. Llama 3's templates can write only one call a turn."""

    opener, bare_start, writes_opener = "<|python_tag|>", "{", False

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "; ".join(dumps({"name": name, "parameters": given}) for name, given in calls)

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        return f"calls: call\n{_call_rule(tools, 'parameters')}"


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def loads(text: str) -> Any:
    return _sendable(_DECODER.decode(text))


def json_values(text: str) -> list[Any]:
    """The JSON values that make up a text, with the items of a list in place of the list."""
    values, end = [], 0
    while (start := _SEPARATORS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string"):
                raise UnfinishedCallError from error
            raise
        values += value if isinstance(value, list) else [value]
    return _sendable(values)


_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks into strings unescaped.


def _sendable(value: Any) -> Any:
    """Raises ValueError for NaN and for half a surrogate pair, which no reply can carry."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        raise ValueError("a call has no name")
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("a call has fields that would be lost")
    arguments = value.get("arguments", value.get("parameters"))
    arguments = loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict | None):
        raise ValueError("a call's arguments are not an object")
    return ToolCall(value["name"], arguments or {})


def _call_rule(tools: Tools, key: str = "arguments") -> str:
    """Each schema stays a document of its own, so that its references resolve."""
    heads = {name: f'{{"name": {dumps(name)}, "{key}": ' for name in tools}
    each = (f'{literal(heads[name])} {json_rule(schema)} "}}"' for name, schema in tools.items())
    return f"call: {' | '.join(each)}"
