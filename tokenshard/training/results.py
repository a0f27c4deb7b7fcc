"""Reads what a trainer needs from a result, whichever front or file it came by."""

import base64
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenshard.api.outputs import (
    CompletionOutput,
    RequestOutput,
    SamplingSettings,
    Scores,
    WeightVersion,
)
from tokenshard.formats.replies import GenerateReply
from tokenshard.formats.reply_json import MINUS_INFINITY

# A result of `Driver` or `LLM`, or a generate reply as `decode` or `json.loads` gives it.
ResultLike = RequestOutput | GenerateReply | Mapping[str, Any]

_ASK_FOR_IDS = "its reply has no prompt_token_ids; set return_token_ids in the request"


class Completion(NamedTuple):
    """One choice. What its request did not ask for is None."""

    token_ids: list[int]
    logprobs: np.ndarray | None  # float32 [tokens]
    sampling_logprobs: np.ndarray | None  # float32 [tokens]
    mask_sizes: np.ndarray | None  # int32 [tokens]
    mask_ids: np.ndarray | None  # int32: all masks, end to end
    routed_experts: np.ndarray | None
    weight_versions: list[WeightVersion]


class Result(NamedTuple):
    prompt_token_ids: list[int]
    completions: list[Completion]
    sampling_settings: SamplingSettings | None


def read_result(result: ResultLike) -> Result:
    """Raises ValueError for a result that has failed, or that lacks its prompt."""
    if isinstance(result, Mapping):
        return _from_json(result)
    if not isinstance(result, GenerateReply | RequestOutput):
        raise ValueError(f"expected a result or a reply, got a {type(result).__name__}")
    if isinstance(result, GenerateReply):
        choices, error = result.choices or [], result.error.message if result.error else None
        remedy = _ASK_FOR_IDS
    else:
        choices, error = result.outputs, None
        remedy = "it is a delta; use RequestOutput.join"
    error = error or next((choice.error for choice in choices if choice.error), None)
    if error or not result.prompt_token_ids:
        raise _refusal(result.request_id, error or remedy)
    return Result(result.prompt_token_ids, [*map(_completion, choices)], result.sampling_settings)


def _completion(choice: CompletionOutput) -> Completion:
    scores: Any = choice.logprobs
    if isinstance(scores, Scores):
        scores = scores.logprobs
    elif scores is not None:  # `LLM` gives vLLM's dict for each token.
        pairs = zip(scores, choice.token_ids, strict=True)
        scores = np.array([position[token].logprob for position, token in pairs], np.float32)
    mask = choice.sampling_mask
    sizes, ids = (None, None) if mask is None else (mask.sizes, mask.flat_ids)
    return Completion(
        choice.token_ids,
        scores,
        choice.sampling_logprobs,
        sizes,
        ids,
        choice.routed_experts,
        choice.weight_versions or [],
    )


def _from_json(reply: Mapping[str, Any]) -> Result:
    name = reply.get("request_id", reply.get("id"))
    if error := reply.get("error"):
        raise _refusal(name, error["message"])
    if "format_version" not in reply:
        raise _refusal(name, "it is not a reply of the generate route or of `tokenshard generate`")
    if not (prompt := reply.get("prompt_token_ids")):
        raise _refusal(name, _ASK_FOR_IDS)
    settings = reply.get("sampling_settings")
    return Result(
        prompt,
        [*map(_json_completion, reply["choices"])],
        msgspec.convert(settings, SamplingSettings, str_keys=True) if settings else None,
    )


def _json_completion(choice: Mapping[str, Any]) -> Completion:
    scores = sizes = ids = experts = None
    if (logprobs := choice.get("logprobs")) is not None:
        scores = _floats([entry["logprob"] for entry in logprobs["content"]])
    if (masks := choice.get("sampling_mask")) is not None:
        sizes = np.array([len(mask) for mask in masks], np.int32)
        ids = np.array([token for mask in masks for token in mask], np.int32)
    if encoded := choice.get("routed_experts"):
        experts = _array(encoded)
    drawn = None if masks is None else _floats(choice["sampling_logprobs"])
    versions = msgspec.convert(choice.get("weight_versions") or [], list[WeightVersion])
    return Completion(choice["token_ids"], scores, drawn, sizes, ids, experts, versions)


def _array(encoded: str | Mapping[str, Any]) -> np.ndarray:
    """Reads a .npy file, or what a server with `return_raw_routed_experts` gives."""
    if isinstance(encoded, str):
        return np.load(io.BytesIO(base64.b64decode(encoded)))
    flat = np.frombuffer(base64.b64decode(encoded["data"]), encoded["dtype"])
    return flat.reshape(encoded["shape"])


def _floats(values: list[float]) -> np.ndarray:
    array = np.array(values, np.float32)
    return np.where(array == MINUS_INFINITY, np.float32(-np.inf), array)


def _refusal(request_id: object, reason: str) -> ValueError:
    return ValueError(f"request {request_id} cannot be trained on: {reason}")
