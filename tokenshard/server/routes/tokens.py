"""Text to token ids and back."""

from typing import Any, TypeVar

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.prompts import Prompt, TokenLimit
from tokenshard.api.validation import checked, without_ignored_fields
from tokenshard.formats.piecewise import array
from tokenshard.server.calls import Call, Reply
from tokenshard.server.endpoint import route
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.utils import without_nulls

# Encoding takes hundreds of bytes a token. Decoding holds the GIL, and so stops every other client.
MAX_TOKENS = 2**20

S = TypeVar("S", bound=msgspec.Struct)


class TokenizeBody(Prompt, frozen=True, kw_only=True):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct, frozen=True):
    model: str | None = None
    tokens: list[int] | None = None


async def tokenize(call: Call) -> Reply:
    body = await call.parse(lambda fields: _read(TokenizeBody, fields))
    tokenizer = _tokenizer(call, body.model)
    if body.token_ids is not None or (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give exactly one of prompt and messages", "prompt")
    ids = await call.run_in_thread(token_ids, call, body)
    return Reply.json(
        {
            "count": len(ids),
            "max_model_len": call.engine.model.setup.max_model_len,
            "tokens": ids,
            "token_strs": array(map(tokenizer.piece, ids)) if body.return_token_strs else None,
        }
    )


def token_ids(call: Call, prompt: Prompt) -> list[int]:
    """The prompt's ids, even if they are more than the context holds."""
    limit = max(MAX_TOKENS, call.engine.model.setup.max_model_len)
    render = call.engine.admission.renderer.render
    ids = render(prompt, TokenLimit(limit, "this route's limit of")).token_ids
    if len(ids) > limit:
        message = f"the prompt has {len(ids)} tokens, more than this route's limit of {limit}"
        raise InvalidRequestError(message, "prompt")
    return ids


async def detokenize(call: Call) -> Reply:
    body = await call.parse(lambda fields: _read(DetokenizeBody, fields))
    tokenizer, vocab = _tokenizer(call, body.model), call.engine.model.setup.spec.vocab_size

    def decode() -> str:
        if body.tokens is None:
            raise InvalidRequestError("tokens is missing", "tokens")
        if len(body.tokens) > MAX_TOKENS:
            raise InvalidRequestError(f"tokens has over {MAX_TOKENS:,} ids", "tokens")
        for token in body.tokens:
            if not 0 <= token < vocab:
                message = f"tokens holds id {token}, outside the vocabulary (0 to {vocab - 1})"
                raise InvalidRequestError(message, "tokens")
        return tokenizer.decode(body.tokens)

    return Reply.json({"prompt": await call.read_body(decode)})


async def tokenizer_info(call: Call) -> Reply:
    return Reply.json(await call.run_in_thread(_tokenizer(call, None).settings))


def _read(body: type[S], fields: dict[str, Any]) -> S:
    given = without_nulls(fields)
    return checked(body, without_ignored_fields(given, body.__struct_fields__), "field")


def _tokenizer(call: Call, model: str | None) -> Tokenizer:
    call.check_model(model)
    if call.engine.model.tokenizer is None:
        raise InvalidRequestError("this checkpoint has no tokenizer")
    return call.engine.model.tokenizer


ROUTES = [
    route("POST", "/tokenize", tokenize, queued=True),
    route("POST", "/detokenize", detokenize, queued=True),
]
INFO_ROUTE = route("GET", "/tokenizer_info", tokenizer_info)
