"""The generate request: a line of an input file, or an HTTP body."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenshard.schema.errors import InvalidRequestError
from tokenshard.schema.fields import checked
from tokenshard.schema.params import SamplingParams
from tokenshard.schema.prompts import Prompt, with_our_names


class GenerateRequest(Prompt, frozen=True, kw_only=True):
    request_id: str | None = None
    model: str | None = None
    sampling_params: dict[str, Any] | None = None  # checked at admission
    return_token_ids: bool = False  # of the prompt
    stream: bool = False
    stream_options: dict[str, bool] | None = None
    priority: int = 0
    output_mode: str = "tokens"

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> "GenerateRequest":
        for name in SamplingParams.__struct_fields__:
            if name in body:
                raise InvalidRequestError(f"{name!r} belongs in sampling_params", name)
        request = checked(cls, with_our_names(body), "field")
        if request.priority:
            raise InvalidRequestError(
                "priority is not supported: requests run in order", "priority"
            )
        if request.output_mode != "tokens":
            message = "output_mode must be 'tokens'; replies hold the text as well"
            raise InvalidRequestError(message, "output_mode")
        return request

    def as_prompt(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Prompt.__struct_fields__}


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        try:
            body = msgspec.json.decode(data)
        except msgspec.DecodeError:
            # Python's own reader takes NaN, so that the field which holds it can be named later.
            body = json.loads(data.decode())
            json.dumps(body, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise InvalidRequestError(f"not valid UTF-8: {error.reason}") from error  # type: ignore[attr-defined]
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"not valid JSON: {error.msg} at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequestError("a request must be a JSON object")
    return body
