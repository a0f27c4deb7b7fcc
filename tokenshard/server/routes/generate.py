"""Tokens in, tokens out: the generate request and reply, as in files."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import RequestOutput
from tokenshard.driver.defaults import Defaults
from tokenshard.formats import replies, reply_json
from tokenshard.formats.piecewise import Piece, framed, msgpack_pieces, raw_array
from tokenshard.formats.replies import Failure, GenerateReply, Usage
from tokenshard.formats.requests import GenerateRequest
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.generation import (
    DELTAS,
    ChoicePart,
    ReplyEncoding,
    ReplyFormat,
    StreamOptions,
    client_id,
    respond,
)

_MSGPACK_TYPES = {"application/msgpack", "application/x-msgpack", "application/vnd.msgpack"}


Overrides = Callable[[ChoicePart], dict[str, Any]]  # gives fields for a choice of a JSON reply


class _MessagePack(ReplyEncoding):
    """A stream is framed as a .msgpack file is, and ends with the HTTP body."""

    media_type = stream_media_type = "application/msgpack"
    end = ()

    def __init__(self, request_id: str) -> None:
        self._request_id = request_id

    def whole(self, document: Any) -> Iterable[Piece]:
        return msgpack_pieces(document)

    def message(self, document: Any) -> Iterable[Piece]:
        return framed(msgpack_pieces(document))

    def failure(self, failure: Failure) -> Iterable[Piece]:
        return self.message(replies.failed_reply(self._request_id, failure))


async def generate(call: Call) -> Reply | Stream:
    body = await call.parse(functools.partial(parse, call))
    wants_raw = call.server.config.return_raw_routed_experts
    return await answer(call, body, _raw_routed_experts if wants_raw else lambda part: {})


async def answer(call: Call, body: GenerateRequest, overrides: Overrides) -> Reply | Stream:
    call.check_model(body.model)
    if (body.sampling_params or {}).get("structured_outputs") or body.tools:
        call.expect_grammar()
    request_id, raw = client_id(call, body.request_id), _accepts_msgpack(call)
    as_json = functools.partial(_json, call.server.config.return_tokens_as_token_ids, overrides)
    reply_format = ReplyFormat(
        names=[request_id],
        document=functools.partial(_reply if raw else as_json, request_id, body.return_token_ids),
        stream=await call.read_body(StreamOptions.parse, body.stream, body.stream_options),
        encoding=_MessagePack(request_id) if raw else ReplyEncoding(),
    )
    admit = functools.partial(
        call.engine.admission.admit,
        params=body.sampling_params,
        defaults=Defaults.GENERATE,
        streamed=body.stream,
        model=body.model,
    )
    return await respond(call, [body], admit, reply_format)


def parse(call: Call, fields: dict[str, Any]) -> GenerateRequest:
    body = GenerateRequest.parse(fields)
    params = (body.sampling_params or {}) | DELTAS
    # prime-rl puts its options for the chat route among the sampling parameters.
    echo = params.pop("return_token_ids", None)
    if not isinstance(echo, bool | None):
        raise InvalidRequestError("return_token_ids must be true or false", "return_token_ids")
    # prime-rl also says in each later turn which experts to leave out, even if none are recorded.
    has_routes = call.engine.config.enable_return_routed_experts
    if not has_routes and params.get("return_routed_experts") is None:
        params.pop("routed_experts_prompt_start", None)
    return msgspec.structs.replace(
        body, sampling_params=params, return_token_ids=body.return_token_ids or bool(echo)
    )


def _raw_routed_experts(part: ChoicePart) -> dict[str, Any]:
    if (experts := part.choice.routed_experts) is None:
        return {}
    start = {"start": part.params.routed_experts_prompt_start or 0} if part.opens_choice else {}
    return {"routed_experts": raw_array(experts) | start}


def _accepts_msgpack(call: Call) -> bool:
    accepted = call.request.headers.get("accept", "").lower().split(",")
    return any(item.partition(";")[0].strip() in _MSGPACK_TYPES for item in accepted)


def _reply(
    request_id: str, echo: bool, parts: list[ChoicePart], usage: Usage | None
) -> GenerateReply:
    choices = [part.choice for part in parts]
    output = RequestOutput(request_id=request_id, outputs=choices, finished=False)
    if parts and parts[0].opens_prompt:
        output = msgspec.structs.replace(parts[0].prompt, outputs=choices)
    return replies.reply(request_id, output, usage, echo)


def _json(
    names_tokens: bool,
    overrides: Overrides,
    request_id: str,
    echo: bool,
    parts: list[ChoicePart],
    usage: Usage | None,
) -> dict[str, Any]:
    opens_prompt = bool(parts) and parts[0].opens_prompt
    prompt = reply_json.prompt_fields(parts[0].prompt, parts[0].params) if opens_prompt else {}
    reply = _reply(request_id, echo, parts, usage)
    return reply_json.document(reply, prompt, names_tokens, map(overrides, parts))


ROUTES = [route("POST", "/inference/v1/generate", generate, queued=True)]
