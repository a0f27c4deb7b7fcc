"""What a chat request asks of its reply: tool calls, reasoning and a response format."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import CompletionOutput, FinishReason
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.text.grammars import FIELD, to_lark
from tokenshard.text.tools.calls import Tools, dumps
from tokenshard.text.tools.definitions import schemas_of
from tokenshard.text.tools.grammar import reply_grammar
from tokenshard.text.tools.parser import ReplyForm, ReplyParser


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
        message = "tool_choice 'auto' needs a server with enable_auto_tool_choice"
        raise InvalidRequestError(message, "tool_choice")
    return form


def with_grammar(
    params: dict[str, Any], form: ReplyForm, choice: ToolChoice, special_tokens: Mapping[str, int]
) -> dict[str, Any]:
    """The parameters, with one grammar for the reply's calls and for any form of its content."""
    given = params.get(FIELD) or None
    if given and choice.must_call:
        message = "a response format cannot apply, because tool_choice demands a call"
        raise InvalidRequestError(message, "tool_choice")
    tools = choice.enforced or ({n: _loose(s) for n, s in choice.tools.items()} if given else {})
    if not tools and not (given and form.reasoning):
        return params
    structured = checked(SamplingParams, {FIELD: given}, "field").structured_outputs
    answer = to_lark(structured) if structured else None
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
    return params | {FIELD: {"grammar": grammar}}


class MessageReader:
    """Turns one choice's text into the fields of its message, or of each delta of it."""

    def __init__(
        self, form: ReplyForm, choice: ToolChoice, include_reasoning: bool, eos_ids: Collection[int]
    ) -> None:
        self._form, self._choice, self._include_reasoning = form, choice, include_reasoning
        self._parser, self._calls = ReplyParser(form), 0
        self._eos_ids = eos_ids

    def read(self, output: CompletionOutput, is_delta: bool) -> dict[str, Any]:
        if output.finish_reason:
            parsed = self._parser.finish(output.text, self._is_cut_off(output))
        else:
            parsed = self._parser.feed(output.text)
        # As in vLLM, a request for one call gets the first of those that the model wrote.
        calls = parsed.calls if self._choice.parallel else parsed.calls[: 1 - self._calls]
        fields: dict[str, Any] = {"content": parsed.content}
        if not parsed.content and (calls or parsed.reasoning):
            fields["content"] = None
        if self._form.reasoning and self._include_reasoning:
            reasoning = parsed.reasoning or None
            fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        for name, arguments in calls:
            assert self._form.calls
            function = {"name": name, "arguments": dumps(arguments)}
            call = {"id": self._form.calls.new_id(), "type": "function", "function": function}
            place = {"index": self._calls} if is_delta else {}
            fields.setdefault("tool_calls", []).append(place | call)
            self._calls += 1
        return fields

    def finish_reason(self, output: CompletionOutput) -> str | None:
        """As in vLLM, a call that the request named ends with "stop"."""
        chose_call = self._calls and not self._choice.is_named
        if output.finish_reason and chose_call and not self._is_cut_off(output):
            return "tool_calls"
        return output.finish_reason

    def _is_cut_off(self, output: CompletionOutput) -> bool:
        """A trace always ends by its length, and is whole if its last token is EOS."""
        at_eos = output.token_ids and output.token_ids[-1] in self._eos_ids
        return not (output.finish_reason is FinishReason.STOP or at_eos)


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
