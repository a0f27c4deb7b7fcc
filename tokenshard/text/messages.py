"""Reads chat messages as clients record them, into the form that chat templates expect."""

import json
import reprlib
from collections.abc import Sequence
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import is_empty
from tokenshard.formats.example_parts import is_example_part
from tokenshard.utils import without_nulls

Message = dict[str, Any]

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Mistral's and DeepSeek's name, and Kimi's and Qwen's, for the mark of a reply that is to go on.
_CONTINUES = "prefix", "partial"


def read_message(given: Message, place: str) -> Message:
    """The message with its content as one string, and any tool calls in the form of `tool_calls`.

    Null and empty fields are dropped, because templates test for a key and then use its value.
    """
    message = {name: value for name, value in given.items() if not is_empty(value)}
    if not isinstance(role := message.get("role"), str):
        raise refusal(f"{place} needs a role and text content")
    content = given.get("content")
    if role == "assistant":  # Only an assistant may lack content, as when it calls a tool.
        content = "" if content is None else content
        if legacy_call := message.pop("function_call", None):
            others = _listed(message.get("tool_calls", []), place)
            message["tool_calls"] = [*others, {"type": "function", "function": legacy_call}]
    texts = [_text(part, place) for part in (content if isinstance(content, list) else [content])]
    if isinstance(message.get("refusal"), str):
        texts = [*filter(None, texts), message.pop("refusal")]
    message["content"] = "\n".join(texts)
    if "tool_calls" in message:
        calls = enumerate(_listed(message["tool_calls"], place))
        message["tool_calls"] = [_tool_call(call, f"{place}.tool_calls[{i}]") for i, call in calls]
    return message


def ends_unfinished(messages: Sequence[Message]) -> bool:
    """Whether the last message is marked as the beginning of the reply."""
    marks = [(i, name) for i, m in enumerate(messages) for name in _CONTINUES if m.get(name)]
    for index, name in marks:
        if messages[index][name] != 1:  # A table writes true as 1.
            raise refusal(f"messages[{index}].{name} must be true or false")
        if index < len(messages) - 1 or messages[index].get("role") != "assistant":
            raise refusal(f"messages[{index}] has {name}, which only a last assistant message may")
    return bool(marks)


def check_content_parts(message: Message, place: str) -> None:
    """Only the text of a part is read, so a part may hold nothing else for the model."""
    parts = message.get("content")
    for part in parts if isinstance(parts, list) else ():
        for name, value in part.items() if isinstance(part, dict) else ():
            if name != _TEXT_PARTS[part["type"]] and is_example_part(str(name), value):
                field = reprlib.repr(name)
                raise refusal(f"a text part of {place} has {field}, which would be left out")


def with_arguments_parsed(message: Message, place: str) -> Message:
    """OpenAI records a call's arguments as JSON text, and most templates expect an object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        arguments = _arguments(function_of(call)["arguments"], f"{place}.tool_calls[{index}]")
        calls.append(with_function(call, arguments=arguments))
    return message | {"tool_calls": calls}


def function_of(call: dict[str, Any]) -> Any:
    """Data sets also write a call's name and arguments in the call itself."""
    return call.get("function", call)


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | fields} if "function" in call else fields)


def refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")


def _text(part: Any, place: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise refusal(f"{place} needs a role and text content")
    if kind not in _TEXT_PARTS or not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        found = f"a part of type {reprlib.repr(kind)} has none"
        raise refusal(f"{place} needs a role and text content, and {found}")
    return text


def _listed(calls: Any, place: str) -> list[Any]:
    if not isinstance(calls, list):
        raise refusal(f"{place}.tool_calls must be a list")
    return calls


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    if isinstance(call, dict):
        call = without_nulls(call)
        function = function_of(call)
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            # A call without arguments is recorded with null, an empty text or no such field.
            return with_function(call, arguments=function.get("arguments") or "{}")
    raise refusal(f"{place} needs a function with a name")


def _arguments(given: Any, place: str) -> dict[str, Any]:
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise refusal(f"the arguments of {place} are not valid JSON: {error}") from error
    if not isinstance(arguments, dict | None):
        raise refusal(f"the arguments of {place} must be a JSON object")
    return arguments or {}
