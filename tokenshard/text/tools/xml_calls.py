"""The formats that put each argument between tags: Qwen3.5, GLM, MiniMax-M2 and DeepSeek-V3.2.

A string stands bare, without quotes or escapes, so only the tool's schema tells the string `12`
from the number. A closing tag ends a value only if the next tag of the call follows it.
"""

import contextlib
import functools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from tokenshard.protocol.grammars import literal
from tokenshard.text.schemas import terminals
from tokenshard.text.schemas.lark import Rules, ValueWriter, is_any_text, without
from tokenshard.text.schemas.shapes import NOTHING, Array, Constants, Number, Object, Schema, Text
from tokenshard.text.tools.calls import (
    CallFormat,
    ToolCall,
    Tools,
    dumps,
    objects_of,
    parameter_names,
)
from tokenshard.text.tools.cursor import SPACE, Cursor, name_group
from tokenshard.text.tools.literal_calls import PythonWriter

_OTHER_KEY = r'/[^\s<>"]([^\n<>"]*[^\s<>"])?/'
_QUOTING = " \"'`"  # After one of these characters, a closing tag may be part of a value.
_NO_VALUE = object()


class _Argument(NamedTuple):
    text: str
    is_string: bool | None  # Only DeepSeek's tags say so.


class _TagCalls(CallFormat):
    """A call is the name between `name_tags`, the arguments, and `call_closer`.

    An argument is the key between `key_tags`, the value, and `value_closer`. These attributes have
    the line breaks that the template writes, and the parser takes any whitespace in their place.
    """

    name_tags: tuple[str, str]
    key_tags: tuple[str, str]
    value_closer: str
    call_closer: str
    closer: str
    # This regex finds where an argument begins inside the text of another.
    inner_head: str

    def read_name(self, cursor: Cursor, tools: Tools) -> str:
        raise NotImplementedError

    def head_pattern(self, keys: Iterable[str]) -> str:
        """A regex for all before a value. Its groups are the key and any `string` attribute."""
        raise NotImplementedError

    def key_closer(self, is_string: bool) -> str:
        return self.key_tags[1]

    def read_call(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        name = _meant(self.read_name(cursor, tools), tools)
        schema, arguments = tools.get(name), dict[str, _Argument]()
        known = parameter_names(schema)
        head = re.compile(self.head_pattern(known))
        while found := cursor.find(head):
            key = _meant(found[1], known)
            if key in arguments and key in known:
                raise ValueError("a parameter is given twice")
            may_be_json = not all(_is_only_text(s.value_of(key)) for s in objects_of(schema))
            text = self._read_value(cursor, head, known - arguments.keys(), may_be_json)
            is_unclosed = not cursor.text.endswith(self.value_closer.strip(), 0, cursor.at)
            if is_unclosed and text.rstrip().endswith(
                (f"</{key}>", self.value_closer.strip()[:-1])
            ):
                raise ValueError("a value's last tag may be its text, or a misspelt closing tag")
            is_string = found.groupdict().get("string")
            arguments[key] = _Argument(text, is_string == "true" if is_string else None)
        is_closed = self.call_closer and cursor.take(self.call_closer.strip())
        if not (is_closed or cursor.sees(self.closer) or not self.call_closer):
            raise ValueError("a call does not end")
        return [ToolCall(name, _typed_arguments(arguments, schema))]

    def write_call(self, call: ToolCall) -> str:
        parts = [call.name.join(self.name_tags)]
        for key, value in call.arguments.items():
            is_string = isinstance(value, str)
            parts += [self.key_tags[0], key, self.key_closer(is_string)]
            parts += [value if is_string else dumps(value), self.value_closer]
        return "".join([*parts, self.call_closer])

    def value_writer(self, rules: Rules) -> ValueWriter:
        return _ArgumentWriter(rules, self)

    def call_rule(self, name: str, schema: Schema, writer: ValueWriter) -> str:
        assert isinstance(writer, _ArgumentWriter)
        before, after, end = map(writer.rules.spell, (*self.name_tags, self.call_closer))
        return f"{before} {literal(name)} {after} {writer.arguments(schema)} {end}"

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [self.name_tags[0]]

    def is_remnant(self, text: str) -> bool:
        return self.value_closer.strip() in text.partition(self.opener)[0]

    @functools.cached_property
    def followers(self) -> list[str]:
        """The tags that may follow a value."""
        tags = self.key_tags[0], self.call_closer, self.closer, self.opener
        return [tag.strip() for tag in tags if tag]

    @functools.cached_property
    def _value_end(self) -> re.Pattern[str]:
        followers = "|".join(map(re.escape, self.followers))
        return re.compile(rf"{re.escape(self.value_closer.strip())}(?={SPACE}(?:{followers}|\Z))")

    def _read_value(
        self, cursor: Cursor, head: re.Pattern[str], unread: set[str], may_be_json: bool
    ) -> str:
        text, start = cursor.text, cursor.at
        # Qwen puts a value on lines of its own, so a tag amid one of those lines is only text.
        has_lines = self.value_closer.startswith("\n") and text.startswith("\n", start)
        end = self._end_of_literal(cursor) if may_be_json else None
        if end is None:
            ends = self._value_end.finditer(text, start)
            end = next((e for e in ends if not has_lines or _borders_line(e)), None)
            stop = end.start() if end else len(text)
            if self._runs_on(text, start, stop, has_lines) or not end:
                cursor.at = self._end_of_unclosed(cursor, stop, head, unread, has_lines)
                return self._trimmed(text[start : cursor.at], is_closed=False)
        cursor.at = end.end()
        return self._trimmed(text[start : end.start()], is_closed=True)

    def _end_of_literal(self, cursor: Cursor) -> re.Match[str] | None:
        """A list or an object may hold any tags in its strings."""
        ahead = Cursor(cursor.text, cursor.at)
        if ahead.sees("[", "{"):
            with contextlib.suppress(ValueError):
                ahead.value()
                return ahead.find(self._value_end)
        return None

    def _runs_on(self, text: str, start: int, stop: int, has_lines: bool) -> bool:
        """Whether the closing tag at `stop` belongs to a later argument."""
        closer = self.value_closer.strip()
        ends_line = self.key_tags[0].startswith("\n")  # A line break follows each real closer.
        depth, has_stray = 0, False
        for tag in re.compile(f"{re.escape(closer)}|{self.inner_head}").finditer(text, start, stop):
            if has_lines and not _borders_line(tag):
                continue
            if tag[0] != closer:
                if has_stray:
                    raise ValueError("text stands between two arguments")
                depth += 1
            elif depth:
                depth -= 1
            elif (
                ends_line
                and text.startswith("\n", tag.end())
                and (text[tag.start() - 1] == "\n" or not has_lines)
            ):
                raise ValueError("a value seems to end twice")
            elif tag.end() == stop and text[tag.start() - 1] not in _QUOTING:
                raise ValueError("a value's closing tag may be doubled")
            else:
                has_stray = True
        return depth > 0

    def _end_of_unclosed(
        self, cursor: Cursor, stop: int, head: re.Pattern[str], unread: set[str], has_lines: bool
    ) -> int:
        """A value with no closing tag ends at another of the tool's parameters or with the call."""
        text, start = cursor.text, cursor.at
        starts = [tag for tag in (self.opener, self.name_tags[0]) if tag]
        tags = map(re.escape, [*starts, self.call_closer.strip() or self.closer, self.closer])
        for tag in re.compile("|".join([self.inner_head, *tags])).finditer(text, start, stop):
            if has_lines and not _borders_line(tag):
                continue
            following = head.match(text, tag.start())
            if following and following[1] in unread:
                return tag.start()
            is_call_end = tag[0] in (self.call_closer.strip(), self.closer)
            if is_call_end and not (cursor.is_cut_off and stop == len(text)):
                return tag.start()
            break
        raise ValueError("a value does not end")

    def _trimmed(self, text: str, is_closed: bool) -> str:
        """Leaves out the line breaks that belong to the tags."""
        if self.value_closer.startswith("\n"):
            if text.startswith("\r\n") and text.endswith("\r\n"):
                return text[2:-2]
            if not is_closed and text.endswith("\n\n"):
                raise ValueError("an empty line may be the value's, or stand for its closing tag")
            return text.removeprefix("\n").removesuffix("\n")
        return text if is_closed or "\n" not in self.key_tags[0] else text.removesuffix("\n")


class QwenXml(_TagCalls):
    """Qwen3.5, Qwen3-Coder and Nemotron 3."""

    opener, lead, closer, end = "<tool_call>", "\n", "</tool_call>", "\n</tool_call>"
    between, giveaway = f"{end}\n{opener}{lead}", "<function="
    name_tags, call_closer = ("<function=", ">"), "\n</function>"
    key_tags, value_closer = ("\n<parameter=", ">\n"), "\n</parameter>"
    inner_head = r"<parameter=[^<>\n]*>"

    def read_name(self, cursor: Cursor, tools: Tools) -> str:
        return cursor.match(f"<function={name_group(tools, _unquoted('<>'))}>")[1]

    def head_pattern(self, keys: Iterable[str]) -> str:
        return f"<parameter={name_group(keys, _unquoted('<>'))}>"


class Glm(_TagCalls):
    """GLM-4.5 and 4.6 put each tag on a line of its own, and GLM-4.7 and GLM-5 do not."""

    opener, closer, giveaway = "<tool_call>", "</tool_call>", "</tool_call>"
    inner_markers = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    name_tags, call_closer, value_closer = ("", ""), "", "</arg_value>"
    inner_head = rf"(?:(?:<arg_key>[^<]*)?</arg_key>{SPACE}|<arg_key>[^<]*)<arg_value>"

    def __init__(self, gap: str = "") -> None:
        self.key_tags = f"{gap}<arg_key>", f"</arg_key>{gap}<arg_value>"
        self.end = gap + self.closer
        self.between = self.end + gap + self.opener

    def read_name(self, cursor: Cursor, tools: Tools) -> str:
        name = name_group(tools, rf"[^\s<{{\[]+(?={SPACE}(?:<arg_key>|</tool_call>))")
        return cursor.match(rf"{name}(?={SPACE}(?:<arg_key>|</?tool_call>|\Z))")[1]

    def head_pattern(self, keys: Iterable[str]) -> str:
        # One of the two tags between a key and its value may be left out.
        gap = "\n" * ("\n" in self.key_tags[1])
        between = rf"(?:</arg_key>{SPACE})?<arg_value>|</arg_key>{gap}(?=[^\s<])"
        return f"<arg_key>{name_group(keys, '[^<]*')}(?:{between})"

    def call_starts(self, tools: Iterable[str]) -> list[str]:
        return [f"{name}{gap}<arg_key>" for name in tools for gap in ("", "\n")]


class _Invocations(_TagCalls):
    """One block holds all calls. Each tag's name begins with `prefix`."""

    lead = "\n"

    def __init__(self, block: str, prefix: str = "") -> None:
        self._prefix = prefix
        self.opener, self.closer = f"<{block}>", f"</{block}>"
        self.end, self.giveaway = self.closer, f"<{prefix}invoke name="
        self.name_tags = f'<{prefix}invoke name="', '">'
        self.key_tags = f'\n<{prefix}parameter name="', '">'
        self.value_closer, self.call_closer = f"</{prefix}parameter>", f"\n</{prefix}invoke>\n"
        self.inner_head = rf'<{prefix}parameter name="[^<>\n]*>'

    def read_name(self, cursor: Cursor, tools: Tools) -> str:
        name = name_group(tools, _unquoted('<>"'))
        return cursor.match(f'<{self._prefix}invoke name="{name}">')[1]

    def head_pattern(self, keys: Iterable[str]) -> str:
        key = name_group(keys, _unquoted('<>"'))
        return f'<{self._prefix}parameter name="{key}"(?: string="(?P<string>true|false)")?>'


class MiniMaxM2(_Invocations):
    def __init__(self) -> None:
        super().__init__("minimax:tool_call")


class DeepSeekV32(_Invocations):
    def __init__(self) -> None:
        super().__init__("｜DSML｜function_calls", prefix="｜DSML｜")

    def key_closer(self, is_string: bool) -> str:
        return f'" string="{dumps(is_string)}">'


class _ArgumentWriter(PythonWriter):
    """Writes the grammar of a call's arguments, which admits no string that would be misread."""

    def __init__(self, rules: Rules, tags: _TagCalls) -> None:
        super().__init__(rules)
        self._tags, self._end = tags, tags.value_closer
        self._tells_strings = tags.key_closer(True) != tags.key_closer(False)
        self._bare = functools.cache(self._bare_ways)
        end, closer = literal(self._end), literal(self._end.strip())
        followers = " | ".join(map(literal, tags.followers))
        heads = (literal(tag.split("\n")[0] or tag.strip()) for tag in tags.key_tags if "<" in tag)
        # The lexer never goes back, so the byte after `end` must show that the value is over.
        endings = f"{end} /[\\n<]/", f"{closer} /{SPACE}/ ({followers})"
        # `end` counts as text only after a space or a quote, so that a model can end a value.
        unquoted = f"({terminals.ANY} /[^{_QUOTING}]/)? {end} {terminals.ANY}"
        misread = [terminals.holding(*endings, *heads), f"{terminals.ANY} {end}", unquoted]
        self._misread = rules.terminal(" | ".join(misread))

    def arguments(self, schema: Schema) -> str:
        shapes = [shape for shape in self.some_shapes(schema) if isinstance(shape, Object)]
        ways = []
        for shape in shapes:
            member = functools.partial(self._argument, shape)
            some, may_be_empty = self.members(shape, member, allows_others=shape.expects_others)
            ways += some + ['""'] * may_be_empty
        return self.rules.either(ways)

    def _argument(self, owner: Object, key: str | Text, schema: Schema) -> str:
        rules = self.rules
        if isinstance(key, str):
            spelt = literal(key)
        else:
            keys = without(f"{terminals.text(key)} & {_OTHER_KEY}", map(literal, owner.properties))
            spelt = rules.terminal(keys, key.place)
        shapes = self.shapes(schema)
        free = [shape for shape in shapes if isinstance(shape, Text) and is_any_text(shape)]
        if free and not self._tells_strings:  # Its text covers every other value's.
            shapes = [free[0]]
        has_containers = any(isinstance(shape, Array | Object) for shape in shapes)
        avoids_brackets = has_containers and not self._tells_strings
        ways = (way for shape in shapes for way in self._bare(shape, avoids_brackets))
        return f"{rules.spell(self._tags.key_tags[0])} {spelt} {rules.either(ways)}"

    def _bare_ways(self, shape: Any, avoids_brackets: bool) -> list[str]:
        """The expressions for a shape's values, each from the end of the key to the closing tag."""
        rules, strings, others = self.rules, [], []
        if isinstance(shape, Text):
            # The lexer would take the start of a list as a string, and then hold it to its limits.
            bracketed = f" & ~(/[\\[{{]/ {terminals.ANY})" if avoids_brackets else ""
            text = f"{self.bare_text(shape)} & ~{self._misread}{bracketed}"
            strings.append(rules.ended(text, self._end, shape.place))
        elif isinstance(shape, Constants):
            if words := [literal(value) for value in shape.values if isinstance(value, str)]:
                strings.append(rules.ended(" | ".join(words), self._end))
            if rest := [value for value in shape.values if not isinstance(value, str)]:
                others.append(rules.ended(self.constants(rest), self._end))
        elif isinstance(shape, Number) and (numbers := self.number_terminal(shape)):
            others.append(rules.ended(numbers, self._end))
        else:
            others.append(f"{self.shape(shape)} {rules.spell(self._end)}")
        return [
            rules.rule(f"{rules.spell(self._tags.key_closer(is_string))} {way}")
            for is_string, ways in ((True, strings), (False, others))
            for way in ways
        ]


def _unquoted(excluded: str) -> str:
    return rf"[^{excluded}\n]+"


def _meant(name: str, known: Collection[str]) -> str:
    """A tool's name or a key, without what a model has put around a known one."""
    inner = name.strip().strip("\"'").removeprefix("functions.").removesuffix("()").rstrip("/")
    return next((each for each in (name, name.strip(), inner) if each in known), name.strip())


def _borders_line(tag: re.Match[str]) -> bool:
    return tag.string[tag.start() - 1] == "\n" or tag.string[tag.end() : tag.end() + 1] in "\n"


def _is_only_text(schema: Schema) -> bool:
    return not (schema.has_type_of([]) or schema.has_type_of({}))


def _typed_arguments(given: dict[str, _Argument], schema: Schema | None) -> dict[str, Any]:
    """The arguments as the first form of the tool that they fit reads them, or else the nearest."""
    readings = []
    for shape in objects_of(schema):
        typed = {key: _typed(argument, shape.value_of(key)) for key, argument in given.items()}
        if shape.accepts(typed):
            return typed
        fitting = sum(
            k in shape.properties and shape.properties[k].accepts(typed[k]) for k in typed
        )
        readings.append((fitting, typed))
    if readings:
        return max(readings, key=lambda reading: reading[0])[1]
    return {key: _typed(argument, NOTHING) for key, argument in given.items()}


def _whole_value(cursor: Cursor) -> Any:
    try:
        return cursor.whole_value()
    except ValueError:
        return _NO_VALUE


def _typed(argument: _Argument, schema: Schema) -> Any:
    """The value that an argument's text spells, if the schema prefers that, or else the text."""
    text, is_string = argument
    if is_string and (schema.has_type_of(text) or not schema.shapes):
        return text
    value = _whole_value(cursor := Cursor(text))
    is_other = value is not _NO_VALUE and not isinstance(value, str)
    if is_other and is_string is False and schema.accepts(value):
        return value
    if schema.accepts(text):
        is_listed = any(isinstance(s, Constants) and s.accepts(text) for s in schema.shapes)
        is_plain = text == text.strip() and not cursor.has_rare_spelling
        return value if is_other and is_plain and not is_listed and schema.accepts(value) else text
    # A model also puts quotes around a number or a list, and writes TRUE or 007.
    inner = (value if isinstance(value, str) else text).strip()
    respelt = re.sub(r"^0+(?=[0-9]+$)", "", inner.lower()) if inner.isalnum() else inner
    for other in value, text.strip(), _whole_value(Cursor(respelt)):
        if other is not _NO_VALUE and schema.accepts(other):
            return other
    return (
        value if is_other and (schema.has_type_of(value) or not schema.has_type_of(text)) else text
    )
