"""Tool calls, and what all their formats share."""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenshard.text.schemas.lark import Rules, ValueWriter
from tokenshard.text.schemas.shapes import Object, Schema
from tokenshard.text.tools.cursor import Cursor

Tools = Mapping[str, Schema]  # Maps a tool's name to the schema of its arguments.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat:
    """How a family of models writes its calls: `opener`, `lead`, the calls with `between`, `end`.

    Each format reads a call, writes one, and gives the grammar of one.
    """

    opener: str
    lead = between = end = ""
    closer: str | None = None  # The marker in `end`, unless the calls run to the end of the reply.
    # The parser accepts these openers, but no grammar writes them.
    other_openers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    # A reply that begins with this text may be calls without an opener.
    bare_start: str | None = None
    # Every call has this marker, also one whose opener is left out.
    giveaway: str | None = None
    writes_opener = allows_several = True
    # Some templates take the tools only as JSON text in this field of the system message.
    tools_field: str | None = None
    # Some take an earlier call only as a message, with the tool's name in this field.
    name_field: str | None = None
    names_call_in_id = False
    value_writer: Callable[[Rules], ValueWriter] = ValueWriter

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        """The next call, or the calls of the next list. Raises ValueError if they are malformed."""
        raise NotImplementedError

    def write_call(self, call: ToolCall) -> str:
        raise NotImplementedError

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        """A Lark expression for one call of a tool."""
        raise NotImplementedError

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        """How a call begins if the model has left its opener out."""
        return []

    def is_remnant(self, text: str) -> bool:
        """Whether the text after a call shows that a value of that call went on."""
        return False

    def new_id(self, name: str, index: int) -> str:
        """`index` counts the chat's calls before this one."""
        return f"call_{secrets.token_hex(12)}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        start = (self.opener if self.writes_opener else "") + self.lead
        return start + self.between.join(map(self.write_call, calls)) + self.end

    def lead_rule(self, rules: Rules) -> str:
        return rules.spell(self.lead)

    def grammar(self, tools: Tools, parallel: bool, rules: Rules) -> str:
        """A Lark expression for what follows `lead`."""
        writer = self.value_writer(rules)
        call = rules.rule(" | ".join(self.call_rule(*tool, writer) for tool in tools.items()))
        more = f"({rules.spell(self.between)} {call})*" if parallel and self.allows_several else ""
        return rules.rule(f"{call} {more} {rules.spell(self.end)}")


def objects_of(schema: Schema | None) -> list[Object]:
    """The forms of a tool's arguments, of which a tagged union has several."""
    return [shape for shape in schema.shapes if isinstance(shape, Object)] if schema else []


def parameter_names(schema: Schema | None) -> set[str]:
    return {key for shape in objects_of(schema) for key in shape.properties}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
