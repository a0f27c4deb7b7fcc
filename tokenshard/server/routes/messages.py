"""Anthropic's Messages, as a translation of the chat route."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.params import Count
from tokenshard.formats.replies import Failure, Usage
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.errors import ANTHROPIC_PATH, for_anthropic
from tokenshard.server.generation import Generation, respond
from tokenshard.server.routes import chat, tokens, translation
from tokenshard.server.routes.translation import Ending, Event, Part, unsupported
from tokenshard.text.messages import Message

_LOGPROBS = "logprobs", "top_logprobs", "logprob_token_ids"
_BLOCKS = {Part.REASONING: "thinking", Part.TEXT: "text"}  # Each is also the key of its text.


class _Thinking(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class _ToolChoice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    effort: str | None = None
    format: _Format | None = None


class MessagesBody(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that the chat route lacks, or spells in another way."""

    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    system: str | list[dict[str, Any]] = ""
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = _ToolChoice("auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None  # Every prefix is cached.


async def messages(call: Call) -> Reply | Stream:
    return await respond(call, *await read_call(call))


async def read_call(call: Call) -> Generation:
    body, _, params = await call.parse(_parse)
    return await _Writer(call, body).generation(params)


async def count_tokens(call: Call) -> Reply:
    """Clients ask this to learn whether a chat fits, so it may be longer than the context."""
    body, _, params = await call.parse(_parse)
    call.check_model(body.model)
    _, turn = await chat.prepare(call, body, params)
    ids = await call.run_in_thread(lambda: tokens.token_ids(call, turn.prompt()))
    return Reply.json({"input_tokens": len(ids)})


def _parse(fields: dict[str, Any]) -> chat.Parsed:
    body, others = translation.split(MessagesBody, fields)
    if body.messages is None:
        raise InvalidRequestError("messages is missing", "messages")
    for name in filter(others.get, _LOGPROBS):
        raise InvalidRequestError(f"Messages has no place for {name}; use chat completions", name)
    _check_keeps_context(body.context_management)

    turns = [{"role": "system", "content": _texts(body.system, "system")}] if body.system else []
    for index, message in enumerate(body.messages):
        turns += _turns(message, f"messages[{index}]")
    is_begun = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
    output = body.output_config
    translated: dict[str, Any] = {
        "messages": turns,
        "continue_final_message": is_begun or None,
        "stop": body.stop_sequences,
        "tools": [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)] or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "response_format": output.format
        and {"type": "json_schema", "json_schema": {"schema": output.format.schema}},
        "reasoning_effort": output.effort,
    }
    if thinking := body.thinking:
        translated["thinking_token_budget"] = thinking.budget_tokens
        translated["include_reasoning"] = thinking.display != "omitted"
        if thinking.type == "disabled":
            translated["reasoning_effort"] = "none"
        elif isinstance(variables := others.get("chat_template_kwargs", {}), dict):
            others["chat_template_kwargs"] = dict.fromkeys(chat.THINKING_SWITCHES, True) | variables
    return translation.as_chat(translated, others)


def _check_keeps_context(management: dict[str, Any] | None) -> None:
    match management:
        case None:
            return
        case {"edits": list(edits)} if all(
            isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"})
            for edit in edits
        ):
            return
    message = "context_management is not supported; shorten the chat in the client"
    raise InvalidRequestError(message, "context_management")


def _turns(message: dict[str, Any], place: str) -> list[Message]:
    """A user's message becomes one message for each result of a tool, and one for its text."""
    role, content = message.get("role"), message.get("content")
    if not (isinstance(role, str) and isinstance(content, str | list)):
        raise InvalidRequestError(f"{place} needs a role and content", "messages")
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate([content] if isinstance(content, str) else content):
        match role, block:
            case _, str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": given}:
                function = {"name": name, "arguments": given}
                calls.append({"id": call_id, "type": "function", "function": function})
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                result = _result(block, f"{place}.content[{index}].content")
                results.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case _:
                kinds = "text, an assistant's thinking or tool_use, or a user's tool_result"
                raise unsupported(f"{place}.content[{index}]", block, kinds)
    # The chat route names any other field that the template would leave out.
    own = message | {"content": texts}
    own |= {"reasoning": "\n".join(thoughts)} if thoughts else {}
    own |= {"tool_calls": calls} if calls else {}
    return results if results and not texts else [*results, own]


def _result(block: dict[str, Any], place: str) -> str:
    """A chat's message has no field that marks a failure, so the text must show it."""
    text = "\n".join(_texts(block.get("content") or "", place))
    is_unmarked = block.get("is_error") and not text.lower().startswith("error")
    return f"Error: {text}" if is_unmarked else text


def _texts(content: Any, place: str) -> list[str]:
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise unsupported(place, block, "text")
    return texts


def _tool(tool: dict[str, Any], place: str) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom") or not {"name", "input_schema"} <= tool.keys():
        expected = "a tool with a name and an input_schema; the server runs no tools of its own"
        raise unsupported(place, tool, expected)
    function = {"name": tool["name"], "description": tool.get("description")}
    function |= {"parameters": tool["input_schema"], "strict": tool.get("strict")}
    function |= {"input_examples": tool.get("input_examples")}
    return {"type": "function", "function": function}


def _tool_choice(choice: _ToolChoice) -> str | dict[str, Any]:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


class _Writer(translation.Writer):
    id_prefix = "msg_"

    def __init__(self, call: Call, body: chat.ChatBody) -> None:
        super().__init__(call, body)
        self._blocks: list[dict[str, Any]] = []  # Those that are whole.
        self._fields = {
            "id": self.heading["id"],
            "type": "message",
            "role": "assistant",
            "model": self.heading["model"],
            **dict.fromkeys(("stop_reason", "stop_sequence")),
        }

    def reply(self) -> dict[str, Any]:
        return self._fields | {"content": list(self._blocks)}

    def begin(self, usage: Usage) -> Iterator[Event]:
        unanswered = _usage(usage) | {"output_tokens": 0}
        yield {"type": "message_start", "message": self.reply() | {"usage": unanswered}}

    def open(self, part: Part) -> Iterator[Event]:
        yield self._of_block("start", content_block=_block(part, ""))

    def extend(self, part: Part, text: str) -> Iterator[Event]:
        kind = _BLOCKS[part]
        yield self._of_block("delta", delta={"type": f"{kind}_delta", kind: text})

    def close(self, part: Part, text: str) -> Iterator[Event]:
        yield self._of_block("stop")
        self._blocks.append(_block(part, text))

    def tool_call(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        yield self._of_block("start", content_block=block)
        yield self._of_block("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield self._of_block("stop")
        self._blocks.append(block | {"input": json.loads(arguments)})

    def finish(self, ending: Ending) -> Iterator[Event]:
        reason = _stop_reason(ending)
        sequence = ending.choice.stop_reason if reason == "stop_sequence" else None
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        totals = {"usage": _usage(ending.usage)} | ending.outputs
        self._fields |= stop | totals
        yield {"type": "message_delta", "delta": stop} | totals
        yield {"type": "message_stop"}

    def failed(self, failure: Failure) -> Event:
        return for_anthropic(failure)

    def _of_block(self, kind: str, **fields: Any) -> Event:
        return {"type": f"content_block_{kind}", "index": len(self._blocks)} | fields


def _block(part: Part, text: str) -> dict[str, Any]:
    signed = {"signature": ""} if part is Part.REASONING else {}  # Nothing is signed or checked.
    return {"type": _BLOCKS[part], _BLOCKS[part]: text} | signed


def _stop_reason(ending: Ending) -> str:
    if ending.is_cut_off:  # After a pause, a client sends the reply back to have it continued.
        return "max_tokens" if ending.choice.finish_reason is FinishReason.LENGTH else "pause_turn"
    if ending.has_calls:
        return "tool_use"
    return "stop_sequence" if isinstance(ending.choice.stop_reason, str) else "end_turn"


def _usage(usage: Usage) -> dict[str, Any]:
    """Unlike OpenAI, Anthropic leaves the cached tokens out of the input's."""
    counts: dict[str, Any] = {"input_tokens": usage.prompt_tokens}
    if details := usage.prompt_tokens_details:
        counts["input_tokens"] -= details.cached_tokens
        counts["cache_read_input_tokens"] = details.cached_tokens
    if reasoning := usage.completion_tokens_details:
        counts["output_tokens_details"] = {"thinking_tokens": reasoning.reasoning_tokens}
    return counts | {"output_tokens": usage.completion_tokens}


ROUTES = [
    route("POST", ANTHROPIC_PATH, messages, queued=True),
    route("POST", f"{ANTHROPIC_PATH}/count_tokens", count_tokens, queued=True),
]
