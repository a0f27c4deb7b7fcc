"""The formats in which a call's arguments are a JSON object."""

import secrets
from collections.abc import Iterable
from typing import Any

from tokenshard.protocol.grammars import literal
from tokenshard.text.schemas.lark import Rules, ValueWriter
from tokenshard.text.schemas.shapes import Schema
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, dumps
from tokenshard.text.tools.cursor import SPACE, Cursor, name_group

_NAME_FIELDS, _ARGUMENT_FIELDS = ("name", "tool_name"), ("arguments", "parameters")
_LABEL_FIELDS = "id", "tool_call_id", "type"


class _ObjectCalls(CallFormat):
    """Each call is an object of its name and its arguments."""

    arguments_field = "arguments"

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        value = cursor.value()
        return [*map(_as_call, value if isinstance(value, list) else [value])]

    def write_call(self, call: ToolCall) -> str:
        return dumps({"name": call.name, self.arguments_field: call.arguments})

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        head = f'{{"name": {dumps(name)}, "{self.arguments_field}": '
        return f'{literal(head)} {writer.value(schema)} "}}"'


class Hermes(_ObjectCalls):
    """Qwen2, Qwen3, SmolLM3 and Granite 4 put each call between tags, and SmolLM2 a list."""

    opener, lead, closer, giveaway = "<tool_call>", "\n", "</tool_call>", "</tool_call>"
    between, end = "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [f'{{"name":{gap}{dumps(name)}' for name in tools for gap in (" ", "")]


class Llama3(_ObjectCalls):
    """The reply is the call. Llama 3's templates can write only one call a turn."""

    opener, between, bare_start, arguments_field = "<|python_tag|>", "; ", "{", "parameters"
    writes_opener = allows_several = False


class _ListedCalls(_ObjectCalls):
    lead, between, end = "[", ", ", "]"

    def lead_rule(self, rules: Rules) -> str:
        return r"/[ ]?\[/"


class Granite(_ListedCalls):
    opener, other_openers, bare_start = "<|tool_call|>", ("<tool_call>",), "["


class Phi4(_ListedCalls):
    opener, closer, end = "<|tool_call|>", "<|/tool_call|>", "]<|/tool_call|>"
    bare_start, giveaway, tools_field = "[", '[{"name"', "tools"

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        cursor.take("functools")  # The template that vLLM offers for Phi-4 asks for this word.
        return super().read_call(cursor, tools)

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [self.giveaway, f"functools{self.giveaway}"]


class Nemotron(_ListedCalls):
    """Nemotron Nano 2 and Llama-Nemotron. Nemotron 3 writes as Qwen3-Coder does."""

    opener, closer, end = "<TOOLCALL>", "</TOOLCALL>", "]</TOOLCALL>"


class Cohere(_ObjectCalls):
    opener, lead, between = "<|START_ACTION|>", "[\n    ", ",\n    "
    closer, end = "<|END_ACTION|>", "\n]<|END_ACTION|>"

    def write_call(self, call: ToolCall) -> str:
        return dumps({"tool_call_id": "0", "tool_name": call.name, "parameters": call.arguments})

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        number = literal('{"tool_call_id": "') + " /[0-9]{1,6}/"
        head = literal(f'", "tool_name": {dumps(name)}, "parameters": ')
        return f'{number} {head} {writer.value(schema)} "}}"'


class Mistral(_ListedCalls):
    """Reads the list of the older tokenizers, and the `name[ARGS]{...}` of the newer ones."""

    opener, inner_markers = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]")

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        name = name_group(tools, r"[^\s\[{]+")
        if head := cursor.find(rf"{name}\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?=\s*\{{)"):
            return [ToolCall(head[1], arguments_of(cursor.value()))]
        return super().read_call(cursor, tools)

    def new_id(self, name: str, index: int) -> str:
        return secrets.token_hex(5)[:9]  # Mistral's templates refuse any other length.


class MistralNamed(Mistral):
    lead, between, end = "", Mistral.opener, ""

    def lead_rule(self, rules: Rules) -> str:
        return ""

    def write_call(self, call: ToolCall) -> str:
        return f"{call.name}[ARGS]{dumps(call.arguments)}"

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        return f"{literal(name)} {writer.rules.spell('[ARGS]')} {writer.value(schema)}"


class Glm4(CallFormat):
    """GLM-4-0414 and GLM-Z1 give each call a turn, whose first line is the tool's name."""

    opener = between = "<|assistant|>"
    writes_opener, name_field = False, "metadata"

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        name = cursor.match(name_group(tools, r"[\w.-]+") + r"\n(?=\{)")[1]
        return [ToolCall(name, arguments_of(cursor.value()))]

    def write_call(self, call: ToolCall) -> str:
        return f"{call.name}\n{dumps(call.arguments)}"

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        return literal(f"{name}\n") + f" {writer.value(schema)}"

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [f"{name}\n{{" for name in tools]


class _MarkedCalls(CallFormat):
    """Markers enclose each call and part its name from its arguments. More enclose all calls."""

    call_opener: str
    divider: str
    call_closer: str

    def __init__(self) -> None:
        self.inner_markers = self.call_opener, self.divider, self.call_closer
        self.giveaway = self.call_opener

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [self.call_opener]


class DeepSeekV31(_MarkedCalls):
    """Also reads the calls of V3 and R1."""

    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_opener, call_closer = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    divider, end = "<｜tool▁sep｜>", closer

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        cursor.expect(self.call_opener)
        name = name_group(tools, r"[^\s<{`]+")
        fenced = cursor.find(rf"function{self.divider}{name}\s*(?:```(?:json)?|(?=\s\{{))")
        head = fenced or cursor.match(rf"{name}{SPACE}{self.divider}")
        arguments = {} if cursor.sees(self.call_closer) else arguments_of(cursor.value())
        cursor.take("```")
        cursor.take(self.call_closer)
        return [ToolCall(head[1], arguments)]

    def write_call(self, call: ToolCall) -> str:
        head, tail = self._around(call.name)
        return head + dumps(call.arguments) + tail

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        head, tail = map(writer.rules.spell, self._around(name))
        return f"{head} {writer.value(schema)} {tail}"

    def _around(self, name: str) -> tuple[str, str]:
        return f"{self.call_opener}{name}{self.divider}", self.call_closer


class DeepSeekV3(DeepSeekV31):
    between = "\n"

    def _around(self, name: str) -> tuple[str, str]:
        head = f"{self.call_opener}function{self.divider}{name}\n```json\n"
        return head, f"\n```{self.call_closer}"


class Kimi(_MarkedCalls):
    """A call has no name but its id, such as `functions.weather:0`."""

    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_opener, call_closer = "<|tool_call_begin|>", "<|tool_call_end|>"
    divider, end, names_call_in_id = "<|tool_call_argument_begin|>", closer, True

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        cursor.expect(self.call_opener)
        head = cursor.match(rf"(functions\.)?{name_group(tools, '[^<]+?')}(?::[0-9]+)?\s*(?=<)")
        if not head[1] and head[2] not in tools:
            raise ValueError("a call's id names no tool")
        cursor.expect(self.divider)
        arguments = {} if cursor.sees(self.call_closer) else arguments_of(cursor.value())
        cursor.take(self.call_closer)
        return [ToolCall(head[2], arguments)]

    def write_call(self, call: ToolCall) -> str:
        head = self.call_opener + self.new_id(call.name, 0) + self.divider
        return head + dumps(call.arguments) + self.call_closer

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        opener, divider, closer = map(writer.rules.spell, self.inner_markers)
        head = f"{opener} {literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {divider}"
        return f"{head} {writer.value(schema)} {closer}"

    def new_id(self, name: str, index: int) -> str:
        return f"functions.{name}:{index}"


def arguments_of(value: Any) -> dict[str, Any]:
    """Some models write the arguments as OpenAI records them, as JSON text."""
    arguments = Cursor(value or "{}").whole_value() if isinstance(value, str) else value
    if not isinstance(arguments, dict | None):
        raise ValueError("a call's arguments are not an object")
    return arguments or {}


def _as_call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("a call is not an object")
    names = [value[field] for field in _NAME_FIELDS if field in value]
    arguments = [value[field] for field in _ARGUMENT_FIELDS if field in value]
    if len(names) != 1 or not isinstance(names[0], str) or not names[0]:
        raise ValueError("a call has no name")
    if len(arguments) > 1 or value.keys() - {*_NAME_FIELDS, *_ARGUMENT_FIELDS, *_LABEL_FIELDS}:
        raise ValueError("a call has fields that would be lost")
    return ToolCall(names[0], arguments_of(arguments[0]) if arguments else {})
