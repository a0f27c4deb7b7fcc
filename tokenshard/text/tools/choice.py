"""What a chat asks of its reply: tool calls, reasoning and a response format."""

import dataclasses
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams, StructuredOutputsParams
from tokenshard.text.grammars import GrammarChecker
from tokenshard.text.tools.calls import Tools
from tokenshard.text.tools.definitions import schemas_of
from tokenshard.text.tools.grammar import reply_grammar
from tokenshard.text.tools.parser import ReplyForm


@dataclass(frozen=True)
class ToolChoice:
    tools: Tools  # The tools whose calls the parser reads. Empty if the reply may call none.
    enforced: Tools  # The schemas that a grammar holds calls to. Empty if calls are free.
    must_call: bool
    parallel: bool
    is_named: bool = False

    @classmethod
    def read(cls, given: Any, tools: list[dict[str, Any]], parallel: bool) -> Self:
        schemas = schemas_of(tools)
        strict = {tool["function"]["name"] for tool in tools if tool["function"].get("strict")}

        def only(listed: list[Any]) -> Tools:
            return {(name := _name_of(item, schemas)): schemas[name] for item in listed}

        def strict_ones(allowed: Tools) -> Tools:
            return {n: schemas[n] if n in strict else _loose(schemas[n]) for n in allowed}

        match given:
            case "none":
                return cls({}, {}, False, parallel)
            case None | "auto":
                return cls(schemas, strict_ones(schemas) if strict else {}, False, parallel)
            case "required" if schemas:
                return cls(schemas, schemas, True, parallel)
            case "required":
                raise InvalidRequestError("tool_choice 'required' needs tools", "tool_choice")
            case {"function": _}:
                return cls(schemas, only([given]), True, parallel=False, is_named=True)
            case {"allowed_tools": {"mode": "required", "tools": [_, *_] as listed}}:
                return cls(schemas, only(listed), True, parallel)
            case {"allowed_tools": {"mode": "auto", "tools": [_, *_] as listed}}:
                return cls(schemas, strict_ones(only(listed)), False, parallel)
        forms = "'none', 'auto', 'required', a function or allowed_tools"
        raise InvalidRequestError(f"tool_choice must be {forms}", "tool_choice")


def chosen_form(form: ReplyForm, choice: ToolChoice, enable_auto_tool_choice: bool) -> ReplyForm:
    """The form that the prompt gives its reply, without calls if `choice` allows none."""
    if not choice.tools:
        return dataclasses.replace(form, calls=None, tools={})
    if form.calls is None:
        message = "tools: this checkpoint's format of calls is unknown; set tool_call_parser"
        raise InvalidRequestError(message, "tools")
    if not (choice.must_call or enable_auto_tool_choice):
        message = "tool_choice 'auto' needs an engine with enable_auto_tool_choice"
        raise InvalidRequestError(message, "tool_choice")
    return form


def with_grammar(
    params: SamplingParams,
    form: ReplyForm,
    choice: ToolChoice,
    special_tokens: Mapping[str, int],
    grammars: GrammarChecker,
) -> SamplingParams:
    """The parameters, with one grammar for the reply's calls and for any form of its content."""
    given = params.structured_outputs
    if given and choice.must_call:
        message = "a response format cannot apply, because tool_choice demands a call"
        raise InvalidRequestError(message, "tool_choice")
    tools = choice.enforced or ({n: _loose(s) for n, s in choice.tools.items()} if given else {})
    if not tools and not (given and form.reasoning):
        return params
    answer = grammars.to_lark(given) if given else None
    try:
        grammar = reply_grammar(
            form,
            special_tokens,
            answer=answer,
            tools=tools,
            must_call=choice.must_call,
            parallel=choice.parallel,
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"tools: a schema cannot be read: {error}", "tools") from error
    return msgspec.structs.replace(
        params, structured_outputs=StructuredOutputsParams(grammar=grammar)
    )


def _name_of(item: Any, schemas: Tools) -> str:
    match item:
        case {"function": {"name": str(name)}} if name in schemas:
            return name
    message = f"tool_choice names {reprlib.repr(item)}, which is not a function among tools"
    raise InvalidRequestError(message, "tool_choice")


def _loose(schema: dict[str, Any]) -> dict[str, Any]:
    """Only the names and types of a tool's arguments, so that no keyword can be unsupported."""
    properties = schema.get("properties")
    return {
        "type": "object",
        "properties": {
            key: {"type": own["type"]} if isinstance(own, dict) and "type" in own else {}
            for key, own in (properties.items() if isinstance(properties, dict) else ())
        },
    }
