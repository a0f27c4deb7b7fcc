"""The formats that spell arguments as a language does: Python's calls, and Gemma 4's own."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenshard.protocol.grammars import literal
from tokenshard.text.schemas import terminals
from tokenshard.text.schemas.lark import Rules, ValueWriter, without
from tokenshard.text.schemas.shapes import Object, Scalar, Schema, Text
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, dumps, parameter_names
from tokenshard.text.tools.cursor import GEMMA_QUOTE, Cursor, name_group

_PYTHON_CHARACTER = r"""([^'\\\r\n]|\\['"\\nrt]|\\x[0-9a-f]{2})"""
_KEYWORD, _FUNCTION = r"[A-Za-z_][A-Za-z0-9_.-]*", r"[\w.-]+"
_GEMMA_KEY = r"""[^\s:,{}\[\]<"']([^:,{}\[\]<\n]*[^\s:,{}\[\]<])?"""


class PythonWriter(ValueWriter):
    """Allows Python's spellings beside JSON's, since chat templates write both."""

    def spellings(self, value: Scalar) -> list[str]:
        return [*super().spellings(value), repr(value)]

    def string(self, shape: Text) -> str:
        return self.rules.either([super().string(shape), self._single_quoted(shape)])

    def key(self, key: str) -> str:
        return self.rules.terminal(f"{super().key(key)} | {literal(repr(key))}")

    def other_keys(self, shape: Text, taken: Iterable[str]) -> str:
        plain = without(f"{terminals.text(shape)} & /[^'\\\\\\r\\n]*/", map(literal, taken))
        single = self.rules.terminal(f'"\'" ({plain}) "\'"', shape.place)
        return self.rules.either([super().other_keys(shape, taken), single])

    def _single_quoted(self, shape: Text) -> str:
        if shape.patterns or shape.excluded_patterns or shape.formats:
            inside = f"({terminals.text(shape)} & /[^'\\\\\\r\\n]*/)"
        else:
            inside = f"/{_PYTHON_CHARACTER}{terminals.repeat(shape.min_length, shape.max_length)}/"
        return self.rules.terminal(f'"\'" {inside} "\'"', shape.place)


class Pythonic(CallFormat):
    """The reply is a list of calls with keyword arguments, as Llama 3.2 and 4 may write it."""

    opener, lead, between, end = "<|python_tag|>", "[", ", ", "]"
    bare_start: str | None = "["
    other_openers: tuple[str, ...] = ("<|python_start|>",)
    writes_opener, value_writer = False, PythonWriter

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        if not cursor.take("["):
            return [self._read_one(cursor, tools)]
        calls: list[ToolCall] = []
        while not cursor.ends_items("]", is_first=not calls):
            calls.append(self._read_one(cursor, tools))
        cursor.take("<|python_end|>")
        return calls

    def write_call(self, call: ToolCall) -> str:
        return (
            f"{call.name}({', '.join(f'{k}={self._write(v)}' for k, v in call.arguments.items())})"
        )

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        def keywords(shape: Object) -> list[str]:
            def member(key: str | Text, value: Schema) -> str:
                if isinstance(key, str):
                    return f'{literal(key)} "=" {writer.value(value)}'
                keys = without(
                    f"{terminals.text(key)} & /{_KEYWORD}/", map(literal, shape.properties)
                )
                return f'{writer.rules.terminal(keys, key.place)} "=" {writer.value(value)}'

            some, may_be_empty = writer.members(shape, member, "/, ?/", shape.expects_others)
            return some + ['""'] * may_be_empty

        shapes = [shape for shape in writer.some_shapes(schema) if isinstance(shape, Object)]
        arguments = writer.rules.either(way for shape in shapes for way in keywords(shape))
        return f'{literal(f"{name}(")} {arguments} ")"'

    def _write(self, value: Any) -> str:
        return dumps(value) if isinstance(value, list | dict) else repr(value)

    def _read_one(self, cursor: Cursor, tools: Tools) -> ToolCall:
        name = cursor.match(rf"{name_group(tools, _FUNCTION)}\(")[1]
        keyword = rf"{name_group(parameter_names(tools.get(name)), _FUNCTION)}\s*="
        arguments: dict[str, Any] = {}
        while not cursor.ends_items(")", is_first=not arguments):
            key = cursor.match(keyword)[1]
            arguments[key] = cursor.value()
        return ToolCall(name, arguments)


class Lfm2(Pythonic):
    opener, closer, end = "<|tool_call_start|>", "<|tool_call_end|>", "]<|tool_call_end|>"
    bare_start, other_openers, writes_opener = None, (), True


class Olmo3(Pythonic):
    opener, lead, between, end = "<function_calls>", "", "\n", "</function_calls>"
    closer, tools_field = end, "functions"
    bare_start, other_openers, writes_opener = None, (), True

    def _write(self, value: Any) -> str:
        return dumps(value)


class GemmaWriter(ValueWriter):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, whitespace=None)

    def constants(self, values: Sequence[Scalar]) -> str:
        words = [literal(value) for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        ways = [self._quoted(" | ".join(words))] if words else []
        return self.rules.either(ways + ([super().constants(others)] if others else []))

    def spellings(self, value: Scalar) -> list[str]:
        # The earlier templates write null as None.
        return super().spellings(value) + ["None"] * (value is None)

    def string(self, shape: Text) -> str:
        text = f"{self.bare_text(shape)} & ~{terminals.holding(literal(GEMMA_QUOTE))}"
        return self._quoted(self.rules.terminal(text, shape.place))

    def key(self, key: str) -> str:
        return literal(key) if re.fullmatch(_GEMMA_KEY, key) else self._quoted(literal(key))

    def other_keys(self, shape: Text, taken: Iterable[str]) -> str:
        keys = without(f"{terminals.text(shape)} & /{_GEMMA_KEY}/", map(literal, taken))
        return self.rules.terminal(keys, shape.place)

    def orders(self, keys: Iterable[str]) -> list[list[str]]:
        """The template sorts the keys, of a tool's schema and of earlier calls."""
        given, by_name = list(keys), sorted(keys, key=str.lower)
        return [given] if given == by_name else [given, by_name]

    def _quoted(self, text: str) -> str:
        quote = self.rules.spell(GEMMA_QUOTE)
        return self.rules.rule(f"{quote} {self.rules.ended(text, GEMMA_QUOTE)}")


class Gemma4(CallFormat):
    opener, lead, closer = "<|tool_call>", "", "<tool_call|>"
    between, end, giveaway = closer + opener, closer, closer
    inner_markers, value_writer = (GEMMA_QUOTE,), GemmaWriter

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        name = cursor.match(rf"call:{name_group(tools, '[^{<]+?')}\s*(?=\{{)")[1]
        return [ToolCall(name, cursor.value(is_gemma=True))]

    def write_call(self, call: ToolCall) -> str:
        return f"call:{call.name}{_in_gemma(call.arguments)}"

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        return f"{literal(f'call:{name}')} {writer.value(schema)}"

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [f"call:{name}{{" for name in tools]


def _in_gemma(value: Any) -> str:
    if isinstance(value, dict):
        keys = {key: key if re.fullmatch(_GEMMA_KEY, key) else _in_gemma(key) for key in value}
        return "{" + ",".join(f"{keys[k]}:{_in_gemma(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemma, value))}]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else dumps(value)
