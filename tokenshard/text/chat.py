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
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.limits import MAX_FIELDS
from tokenshard.api.validation import typo_of
from tokenshard.formats.example_parts import is_example_part
from tokenshard.text.messages import (
    Message,
    check_content_parts,
    function_of,
    read_message,
    refusal,
    with_arguments_parsed,
    with_function,
)
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools import definitions, formats, harmony
from tokenshard.text.tools.calls import dumps

logger = logging.getLogger(__name__)

_ROLES = "system", "user", "assistant", "tool"
# What ShareGPT, Gemini and OpenAI's other interfaces call the usual roles.
_OTHER_NAMES = {"human": "user", "developer": "system", "function": "tool"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "ai", "model"), "assistant")
# Different servers give one field these names.
_REASONING = "reasoning_content", "reasoning", "thinking", "tool_plan"
# A client's own records about a message, which are not meant for the model.
_LABELS = {
    *("id", "tool_call_id", "type", "status", "timestamp", "created_at", "metadata"),
    *("annotations", "cache_control", "parsed", "provider_specific_fields", "extra_content"),
}
# A field with one of these names, or a near miss of one, is part of what the message says.
_SUBSTANCE = (
    *("content", "text", "parts", "tool_calls", "function_call", "tools", "functions"),
    *("audio", "images", "image_url", "videos", "files", "attachments", "documents"),
)
_REASONING_END = "</think>"

_Write = Callable[[list[Message]], str]


def render(
    tokenizer: Tokenizer,
    given: Sequence[Message],
    options: Mapping[str, Any],
    tool_call_parser: str | None = None,
    strict: bool = True,
) -> str:
    """The chat's text, or an InvalidRequestError that names what the template would leave out.

    A template that has no place for tools or calls is given them as content.
    """
    if len({name for message in given for name in message}) > MAX_FIELDS:
        raise refusal(f"messages has too many different fields: the limit is {MAX_FIELDS:,}")
    offered = options.get("tools")
    template = tokenizer.chat_template(offered)
    words, knows_tools = _words_in(template), formats.knows_tools(template)
    calls = formats.call_format(template, tool_call_parser) if offered or knows_tools else None

    def write(messages: list[Message]) -> str:
        if offered and not knows_tools:
            if calls is None:
                raise InvalidRequestError(f"tools: {formats.unknown_format(template)}", "tools")
            messages = definitions.with_tools_described(messages, offered, calls, words)
        if calls and calls.names_call_in_id:
            messages = definitions.with_own_ids(messages, calls)
        return tokenizer.render_chat(messages, **options)

    def whole(messages: list[Message]) -> str:
        try:
            return checked(messages)
        except InvalidRequestError:
            if moved := _with_system_in_question(write, messages, words):
                with contextlib.suppress(InvalidRequestError):
                    return checked(moved)
            raise

    def checked(messages: list[Message]) -> str:
        if not strict:
            return _render_whole(write, messages, words)
        messages = _with_speakers(write, messages)
        text = _render_whole(write, messages, words)
        _check_other_parts(write, messages, text, words)
        if not options.get("add_generation_prompt"):
            _check_last_reasoning(write, messages)
        return text

    recorded = [_adapted(read_message(m, _place(i)), words) for i, m in enumerate(given)]
    parsed = [with_arguments_parsed(message, _place(i)) for i, message in enumerate(recorded)]
    for index, message in enumerate(given if strict else ()):
        check_content_parts(message, _place(index))
    try:
        return whole(parsed)
    except InvalidRequestError:
        if not any("tool_calls" in message for message in parsed):
            raise
        if isinstance(calls, harmony.Harmony):
            return whole(harmony.with_single_calls(parsed))
        # DeepSeek's templates, among others, want a call's arguments as text.
        with contextlib.suppress(InvalidRequestError):
            return whole([*map(_with_arguments_as_text, recorded)])
        # Granite 3's template has no place for calls, and Llama 3's has none for two in a turn.
        if calls:
            written = [part for m in parsed for part in definitions.with_calls_as_content(m, calls)]
            with contextlib.suppress(InvalidRequestError):
                return whole(written)
            # Gemma 3's and Phi-4's have none for their results either.
            with contextlib.suppress(InvalidRequestError):
                return whole(definitions.with_results_as_content(written, words))
        raise


def _render_whole(write: _Write, messages: list[Message], words: frozenset[str]) -> str:
    text, marks = write(messages), _Marks()
    usual = [_with_usual_role(message, words) for message in messages]
    # A template may read "User" as "user", or give the assistant every role but the user's.
    if usual != messages and _is_written_as(write, usual, text):
        messages = usual
    marked = [_marked(message, _place(i), marks, words) for i, message in enumerate(messages)]
    marks.check(write(marked))
    return text


def _with_system_in_question(
    write: _Write, messages: list[Message], words: frozenset[str]
) -> list[Message] | None:
    """Mistral-Nemo's template puts the system text before the user's, but only if the user spoke
    last. This does the same for a chat that has gone on to calls and their results.
    """
    system, *others = messages
    asked = max((i for i, message in enumerate(others) if message["role"] == "user"), default=None)
    if system["role"] != "system" or asked is None or others[-1]["role"] == "user":
        return None
    try:
        _render_whole(write, [system, others[asked]], words)
    except InvalidRequestError:
        return None
    others[asked] = others[asked] | {
        "content": f"{system['content']}\n\n{others[asked]['content']}"
    }
    return others


def _with_speakers(write: _Write, messages: list[Message]) -> list[Message]:
    """Where names tell the speakers of a role apart and the template has none, the content does."""
    named = {(m["role"], m["name"]) for m in messages if isinstance(m.get("name"), str)}
    speakers = Counter(role for role, _ in named if role not in ("tool", "function", "ipython"))
    shared = {role for role, count in speakers.items() if count > 1}
    if not shared:
        return messages
    unnamed = [_without(m, {"name"}) if m["role"] in shared else m for m in messages]
    if not _is_written_as(write, unnamed, write(messages)):
        return messages
    return [
        bare | {"content": f"{m['name']}: {m['content']}"} if bare != m and m["content"] else m
        for m, bare in zip(messages, unnamed, strict=True)
    ]


def _check_other_parts(
    write: _Write, messages: list[Message], text: str, words: frozenset[str]
) -> None:
    """Refuses a field that holds part of a message, if the text is the same without it.

    A mark cannot show this, since it would break a list or an object that the template reads.
    """
    places: dict[str, int] = {}
    for index, message in enumerate(messages):
        for name, value in message.items():
            if name not in places and _is_other_part(str(name), value, message["content"]):
                places[name] = index
    # A template writes all the fields that it does not name or none, so one trial covers them.
    unnamed = {name for name in places if name not in words}
    for fields in filter(None, [unnamed, *({name} for name in places if name in words)]):
        if _is_written_as(write, [_without(message, fields) for message in messages], text):
            name = next(name for name in places if name in fields)
            piece = f"the field {reprlib.repr(name)} of {_place(places[name])}"
            raise _left_out(f"{piece}; remove it, or put it in content")


def _is_other_part(name: str, value: Any, content: str) -> bool:
    if name in ("role", "content", "name", "tool_calls") or name in _LABELS:
        return False
    if name.startswith(_REASONING) or (isinstance(value, str) and value == content):
        return False
    return name in _SUBSTANCE or is_example_part(name, value)


def _check_last_reasoning(write: _Write, messages: list[Message]) -> None:
    """A chat that opens no new turn is read for its last answer, which follows from its reasoning.

    Templates drop the reasoning of earlier turns, as they did in the model's training.
    """
    last, marks = dict(messages[-1]), _Marks()
    piece = f"the reasoning of {_place(len(messages) - 1)}; remove it, or use another template"
    if fields := [name for name in _REASONING if isinstance(last.get(name), str)]:
        mark = marks.new(piece)
        last |= {name: last[name] + mark for name in fields}
    reasoning, end, answer = last["content"].partition(_REASONING_END)
    if end and reasoning.replace("<think>", "").strip():
        last["content"] = reasoning + marks.new(piece) + end + answer
    if last["role"] == "assistant" and last != messages[-1]:
        marks.check(write([*messages[:-1], last]))


def _is_written_as(write: _Write, messages: list[Message], text: str) -> bool:
    try:
        return write(messages) == text
    except InvalidRequestError:
        return False


def _without(message: Message, fields: Set[str]) -> Message:
    return {name: value for name, value in message.items() if name not in fields}


def _left_out(piece: str) -> InvalidRequestError:
    return refusal(f"this checkpoint's chat template would leave out {piece}")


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
                raise _left_out(piece)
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


@functools.lru_cache(maxsize=MAX_FIELDS)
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
