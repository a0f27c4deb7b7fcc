"""vLLM's /classify and /pooling, for a checkpoint that ends in a score head."""

import base64
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
import torch

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.params import CountOrAll, TruncationSide
from tokenshard.api.prompts import Prompt
from tokenshard.api.validation import checked, without_ignored_fields
from tokenshard.driver import scoring
from tokenshard.driver.requests.request import Request
from tokenshard.formats.piecewise import array
from tokenshard.formats.replies import Usage
from tokenshard.protocol.model import ScoreHead
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.errors import HttpError
from tokenshard.server.generation import (
    ChoicePart,
    Generation,
    ReplyEncoding,
    ReplyFormat,
    client_id,
    respond,
)
from tokenshard.utils import without_nulls


class ClassifyBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    request_id: str | None = None
    input: str | list[Any] | None = None  # Text, token ids, or a list of either.
    messages: list[dict[str, Any]] | None = None
    use_activation: bool = True
    # These are read as the generating routes read them.
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: TruncationSide | None = None
    priority: int | None = None


class PoolingBody(ClassifyBody, frozen=True, kw_only=True):
    task: Literal["classify"] = "classify"  # A score head gives no embeddings.
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


B = TypeVar("B", bound=ClassifyBody)


async def classify(call: Call) -> Reply | Stream:
    return await respond(call, *await read_classify(call))


async def pooling(call: Call) -> Reply | Stream:
    return await respond(call, *await read_pooling(call))


async def read_classify(call: Call) -> Generation:
    def entry(scores: torch.Tensor, head: ScoreHead) -> dict[str, Any]:
        label = head.labels[int(scores.argmax())]
        return {"label": label, "probs": scores.tolist(), "num_classes": len(scores)}

    return await _generation(call, await _body(call, ClassifyBody), "classify-", entry)


async def read_pooling(call: Call) -> Generation:
    body = await _body(call, PoolingBody)

    def entry(scores: torch.Tensor, _: ScoreHead) -> dict[str, Any]:
        if body.encoding_format == "float":
            return {"object": "pooling", "data": scores.tolist()}
        data = base64.b64encode(scores.numpy().astype("<f4").tobytes())
        return {"object": "pooling", "data": data.decode()}

    return await _generation(call, body, "pool-", entry)


async def _body(call: Call, struct: type[B]) -> B:
    known = struct.__struct_fields__
    return await call.parse(
        lambda fields: checked(struct, without_ignored_fields(fields, known), "field")
    )


async def _generation(
    call: Call,
    body: ClassifyBody,
    prefix: str,
    entry: Callable[[torch.Tensor, ScoreHead], dict[str, Any]],
) -> Generation:
    call.check_model(body.model)
    head, given_id = call.engine.admission.score_head(), client_id(call, body.request_id)
    fields = without_nulls(msgspec.structs.asdict(body))
    options = {name: value for name, value in fields.items() if name in Prompt.__struct_fields__}

    def admit(prompt: dict[str, Any]) -> Request:
        return call.engine.admission.admit_to_score(prompt | options, fields, body.model)

    def scored(part: ChoicePart) -> dict[str, Any]:
        scores = scoring.scores(part.choice, head, body.use_activation)
        return {"index": part.index} | entry(scores, head)

    def document(parts: list[ChoicePart], usage: Usage | None) -> dict[str, Any]:
        assert usage is not None
        if any(part.choice.finish_reason is FinishReason.ABORT for part in parts):
            raise HttpError(503, "the request was aborted before it had its scores")
        return {
            "id": prefix + given_id,
            "object": "list",
            "created": int(time.time()),
            "model": call.model_name(body.model),
            "data": array(map(scored, parts)),
            "usage": Usage(
                usage.prompt_tokens, 0, usage.prompt_tokens, usage.prompt_tokens_details
            ),
        }

    reply_format = ReplyFormat([given_id, prefix + given_id], document, None, ReplyEncoding())
    return Generation(await call.read_body(_prompts, body), admit, reply_format)


def _prompts(body: ClassifyBody) -> list[dict[str, Any]]:
    if (body.input is None) == (body.messages is None):
        raise InvalidRequestError("give exactly one of input and messages", "input")
    if body.input is None:
        return [{}]
    has_several = (
        isinstance(body.input, list) and body.input and isinstance(body.input[0], str | list)
    )
    listed = body.input if has_several else [body.input]
    return [{"prompt" if isinstance(each, str) else "token_ids": each} for each in listed]


ROUTES = [
    route("POST", "/classify", classify, queued=True),
    route("POST", "/pooling", pooling, queued=True),
]
