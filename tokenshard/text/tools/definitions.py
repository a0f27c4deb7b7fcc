"""Reads a chat's tools, and writes them as content for a template that has no place for them."""

import itertools
from collections.abc import Sequence, Set
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.text.messages import Message, function_of
from tokenshard.text.schemas.keywords import Keywords
from tokenshard.text.schemas.reading import SchemaReader
from tokenshard.text.tools.calls import CallFormat, ToolCall, Tools, dumps
from tokenshard.utils import without_nulls

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_TOOLS_PROMPT = "You are a helpful assistant that can call these tools."
_RESULT_ROLES = "environment", "observation"  # These are OLMo's and GLM-4's names for "tool".
_ONLY_OBJECTS = {"type": "object", "nullable": False}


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
        if not isinstance(parameters, dict) or not _allows_objects(parameters):
            raise _refusal(index, "needs the JSON schema of an object as its parameters")
        if name in names:
            raise _refusal(index, "has the name of an earlier tool")
        names.add(name)
        tools.append({"type": "function", "function": function})
    return tools


def schemas_of(tools: Sequence[dict[str, Any]]) -> Tools:
    """The schema of each tool's arguments, for tools that `read_tools` has returned."""
    reader, schemas = SchemaReader(), {}
    for function in (tool["function"] for tool in tools):
        given = (function.get("parameters") or _NO_ARGUMENTS) | _ONLY_OBJECTS
        schemas[function["name"]] = reader.read(given, function["name"])
    return schemas


def _allows_objects(parameters: dict[str, Any]) -> bool:
    keywords, problems = Keywords.read({"type": parameters.get("type")})
    return not problems and "object" in (keywords.types or ())


def with_tools_described(
    messages: list[Message], tools: Sequence[Any], calls: CallFormat, fields: Set[str]
) -> list[Message]:
    """`fields` are those of a message that the template may read."""
    first, *others = messages
    if calls.tools_field in fields:
        listed = {str(calls.tools_field): dumps([tool.get("function", tool) for tool in tools])}
        if first["role"] == "system":
            return [first | listed, *others]
        return [{"role": "system", "content": _TOOLS_PROMPT} | listed, *messages]
    example = calls.write([ToolCall("NAME", {"ARGUMENT": "VALUE"})])
    text = "\n".join(
        [
            "You can call these tools:",
            *map(dumps, tools),
            f"\nTo call one, reply in this form:\n{example}",
        ]
    )
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_content(message: Message, calls: CallFormat) -> list[Message]:
    """The message with its calls written as content. Their arguments must be parsed."""
    if "tool_calls" not in message:
        return [message]
    made = [ToolCall(f["name"], f["arguments"]) for f in map(function_of, message["tool_calls"])]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    if field := calls.name_field:
        turns = [{"role": rest["role"], field: name, "content": dumps(a)} for name, a in made]
        return [rest, *turns] if rest["content"] else turns
    return [rest | {"content": "\n".join(filter(None, [rest["content"], calls.write(made)]))}]


def with_results_as_content(messages: list[Message], roles: Set[str]) -> list[Message]:
    """The chat with its tool results in a role that the template has, or else as the user's."""
    written: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        if not are_results:
            written += run
        elif role := next((role for role in _RESULT_ROLES if role in roles), None):
            written += [{"role": role, "content": message["content"]} for message in run]
        else:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            written.append({"role": "user", "content": "\n".join(results)})
    return written


def with_own_ids(messages: list[Message], calls: CallFormat) -> list[Message]:
    """The chat with the ids that the model gives its calls, where only an id names the tool."""
    ids, indices, renamed = {}, itertools.count(), []
    for message in messages:
        made = []
        for call in message.get("tool_calls", ()):
            own = calls.new_id(function_of(call)["name"], next(indices))
            ids[str(call.get("id"))] = own
            made.append(call | {"id": own})
        changes: Message = {"tool_calls": made} if made else {}
        if "tool_call_id" in message and (answered := str(message["tool_call_id"])) in ids:
            changes["tool_call_id"] = ids[answered]
        renamed.append(message | changes)
    return renamed


def _refusal(index: int, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"tools[{index}] {problem}", "tools")
