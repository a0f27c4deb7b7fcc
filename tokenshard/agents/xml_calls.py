"""The calls of Qwen3.5, Qwen3-Coder and GLM, which put each argument between tags."""

import re
from collections.abc import Sequence

from tokenshard.agents import bare_values
from tokenshard.agents.calls import CallFormat, Spell, ToolCall, Tools, UnfinishedCallError
from tokenshard.schema.grammars import literal


class QwenXml(CallFormat):
    opener, closer = "<tool_call>", "</tool_call>"
    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")
    _END_OF_VALUE = "</parameter>"

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        if not (function := self._FUNCTION.match(text)):
            raise ValueError("a call has no function")
        values, rest = _split(text, function.end(), self._PARAMETER, self._END_OF_VALUE)
        if rest != "</function>":
            raise ValueError("a call's function does not end")
        trimmed = {key: raw.removeprefix("\n").removesuffix("\n") for key, raw in values.items()}
        return [_typed_call(function[1].strip(), trimmed, tools)]

    def write(self, calls: Sequence[ToolCall]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.opener, f"<function={name}>"]
            for key, value in arguments.items():
                lines += [f"<parameter={key}>", bare_values.write(value), self._END_OF_VALUE]
            lines += ["</function>", self.closer]
        return "\n".join(lines)

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        def head(key: str) -> str:
            return literal(f"<parameter={key}>\n")

        values = bare_values.Grammar(self._END_OF_VALUE, literal(f"\n{self._END_OF_VALUE}\n"))
        functions = " | ".join(
            literal(f"<function={name}>\n") + " " + values.arguments(schema, head)
            for name, schema in tools.items()
        )
        more = f'("\\n" {spell(self.opener)} rest)*' if parallel else ""
        rest = f'"\\n" ({functions}) "</function>\\n" {spell(self.closer)}'
        return "\n".join([f"calls: rest {more}", f"rest: {rest}", *values.terminals()])


class Glm(CallFormat):
    """Writes as GLM-4.7 and GLM-5 do. It also reads the line breaks of GLM-4.5."""

    opener, closer = "<tool_call>", "</tool_call>"
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    _NAME = re.compile(r"\s*([^\s<{\[]+)")
    _KEY = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>")
    _END_OF_VALUE = "</arg_value>"

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        if not (name := self._NAME.match(text)):
            raise ValueError("a call has no name")
        values, rest = _split(text, name.end(), self._KEY, self._END_OF_VALUE)
        if rest:
            raise ValueError("a call has text outside its arguments")
        return [_typed_call(name[1], values, tools)]

    def write(self, calls: Sequence[ToolCall]) -> str:
        parts = []
        for name, arguments in calls:
            parts += [self.opener, name]
            for key, value in arguments.items():
                parts += [f"<arg_key>{key}</arg_key><arg_value>", bare_values.write(value)]
                parts.append(self._END_OF_VALUE)
            parts.append(self.closer)
        return "".join(parts)

    def grammar(self, tools: Tools, parallel: bool, spell: Spell) -> str:
        open_key, close_key, open_value, end = map(spell, self.inner_markers)

        def head(key: str) -> str:
            return f"{open_key} {literal(key)} {close_key} {open_value}"

        values = bare_values.Grammar(self._END_OF_VALUE, end, end == literal(self._END_OF_VALUE))
        functions = " | ".join(
            f"{literal(name)} {values.arguments(schema, head)}" for name, schema in tools.items()
        )
        more = f"({spell(self.opener)} rest)*" if parallel else ""
        rest = f"({functions}) {spell(self.closer)}"
        return "\n".join([f"calls: rest {more}", f"rest: {rest}", *values.terminals()])


def _split(text: str, start: int, head: re.Pattern[str], closer: str) -> tuple[dict[str, str], str]:
    """The text of each argument from `start` on, by its key, and whatever follows the last."""
    values = {}
    while key := head.match(text, start):
        if (end := text.find(closer, key.end())) < 0:
            raise UnfinishedCallError
        values[key[1]], start = text[key.end() : end], end + len(closer)
    return values, text[start:].strip()


def _typed_call(name: str, values: dict[str, str], tools: Tools) -> ToolCall:
    schema = tools.get(name, {})
    return ToolCall(name, {key: bare_values.read(raw, key, schema) for key, raw in values.items()})
