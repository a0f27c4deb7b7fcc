"""OpenAI's chat completions."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import CountOrAll
from tokenshard.api.prompts import Prompt
from tokenshard.driver.defaults import Defaults, sampling_defaults
from tokenshard.driver.requests.request import Request
from tokenshard.formats import reply_json
from tokenshard.formats.piecewise import array
from tokenshard.formats.replies import Usage
from tokenshard.server.agents import MessageReader
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.generation import (
    ChoicePart,
    Generation,
    ReplyEncoding,
    ReplyFormat,
    StreamOptions,
    client_id,
    respond,
)
from tokenshard.server.reasoning_tokens import ReasoningCounter
from tokenshard.server.routes import openai
from tokenshard.text.messages import read_message
from tokenshard.text.tools.choice import ToolChoice, chosen_form
from tokenshard.text.tools.definitions import read_tools
from tokenshard.text.tools.formats import reasoning_format, uses_variable
from tokenshard.text.tools.parser import ReplyForm
from tokenshard.utils import without_nulls

THINKING_SWITCHES = "enable_thinking", "thinking"  # Templates have one of these variables.


class ChatBody(openai.Body, frozen=True, kw_only=True):
    messages: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: CountOrAll = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    include_reasoning: bool = True
    echo: bool = False


Parsed = tuple[ChatBody, StreamOptions | None, dict[str, Any]]  # as `ChatBody.parse` gives it


class Turn:
    """The reply to a chat. `admit` renders the prompt, which decides how the reply is parsed."""

    def __init__(self, call: Call, body: ChatBody) -> None:
        self._engine, self._body, self._names = call.engine, body, call.server.token_names
        tools = read_tools(body.tools or ())
        self.tool_choice = ToolChoice.read(body.tool_choice, tools, body.parallel_tool_calls)
        self._form = ReplyForm()
        self._readers: dict[int, MessageReader] = {}
        self._counters: dict[int, ReasoningCounter] = {}

    def prompt(self) -> Prompt:
        body = self._body
        if (tokenizer := self._engine.model.tokenizer) is None:
            raise InvalidRequestError("this checkpoint has no tokenizer; send token ids", "prompt")
        fields = {
            name: getattr(body, name) for name in Prompt.__struct_fields__ if hasattr(body, name)
        }
        fields["chat_template_kwargs"] = _template_kwargs(body, tokenizer.chat_template(body.tools))
        return Prompt(**fields)

    def admit(self, params: dict[str, Any]) -> Request:
        body, admission = self._body, self._engine.admission
        prompt = admission.render(self.prompt(), will_truncate="truncate_prompt_tokens" in params)
        allows_auto = self._engine.config.enable_auto_tool_choice
        self._form = chosen_form(prompt.reply_form, self.tool_choice, allows_auto)

        source = body.format_field if params.get("structured_outputs") else "tools"
        with openai.grammar_from(source):
            return admission.admit(
                dataclasses.replace(prompt, reply_form=self._form),
                params,
                defaults=Defaults.CHAT,
                streamed=body.stream,
                tool_choice=self.tool_choice,
                model=body.model,
            )

    def read(self, part: ChoicePart) -> tuple[dict[str, Any], str | None]:
        """A choice's message or delta, and its finish reason. Call this once for each part."""
        message: dict[str, Any] = {"content": part.choice.text}
        reason: str | None = part.choice.finish_reason
        if self._form.markers:
            if part.opens_choice:
                options = self._body.include_reasoning, self._engine.model.eos_token_ids
                self._readers[part.index] = MessageReader(self._form, self.tool_choice, *options)
            reader = self._readers[part.index]
            message = reader.read(part.choice, self._body.stream)
            reason = reader.finish_reason(part.choice)
        if not part.opens_choice:
            return message, reason
        if echo := self._echo():
            message["content"] = echo + (message["content"] or "")
        return {"role": "assistant"} | message, reason

    def count_reasoning(self, part: ChoicePart) -> int | None:
        if not self._form.reasoning:
            return None
        if part.opens_choice:
            self._counters[part.index] = ReasoningCounter(self._form)
        tokens = map(self._names.token, part.choice.token_ids)
        return self._counters[part.index].add(token.data for token in tokens)

    def _echo(self) -> str:
        """As in vLLM, only a last message that is the assistant's is repeated."""
        match self._body.messages:
            case [*_, {"role": "assistant"} as last] if self._body.echo:
                return read_message(last, "the last message")["content"]
        return ""


async def chat(call: Call) -> Reply | Stream:
    return await respond(call, *await read_call(call))


async def read_call(call: Call) -> Generation:
    body, stream, given = await call.parse(ChatBody.parse)
    kind = "chat.completion.chunk" if stream else "chat.completion"
    heading, names = openai.heading(call, body, "chatcmpl-", kind)
    params, turn = await prepare(call, body, given)

    def choice(part: ChoicePart) -> dict[str, Any]:
        message, reason = turn.read(part)
        is_scored = part.choice.logprobs is not None
        return openai.choice_fields(part, body) | {
            "logprobs": {"content": array(logprobs(part, call, body))} if is_scored else None,
            "delta" if stream else "message": message,
            "finish_reason": reason,
        }

    def document(parts: list[ChoicePart], usage: Usage | None) -> dict[str, Any]:
        choices = array(map(choice, parts))
        fields = openai.prompt_fields(parts[0], body, parts[0].opens_prompt) if parts else {}
        return heading | {"choices": choices, "usage": usage} | fields

    # The openai package's stream helper takes choices to begin in the order of their indices, and
    # counts twice any logprobs in a choice's first chunk. So those chunks hold only the role.
    reply_format = ReplyFormat(
        names,
        document,
        stream,
        ReplyEncoding(),
        announces_choices=True,
        count_reasoning=turn.count_reasoning,
    )
    return Generation([params], turn.admit, reply_format)


async def render(call: Call) -> Reply:
    """The body for the generate route that draws the same tokens as this chat would."""
    body, _, given = await call.parse(ChatBody.parse)
    call.check_model(body.model)
    params, turn = await prepare(call, body, given)
    request = await call.run_in_thread(turn.admit, params)
    # The two routes have different defaults for `max_tokens`, and a seed is drawn for each run.
    # A `max_tokens` beyond the cache would be refused, whereas the chat may stop in time.
    max_tokens = None if request.choice_settings.cache_error else request.params.max_tokens
    own = {"max_tokens": max_tokens, "seed": params.get("seed"), "output_kind": None}
    # The generate route would put the operator's defaults in place of values that are left out.
    spelt_out = sampling_defaults(call.engine.model.given_generation_config)
    own |= {name: getattr(request.params, name) for name in spelt_out}
    settled = msgspec.to_builtins(request.params, str_keys=True) | own
    return Reply.json(
        {
            "request_id": client_id(call, body.request_id),
            "model": call.model_name(body.model),
            "token_ids": request.prompt,
            "features": None,
            "sampling_params": without_nulls(settled),
            "cache_salt": body.cache_salt,
            "stream": body.stream,
            "stream_options": body.stream_options,
        }
    )


async def prepare(call: Call, body: ChatBody, given: dict[str, Any]) -> tuple[dict[str, Any], Turn]:
    if body.messages is None:
        raise InvalidRequestError("messages is missing", "messages")
    params, turn = _params(body, given), await call.read_body(Turn, call, body)
    if params.get("structured_outputs") or turn.tool_choice.enforced:
        call.expect_grammar()
    return params, turn


def _template_kwargs(body: ChatBody, template: str) -> dict[str, Any] | None:
    """The request's own variables, over those that its `reasoning_effort` stands for."""
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    switches = dict.fromkeys(THINKING_SWITCHES, effort != "none")
    variables = {
        name: value
        for name, value in (switches | {"reasoning_effort": effort}).items()
        if uses_variable(template, name)
    }
    thinks_by_default = reasoning_format(template, None) is not None
    wants_thinking = effort != "none"
    if not variables and wants_thinking != thinks_by_default:
        message = f"reasoning_effort={effort!r}: this checkpoint's chat template has no such switch"
        raise InvalidRequestError(message, "reasoning_effort")
    return variables | (body.chat_template_kwargs or {})


def _params(body: ChatBody, given: dict[str, Any]) -> dict[str, Any]:
    if body.max_completion_tokens:
        openai.put(given, "max_tokens", body.max_completion_tokens, "max_completion_tokens")
    if body.logprobs:
        given["logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs", "top_logprobs")
    return given


def logprobs(part: ChoicePart, call: Call, body: ChatBody) -> Iterator[dict[str, Any]]:
    """An entry for each token of a part that has scores."""
    names = call.server.token_names

    def scored(item: dict[str, Any]) -> dict[str, Any]:
        return {
            "token": names.name(item["token_id"], body.return_tokens_as_token_ids),
            "logprob": item["logprob"],
            "bytes": list(names.token(item["token_id"]).data),
        }

    assert part.choice.logprobs is not None
    entries = reply_json.entries(part.choice.logprobs)
    if part.params.logprob_token_ids:
        entries = map(reply_json.with_itself_listed, entries)
    return (scored(e) | {"top_logprobs": [*map(scored, e["top_logprobs"])]} for e in entries)


ROUTES = [
    route("POST", "/v1/chat/completions", chat, queued=True),
    route("POST", "/v1/chat/completions/render", render, queued=True),
]
