"""Reads a chat's tools, and writes them as content for a template that has no place for them."""

from collections.abc import Sequence
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.text.messages import Message, function_of
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, dumps
from tokenshard.utils import without_nulls

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def read_tools(given: Sequence[Any]) -> list[dict[str, Any]]:
    """OpenAI's function tools, without null fields, which a template would write out."""
    tools, names = [], set()
    for index, tool in enumerate(given):
        match tool:
            case {"function": {"name": str(name)} as function} if name and (
                tool.get("type") in (None, "function")
            ):
                function = without_nulls(function)
            case _:
                raise _refusal(index, 'must be {"type": "function", "function": {"name": ...}}')
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise _refusal(index, "needs the JSON schema of an object as its parameters")
        if name in names:
            raise _refusal(index, "has the name of an earlier tool")
        names.add(name)
        tools.append({"type": "function", "function": function})
    return tools


def schemas_of(tools: Sequence[dict[str, Any]]) -> Tools:
    """The schema of each tool's arguments, for tools that `read_tools` has returned."""
    functions = (tool["function"] for tool in tools)
    return {
        function["name"]: {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
        for function in functions
    }


def with_tools_described(
    messages: list[Message], tools: Sequence[Any], calls: CallFormat
) -> list[Message]:
    example = calls.write([ToolCall("NAME", {"ARGUMENT": "VALUE"})])
    text = "\n".join(
        [
            "You can call these tools:",
            *map(dumps, tools),
            f"\nTo call one, reply in this form:\n{example}",
        ]
    )
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_content(message: Message, calls: CallFormat) -> Message:
    """The message with its calls written into its content. Their arguments must be parsed."""
    if "tool_calls" not in message:
        return message
    functions = map(function_of, message["tool_calls"])
    text = calls.write([ToolCall(f["name"], f["arguments"]) for f in functions])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], text]))}


def _refusal(index: int, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tools[{index}] {problem}", "tools")
