"""gpt-oss's Harmony, in which a reply is a run of messages, each under a header.

The header names a channel: `analysis` for reasoning, and `final` or `commentary` for content. A
header with a recipient, `to=functions.NAME`, makes its message a call.
"""

import collections
import re

from tokenshard.protocol.grammars import literal
from tokenshard.text.messages import Message
from tokenshard.text.schemas.lark import ValueWriter
from tokenshard.text.schemas.shapes import Schema
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, dumps
from tokenshard.text.tools.cursor import Cursor, name_group
from tokenshard.text.tools.json_calls import arguments_of

START, CHANNEL, MESSAGE = "<|start|>assistant", "<|channel|>", "<|message|>"
END, RETURN, CALL, CONSTRAIN = "<|end|>", "<|return|>", "<|call|>", "<|constrain|>"
ANALYSIS, COMMENTARY, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)
MARKERS = START, CHANNEL, MESSAGE, END, RETURN, CALL, CONSTRAIN
HEADER_STARTS = START, CHANNEL, "to="
# Each of these begins the next message, also if the model has left the reasoning's end out.
NEXT_MESSAGE = START, FINAL, f"{CHANNEL}commentary to="

_TO_FUNCTION = " to=functions."
_HEADER_PART = rf"(?:{re.escape(CHANNEL)}|{re.escape(CONSTRAIN)}|[\w ])*?"


class Harmony(CallFormat):
    """A call ends the turn. The prompt holds the opener of the reply's first message."""

    opener, inner_markers, between = START, MARKERS, START
    writes_opener = allows_several = False

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        name = name_group(tools, r"[^\s<]+")
        pattern = rf"{_HEADER_PART}to=(functions\.)?{name}(?=[\s<]){_HEADER_PART}"
        header = cursor.match(pattern + re.escape(MESSAGE))
        if not header[1] and header[2] not in tools:
            raise ValueError("the recipient is one of the model's built-in tools")
        arguments = {} if cursor.sees(CALL) else arguments_of(cursor.value())
        while cursor.take(CALL) or cursor.take(END):
            pass
        return [ToolCall(header[2], arguments)]

    def write_call(self, call: ToolCall) -> str:
        header = f"{CHANNEL}commentary{_TO_FUNCTION}{call.name} {CONSTRAIN}json{MESSAGE}"
        return header + dumps(call.arguments) + CALL

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        """The model puts the recipient after the channel, and its template puts it before."""
        rules, channel = writer.rules, f"{CHANNEL}commentary"
        ends = [
            f"{kind}{MESSAGE}" for kind in (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", "")
        ]
        after = rules.either(map(rules.spell, ends))
        before = rules.either(rules.spell(channel + end) for end in ends)
        header = (
            f"{rules.spell(channel + _TO_FUNCTION)} {literal(name)} {after} | "
            f"{literal(_TO_FUNCTION)} {literal(name)} {before}"
        )
        return f"({header}) {writer.value(schema)} ({rules.spell(CALL)})?"


def with_single_calls(messages: list[Message]) -> list[Message]:
    """The chat as gpt-oss's template can write it: each call in a turn of its own, then its result.

    That template has one place for the text before a call, which is the reasoning.
    """
    written: list[Message] = []
    pending = collections.deque(messages)
    while pending:
        if "tool_calls" not in (message := pending.popleft()):
            written.append(message)
            continue
        results = []
        while pending and pending[0]["role"] == "tool":
            results.append(pending.popleft())
        places = {str(call.get("id")): place for place, call in enumerate(message["tool_calls"])}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        thinking = "\n\n".join(filter(None, [message.get("thinking"), message["content"]]))
        turn = message | {"content": "", "thinking": thinking}
        for place, call in enumerate(message["tool_calls"]):
            written += [turn | {"tool_calls": [call]}, *results[place : place + 1]]
            turn = {"role": "assistant", "content": ""}
        written += results[len(message["tool_calls"]) :]
    return written
