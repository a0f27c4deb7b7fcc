"""Puts messages through the checkpoint's chat template, and checks that it loses none of them.

A template is a program that skips whatever it has no branch for. So the chat is also rendered with
a numbered mark on each piece of it, and a mark that does not come out names what was lost.
"""

import contextlib
import functools
import logging
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import typo_of
from tokenshard.text.messages import (
    Message,
    function_of,
    read_message,
    refusal,
    with_arguments_parsed,
    with_function,
)
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools import definitions, formats
from tokenshard.text.tools.calls import dumps

logger = logging.getLogger(__name__)

_ROLES = "system", "user", "assistant", "tool"
# What ShareGPT, Gemini and OpenAI's other interfaces call the usual roles.
_OTHER_NAMES = {"human": "user", "developer": "system", "function": "tool"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "ai", "model"), "assistant")
# Different servers give one field these names.
_REASONING = "reasoning_content", "reasoning", "thinking"
# A client's own records about a message, which are not meant for the model.
_LABELS = {
    *("id", "tool_call_id", "type", "status", "timestamp", "created_at", "metadata"),
    *("annotations", "cache_control", "parsed"),
}
# A field with one of these names, or a near miss of one, is part of what the message says.
_SUBSTANCE = (
    *("content", "text", "parts", "tool_calls", "function_call", "tools", "functions"),
    *("audio", "images", "image_url", "videos", "files", "attachments", "documents"),
)


def render(
    tokenizer: Tokenizer,
    given: Sequence[Message],
    options: Mapping[str, Any],
    tool_call_parser: str | None = None,
) -> str:
    """The chat's text, or an InvalidRequestError that names what the template would leave out.

    A template that has no place for tools or calls is given them as content.
    """
    offered = options.get("tools")
    template = tokenizer.chat_template(offered)
    words, knows_tools = _words_in(template), formats.knows_tools(template)
    calls = formats.call_format(template, tool_call_parser) if offered or knows_tools else None

    def write(messages: list[Message]) -> str:
        if offered and not knows_tools:
            if calls is None:
                raise InvalidRequestError("this chat template has no place for tools", "tools")
            messages = definitions.with_tools_described(messages, offered, calls)
        return tokenizer.render_chat(messages, **options)

    recorded = [_adapted(read_message(m, _place(i)), words) for i, m in enumerate(given)]
    parsed = [with_arguments_parsed(message, _place(i)) for i, message in enumerate(recorded)]
    try:
        return _render_whole(write, parsed, words)
    except InvalidRequestError:
        if not any("tool_calls" in message for message in parsed):
            raise
        # DeepSeek's templates, among others, want a call's arguments as text.
        with contextlib.suppress(InvalidRequestError):
            return _render_whole(write, [*map(_with_arguments_as_text, recorded)], words)
        # Granite 3's template has no place for calls, and Llama 3's has none for two in a turn.
        if calls:
            with contextlib.suppress(InvalidRequestError):
                written = [definitions.with_calls_as_content(message, calls) for message in parsed]
                return _render_whole(write, written, words)
        raise


def _render_whole(
    write: Callable[[list[Message]], str], messages: list[Message], words: frozenset[str]
) -> str:
    text, marks = write(messages), _Marks()
    if (usual := [_with_usual_role(message, words) for message in messages]) != messages:
        # A template may read "User" as "user", or give the assistant every role but the user's.
        with contextlib.suppress(InvalidRequestError):
            messages = usual if write(usual) == text else messages
    marked = [_marked(message, _place(i), marks, words) for i, message in enumerate(messages)]
    marks.check(write(marked))
    return text


class _Marks:
    """Makes a numbered mark for each piece of a chat, and finds the marks that a text lacks."""

    def __init__(self) -> None:
        # Digits survive a change of case and any escaping.
        self._prefix = str(10**15 + secrets.randbelow(10**15))
        self._pieces: list[tuple[str, bool]] = []

    def new(self, piece: str, required: bool = True) -> str:
        self._pieces.append((piece, required))
        return f"{self._prefix}{len(self._pieces) - 1:09}"

    def check(self, text: str) -> None:
        found = {int(number) for number in re.findall(self._prefix + "([0-9]{9})", text)}
        lost = [piece for number, piece in enumerate(self._pieces) if number not in found]
        for piece, required in lost:
            if required:
                raise refusal(f"this checkpoint's chat template would leave out {piece}")
        # Arguments have a mark as their first key. It shows if an object was written as Python
        # writes it, or if JSON text was encoded a second time.
        if re.search(r"""\{('|\\")""" + self._prefix + r"[0-9]{9}\1: ", text):
            raise refusal("this checkpoint's chat template cannot write a tool call's arguments")
        if lost:
            _warn_once(", ".join(sorted({piece for piece, _ in lost})[:16]))


@functools.lru_cache(maxsize=256)
def _warn_once(fields: str) -> None:
    logger.warning("the chat template has no place for these fields of a message: %s", fields)


def _marked(message: Message, place: str, marks: _Marks, words: frozenset[str]) -> Message:
    marked, role = dict(message), message["role"]
    meant = _with_usual_role(message, words)["role"]
    hint = "" if meant == role else f"; did you mean {meant!r}?"
    if has_content := bool(message["content"].strip()):
        marked["content"] += marks.new(
            f"the content of {place}, whose role is {reprlib.repr(role)}{hint}"
        )
    # An unknown role passes if the template writes any role as it is.
    if role not in _ROLES and role not in words:
        hint = hint or f"; use {', '.join(_ROLES)}"
        marked["role"] += marks.new(f"the role {reprlib.repr(role)} of {place}{hint}")
    for name, value in message.items():
        if name == "tool_calls":
            marked[name] = [
                _marked_call(call, f"{place}.tool_calls[{i}]", marks)
                for i, call in enumerate(value)
            ]
        elif _must_show(name, value, role, words):
            field = reprlib.repr(name)
            # In a message that says nothing else, an unknown field may be the content.
            may_be_content = not (
                has_content or "tool_calls" in message or name in ("name", *_REASONING)
            )
            if may_be_content or _is_substance(str(name)[:64]):
                mark = marks.new(f"the field {field} of {place}; remove it, or put it in content")
            else:
                mark = marks.new(field, required=False)
            marked[name] = value + mark if isinstance(value, str) else mark
    return marked


def _must_show(field: str, value: Any, role: str, words: frozenset[str]) -> bool:
    """Whether an extra field has text for the model, which the template might leave out."""
    if field in ("role", "content") or field in _LABELS or isinstance(value, int | float):
        return False
    if field == "name":
        return role != "tool"  # A tool's message only repeats the name in the call that it answers.
    if field in _REASONING:
        # A template that knows reasoning drops that of earlier turns, as in the model's training.
        return words.isdisjoint(_REASONING)
    return field not in words


@functools.lru_cache(maxsize=256)
def _is_substance(field: str) -> bool:
    return typo_of(field, _SUBSTANCE) is not None


def _marked_call(call: dict[str, Any], place: str, marks: _Marks) -> dict[str, Any]:
    function = function_of(call)
    name, arguments = function["name"], function["arguments"]
    if arguments in ({}, "{}"):
        return with_function(call, name=name + marks.new(place))
    mark = marks.new(f"the arguments of {place}")
    if isinstance(arguments, str):
        return with_function(call, arguments=dumps({mark: mark}))
    return with_function(call, arguments={mark: mark} | arguments)


def _adapted(message: Message, words: frozenset[str]) -> Message:
    """The message under the names that this template knows."""
    if message["role"] == "developer" and "developer" not in words:
        message["role"] = "system"
    # Every template with tools has the word "function", so that word does not show such a role.
    if message["role"] == "function" and "tool" in words:
        message["role"] = "tool"
    if given := [name for name in _REASONING if name in message]:
        message = dict.fromkeys(words.intersection(_REASONING), message[given[0]]) | message
    return message


def _with_usual_role(message: Message, words: frozenset[str]) -> Message:
    """The message with OpenAI's role in place of a spelling of it that the template lacks."""
    if (role := message["role"]) in _ROLES or role in words:
        return message
    letters = "".join(filter(str.isalpha, role[:64])).lower()
    meant = _OTHER_NAMES.get(letters, letters)
    return message | {"role": meant} if meant in _ROLES else message


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        given = function_of(call)["arguments"]
        calls.append(
            call if isinstance(given, str) else with_function(call, arguments=dumps(given))
        )
    return message | {"tool_calls": calls} if calls else message


@functools.lru_cache(maxsize=8)
def _words_in(template: str) -> frozenset[str]:
    """The attributes and one-word strings of a template: every role and field that it can know."""
    found = re.findall(r"""\.(\w+)|['"](\w+)['"]""", template)
    return frozenset(attribute or string for attribute, string in found)


def _place(index: int) -> str:
    return f"messages[{index}]"
