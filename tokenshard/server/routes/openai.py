"""The fields that OpenAI's completions and chat routes share, in requests and in replies."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked, field_types, suggestion, without_ignored_fields
from tokenshard.formats import reply_json
from tokenshard.server.calls import Call
from tokenshard.server.generation import DELTAS, ChoicePart, StreamOptions, client_id

_LARGEST_BIAS = 100


class Body(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that a route reads itself. Any field of `SamplingParams` may stand beside them."""

    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    cache_salt: str | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool = False
    vllm_xargs: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None

    @property
    def format_field(self) -> str | None:
        return "response_format" if _structured_outputs(self.response_format) else None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> tuple[Self, StreamOptions | None, dict[str, Any]]:
        """The body, how to stream, and the sampling parameters, which admission will check."""
        own, params = {}, {}
        known = [*field_types(cls), *field_types(SamplingParams)]
        for name, value in without_ignored_fields(fields, known).items():
            if value is None:  # To OpenAI, a null field is the same as an absent one.
                continue
            if name in field_types(cls):
                own[name] = value
            elif name in field_types(SamplingParams):
                params[name] = value
            else:
                message = f"unknown or unsupported field {name!r}{suggestion(name, known)}"
                raise InvalidRequestError(message, name)
        body = checked(cls, own, "field")
        if body.vllm_xargs is not None:
            put(params, "extra_args", body.vllm_xargs, "vllm_xargs")
        if structured := _structured_outputs(body.response_format):
            put(params, "structured_outputs", structured, "response_format")
        if isinstance(bias := params.get("logit_bias"), dict):
            params["logit_bias"] = {token: _clamped(value) for token, value in bias.items()}
        return body, StreamOptions.parse(body.stream, body.stream_options), params | DELTAS


def put(params: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if params.setdefault(name, value) != value:
        raise InvalidRequestError(f"{alias} and {name} disagree; give one of them", alias)


def heading(call: Call, body: Body, prefix: str, kind: str) -> tuple[dict[str, Any], list[str]]:
    """The fields that begin a reply or each chunk, and the call's id with and without `prefix`."""
    call.check_model(body.model)
    given = client_id(call, body.request_id)
    fields = {"id": prefix + given, "object": kind, "created": int(time.time())}
    return fields | {"model": call.model_name(body.model)}, [given, prefix + given]


def choice_fields(part: ChoicePart, body: Body) -> dict[str, Any]:
    choice = part.choice
    return {
        "index": part.index,
        "finish_reason": choice.finish_reason,
        "stop_reason": choice.stop_reason,
        "seed": choice.seed,
        "token_ids": choice.token_ids if body.return_token_ids else None,
        "weight_versions": choice.weight_versions if body.return_weight_versions else None,
        **reply_json.sampling_fields(choice),
    }


def prompt_fields(part: ChoicePart, body: Body, due: bool) -> dict[str, Any]:
    ids = part.prompt.prompt_token_ids if due and body.return_token_ids else None
    fields = reply_json.prompt_fields(part.prompt if due else None, part.params)
    return {"prompt_token_ids": ids, **fields}


@contextlib.contextmanager
def grammar_from(field: str | None) -> Iterator[None]:
    """Refuse a bad grammar in the name of the field that it was made from."""
    try:
        yield
    except InvalidRequestError as error:
        if field is None or error.param != "structured_outputs":
            raise
        raise InvalidRequestError(str(error).replace(error.param, field, 1), field) from None


def _structured_outputs(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match response_format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_object"} if not (response_format or {}).get("schema"):
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
    message = "response_format must have the type text, json_object, or json_schema with a schema"
    raise InvalidRequestError(f"{message} in json_schema.schema", "response_format")


def _clamped(bias: Any) -> Any:
    """Clamp as vLLM does. Anything but a finite number is left for admission to refuse."""
    if type(bias) is int or (type(bias) is float and math.isfinite(bias)):
        return max(-_LARGEST_BIAS, min(_LARGEST_BIAS, bias))
    return bias
