"""The calls of Qwen3.5, Qwen3-Coder and GLM, which put each argument between tags."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenshard.protocol.grammars import literal
from tokenshard.text.tools import bare_values
from tokenshard.text.tools.calls import CallFormat, Spell, ToolCall, Tools

# What counts as a name, besides those of the request's tools and their parameters.
_QWEN_NAME, _GLM_NAME = r"[^>\n]+", r"[^\s<{\[]+"


class QwenXml(CallFormat):
    opener, closer = "<tool_call>", "</tool_call>"
    _END_OF_VALUE = "</parameter>"

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        if not (function := re.match(rf"\s*<function={_name(tools, _QWEN_NAME)}>", text)):
            raise ValueError("a call has no function")
        name = function[1] if function[1] in tools else function[1].strip()
        schema = tools.get(name, {})
        head = rf"\s*<parameter={_name(bare_values.keys(schema), _QWEN_NAME)}>\n?"
        values, rest = _split(text[function.end() :], head, self._END_OF_VALUE, schema)
        if rest != "</function>":
            raise ValueError("a call's function does not end")
        trimmed = {key: raw.removesuffix("\n") for key, raw in values.items()}
        return [ToolCall(name, bare_values.read(trimmed, schema))]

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
        return "\n".join([f"calls: rest {more}", f"rest: {rest}", *values.definitions()])


class Glm(CallFormat):
    """Writes as GLM-4.7 and GLM-5 do. It also reads the line breaks of GLM-4.5."""

    opener, closer = "<tool_call>", "</tool_call>"
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    _END_OF_VALUE = "</arg_value>"

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        if not (name := re.match(rf"\s*{_name(tools, _GLM_NAME)}\s*(?=<arg_key>|$)", text)):
            raise ValueError("a call has no name")
        schema, head = tools.get(name[1], {}), r"(?s)\s*<arg_key>(.*?)</arg_key>\s*<arg_value>"
        values, rest = _split(text[name.end() :], head, self._END_OF_VALUE, schema)
        if rest:
            raise ValueError("a call has text outside its arguments")
        return [ToolCall(name[1], bare_values.read(values, schema))]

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
        return "\n".join([f"calls: rest {more}", f"rest: {rest}", *values.definitions()])


def _name(known: Iterable[str], other: str) -> str:
    """A regex group that matches a `known` name, whatever its characters, or else `other`."""
    return f"({'|'.join([*map(re.escape, sorted(known, key=len, reverse=True)), other])})"


def _split(text: str, head: str, closer: str, schema: dict[str, Any]) -> tuple[dict[str, str], str]:
    """The text of each argument by its key, which `head` finds, and whatever follows the last."""
    values, start, pattern = {}, 0, re.compile(head)
    while key := pattern.match(text, start):
        end = bare_values.find_end(text, key.end(), closer, key[1], schema)
        values[key[1]], start = text[key.end() : end], end + len(closer)
    return values, text[start:].strip()
