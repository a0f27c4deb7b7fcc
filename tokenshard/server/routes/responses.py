"""OpenAI's Responses, as a translation of the chat route. The server stores no response."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.params import CountOrAll
from tokenshard.api.validation import is_empty
from tokenshard.formats.piecewise import array
from tokenshard.formats.replies import Failure, Usage
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.generation import ChoicePart, Generation, respond
from tokenshard.server.routes import chat, translation
from tokenshard.server.routes.translation import Ending, Event, Part, unsupported
from tokenshard.text.messages import Message
from tokenshard.utils import without_nulls

_LOGPROBS = "message.output_text.logprobs"
_STORED = "previous_response_id", "conversation", "prompt", "background"
_OWN_NAMES = {
    **dict.fromkeys(("messages", "prompt"), "input"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
    "response_format": "text",
    "reasoning_effort": "reasoning",
    "logprobs": "top_logprobs",
}


class _Text(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    effort: str | None = None
    summary: str | None = None  # The reasoning comes whole, which says more than any summary.


class ResponsesBody(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that the chat route lacks, or spells in another way."""

    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    max_tool_calls: int | None = None  # This limits built-in tools, of which there are none.
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []  # All but the logprobs concern built-in tools or hidden reasoning.
    top_logprobs: CountOrAll = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = {}


async def responses(call: Call) -> Reply | Stream:
    with translation.blaming(_OWN_NAMES):
        return await respond(call, *await read_call(call))


async def read_call(call: Call) -> Generation:
    own, (body, _, params) = await call.parse(_parse)
    return await _Writer(call, body, own, params).generation(params)


def _parse(fields: dict[str, Any]) -> tuple[ResponsesBody, chat.Parsed]:
    for name in _STORED:
        if fields.pop(name, None):
            message = f"{name} is not supported, since the server stores nothing; send all in input"
            raise InvalidRequestError(message, name)
    body, others = translation.split(ResponsesBody, fields)
    if body.input is None:
        raise InvalidRequestError("input is missing", "input")
    scored = _LOGPROBS in body.include or body.top_logprobs or others.get("logprob_token_ids")
    translated = {
        "messages": _messages(body.input, body.instructions),
        "max_completion_tokens": body.max_output_tokens,
        "tools": [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)] or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _response_format(body.text.format),
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "logprobs": bool(scored),
        "top_logprobs": body.top_logprobs,
        "truncate_prompt_tokens": -1 if body.truncation == "auto" else None,
    }
    return body, translation.as_chat(translated, others)


def _messages(given: str | list[dict[str, Any]], instructions: str | None) -> list[Message]:
    """The items of one assistant's turn become one message, as the chat route gave them."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Message] = (
        [{"role": "system", "content": [instructions]}] if instructions else []
    )
    for index, item in enumerate(items):
        message = _message(item, f"input[{index}]")
        if messages and _continues(messages[-1], message, is_first=len(messages) == 1):
            for name in message.keys() - {"role"}:
                messages[-1].setdefault(name, []).extend(message[name])
        else:
            messages.append(message)
    return messages


def _continues(last: Message, message: Message, is_first: bool) -> bool:
    roles = {last["role"], message["role"]}
    if roles <= {"system", "developer"}:  # Many templates take only one, at the start.
        return is_first
    is_new_text = "content" in message and "content" in last and "tool_calls" not in last
    return roles == {"assistant"} and "reasoning" not in message and not is_new_text


def _message(item: dict[str, Any], place: str) -> Message:
    match {"type": "message"} | without_nulls(item):
        case {"type": "message", "role": str(role), "content": content}:
            return {"role": role, "content": _texts(content, f"{place}.content")}
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            function = {"name": name, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            texts = _texts(output, f"{place}.output")
            return {"role": "tool", "tool_call_id": call_id, "content": texts}
        case {"type": "reasoning"}:
            texts = _texts(item.get("content") or item.get("summary") or [], f"{place}.content")
            if texts or is_empty(item.get("encrypted_content")):
                return {"role": "assistant", "reasoning": "\n".join(texts)}
    kinds = "a whole message, function_call or function_call_output, or reasoning with its text"
    raise unsupported(place, item, kinds)


def _texts(content: Any, place: str) -> list[str]:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)} | {"text": str(text)}:
                texts.append(text)
            case _:
                raise unsupported(place, part, "text")
    return texts


def _tool(tool: Any, place: str) -> dict[str, Any]:
    match tool:
        case {"type": "function", "name": str(), **function}:
            return {"type": "function", "function": {"name": tool["name"]} | function}
    raise unsupported(place, tool, "a function with a name; the server runs no tools of its own")


def _tool_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = [_tool(tool, "tool_choice.tools") for tool in tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
    return _tool(choice, "tool_choice")


def _response_format(given: dict[str, Any] | None) -> dict[str, Any] | None:
    match given:
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case None | {"type": "text" | "json_object"}:
            return given
    raise unsupported("text.format", given, "text, json_object, or json_schema with a schema")


class _Writer(translation.Writer):
    id_prefix = "resp_"

    def __init__(
        self, call: Call, body: chat.ChatBody, own: ResponsesBody, params: dict[str, Any]
    ) -> None:
        super().__init__(call, body)
        self._numbers = itertools.count()
        self._items: list[dict[str, Any]] = []  # Those that are whole.
        self._item: dict[str, Any] = {}
        self._scored: list[ChoicePart] = []
        self._scores_sent = 0  # of `_scored`
        repeated = msgspec.to_builtins(msgspec.structs.replace(own, input=None))
        del repeated["input"], repeated["include"]
        repeated["text"] = without_nulls(repeated["text"]) | {
            "format": own.text.format or {"type": "text"}
        }
        self._fields = {
            "id": self.heading["id"],
            "object": "response",
            "created_at": self.heading["created"],
            "model": self.heading["model"],
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **repeated,
            **{name: params.get(name) for name in ("temperature", "top_p")},
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
        }

    def reply(self) -> dict[str, Any]:
        return self._fields | {"output": [*map(self._with_scores, self._items)]}

    def begin(self, usage: Usage) -> Iterator[Event]:
        yield self._event("created", response=self.reply())
        yield self._event("in_progress", response=self.reply())

    def score(self, part: ChoicePart) -> None:
        if part.choice.logprobs is not None:
            self._scored.append(part)

    def open(self, part: Part) -> Iterator[Event]:
        if part is Part.TEXT:
            yield self._add_item("msg", type="message", role="assistant", content=[])
        else:
            yield self._add_item("rs", type="reasoning", summary=[], content=[])
        yield self._of_content("content_part.added", part=_content(part, ""))

    def extend(self, part: Part, text: str) -> Iterator[Event]:
        if part is Part.REASONING:
            yield self._of_content("reasoning_text.delta", delta=text)
            return
        unsent, self._scores_sent = self._scored[self._scores_sent :], len(self._scored)
        yield self._of_content("output_text.delta", delta=text, logprobs=self._logprobs(unsent))

    def close(self, part: Part, text: str) -> Iterator[Event]:
        content = _content(part, text)
        if part is Part.REASONING:
            yield self._of_content("reasoning_text.done", text=text)
        else:
            if self._scores_sent < len(self._scored):
                yield from self.extend(part, "")
            yield self._of_content(
                "output_text.done", text=text, logprobs=self._logprobs(self._scored)
            )
        yield self._of_content("content_part.done", part=content)
        yield self._finish_item(content=[content])

    def tool_call(self, call_id: str, name: str, arguments: str) -> Iterator[Event]:
        yield self._add_item("fc", type="function_call", call_id=call_id, name=name, arguments="")
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._finish_item(arguments=arguments)

    def finish(self, ending: Ending) -> Iterator[Event]:
        usage, status = ending.usage, "incomplete" if ending.is_cut_off else "completed"
        cached, reasoning = usage.prompt_tokens_details, usage.completion_tokens_details
        self._fields |= ending.outputs | {"status": status}
        self._fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": cached.cached_tokens if cached else 0,
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": reasoning or {"reasoning_tokens": 0},
            "total_tokens": usage.total_tokens,
        }
        if ending.is_cut_off:  # The protocol has no reason for a request that was aborted.
            is_long = ending.choice.finish_reason is FinishReason.LENGTH
            self._fields["incomplete_details"] = {
                "reason": "max_output_tokens" if is_long else None
            }
        yield self._event(status, response=self.reply())

    def failed(self, failure: Failure) -> Event:
        error = {"code": "server_error", "message": failure.message}
        return self._event("failed", response=self.reply() | {"status": "failed", "error": error})

    def _logprobs(self, parts: Iterable[ChoicePart]) -> Any:
        """A deferred array, which can be encoded only once."""
        each = (chat.logprobs(part, self.call, self.body) for part in list(parts))
        return array(itertools.chain.from_iterable(each))

    def _with_scores(self, item: dict[str, Any]) -> dict[str, Any]:
        if item["type"] != "message":
            return item
        return item | {"content": [item["content"][0] | {"logprobs": self._logprobs(self._scored)}]}

    def _add_item(self, prefix: str, **fields: Any) -> Event:
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | fields
        return self._event("output_item.added", output_index=len(self._items), item=self._item)

    def _finish_item(self, **fields: Any) -> Event:
        self._items.append(item := self._item | fields | {"status": "completed"})
        index = len(self._items) - 1
        return self._event("output_item.done", output_index=index, item=self._with_scores(item))

    def _of_content(self, kind: str, **fields: Any) -> Event:
        return self._of_item(kind, content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._items), **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields


def _content(part: Part, text: str) -> dict[str, Any]:
    if part is Part.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


ROUTES = [route("POST", "/v1/responses", responses, queued=True)]
