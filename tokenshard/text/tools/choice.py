"""What a chat asks of its reply: tool calls, reasoning and a response format."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams, StructuredOutputsParams
from tokenshard.text.grammars import GrammarChecker
from tokenshard.text.schemas.reading import SchemaReader
from tokenshard.text.tools.grammar import reply_grammar
from tokenshard.text.tools.parser import ReplyForm


@dataclass(frozen=True)
class ToolChoice:
    allowed: tuple[str, ...]  # The tools that the reply may call.
    strict: frozenset[str]  # The tools whose calls must fit their schemas.
    enforced: bool  # Whether a grammar must see to that, or to `allowed`.
    must_call: bool
    parallel: bool
    is_named: bool = False

    @classmethod
    def read(cls, given: Any, tools: list[dict[str, Any]], parallel: bool) -> "ToolChoice":
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        strict = frozenset(name for name, function in functions.items() if function.get("strict"))

        def only(listed: list[Any]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(_name_of(item, functions) for item in listed))

        def forced(names: tuple[str, ...], is_named: bool = False) -> ToolChoice:
            return cls(names, frozenset(names), True, True, parallel and not is_named, is_named)

        match given:
            case "none":
                return cls((), frozenset(), False, False, parallel)
            case None | "auto":
                return cls(tuple(functions), strict, bool(strict), False, parallel)
            case "required" if functions:
                return forced(tuple(functions))
            case "required":
                raise InvalidRequestError("tool_choice 'required' needs tools", "tool_choice")
            case {"function": _}:
                return forced(only([given]), is_named=True)
            case {"allowed_tools": {"mode": "required", "tools": [_, *_] as listed}}:
                return forced(only(listed))
            case {"allowed_tools": {"mode": "auto", "tools": [_, *_] as listed}}:
                return cls(only(listed), strict, True, False, parallel)
        forms = "'none', 'auto', 'required', a function or allowed_tools"
        raise InvalidRequestError(f"tool_choice must be {forms}", "tool_choice")


def chosen_form(form: ReplyForm, choice: ToolChoice, enable_auto_tool_choice: bool) -> ReplyForm:
    """The form that the prompt gives its reply, without calls if `choice` allows none."""
    if not choice.allowed:
        return dataclasses.replace(form, calls=None, tools={})
    if form.calls is None:
        message = f"tools: {form.unknown_calls}; set tool_call_parser if one reads it"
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
    if not (choice.enforced or (given and form.markers)):
        return params
    # A call of a tool that is not strict is as free under a grammar as it is without one.
    free = SchemaReader().read({"type": "object"})
    tools = {name: form.tools[name] if name in choice.strict else free for name in choice.allowed}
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
    except ValueError as error:
        raise InvalidRequestError(f"tools: {error}", "tools") from error
    return msgspec.structs.replace(
        params, structured_outputs=StructuredOutputsParams(grammar=grammar)
    )


def _name_of(item: Any, names: Collection[str]) -> str:
    match item:
        case {"function": {"name": str(name)}} if name in names:
            return name
    message = f"tool_choice names {reprlib.repr(item)}, which is not a function among tools"
    raise InvalidRequestError(message, "tool_choice")
