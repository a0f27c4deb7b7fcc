"""The generate request: a line of an input file, or an HTTP body."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.prompts import Prompt, with_our_names
from tokenshard.api.validation import OTHER_NAMES, checked, whole_numbers, without_ignored_fields


class GenerateRequest(Prompt, frozen=True, kw_only=True):
    request_id: str | None = None
    model: str | None = None
    sampling_params: dict[str, Any] | None = None  # These are checked at admission, not here.
    return_token_ids: bool = False  # Whether the reply repeats the prompt's ids.
    stream: bool = False
    stream_options: dict[str, bool] | None = None
    priority: int = 0  # vLLM has it here, and `parse` moves it among the sampling parameters.
    output_mode: str = "tokens"

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> "GenerateRequest":
        for name in SamplingParams.__struct_fields__:
            if body.get(name) is not None and name not in cls.__struct_fields__:
                raise InvalidRequestError(f"{name!r} belongs in sampling_params", name)
        for name, ours in OTHER_NAMES.items():
            if body.get(name) is not None:
                raise InvalidRequestError(f"{name!r} belongs in sampling_params, as {ours!r}", name)
        fields = without_ignored_fields(with_our_names(body), cls.__struct_fields__)
        fields["request_id"] = as_request_id(body.get("request_id"))
        request = checked(cls, fields, "field")
        if request.priority:
            params = request.sampling_params or {}
            if params.get("priority") not in (None, request.priority):
                raise InvalidRequestError("priority is given twice, and differs", "priority")
            params = params | {"priority": request.priority}
            request = msgspec.structs.replace(request, sampling_params=params)
        if request.output_mode != "tokens":
            message = "output_mode must be 'tokens'; replies hold the text as well"
            raise InvalidRequestError(message, "output_mode")
        return request


def has_input(row: Mapping[str, Any]) -> bool:
    return not row.keys().isdisjoint(("prompt", "token_ids", "messages"))


def as_request_id(value: Any) -> Any:
    """Tables number their rows, so 7 and 7.0 both stand for the id "7"."""
    number = whole_numbers(value) if isinstance(value, float) else value
    return str(number) if type(number) is int else value


def parse_json(data: bytes) -> dict[str, Any]:
    if not isinstance(body := parse_json_value(data), dict):
        found = ", not a JSON array" if isinstance(body, list) else ""
        raise InvalidRequestError(f"a request must be a JSON object{found}")
    return body


def parse_json_value(data: bytes) -> Any:
    """Unlike msgspec, `json` reads NaN and Infinity, so validation can name the field with one."""
    try:
        value = json.loads(data.decode("utf-8-sig"))
        if b"\\ud" in data or b"\\uD" in data:
            msgspec.json.encode(value)  # This refuses a lone surrogate, which no reply could carry.
        return value
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"not valid UTF-8: {error.reason}") from error
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"not valid JSON: {error.msg} at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"not valid JSON: {error}") from error
