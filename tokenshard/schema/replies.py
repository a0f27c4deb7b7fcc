"""The generate reply. As MessagePack it keeps its arrays raw; as JSON it has vLLM's shape."""

import base64
import io
from typing import Any, Self

import msgspec
import numpy as np

from tokenshard.schema.errors import InvalidRequestError
from tokenshard.schema.outputs import CompletionOutput, RequestOutput, Scores

FORMAT_VERSION = 1
MINUS_INFINITY = -9999.0  # JSON has no spelling for it


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Failure(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int

    @classmethod
    def refused(cls, error: InvalidRequestError, prefix: str = "") -> Self:
        message = f"{prefix}{error}".encode(errors="backslashreplace").decode()
        return cls(message, "BadRequestError", error.param, 400)

    @classmethod
    def of(cls, output: RequestOutput, prefix: str = "") -> Self | None:
        """Why a request failed while it ran, if it did."""
        error = next((choice.error for choice in output.outputs if choice.error), None)
        return cls(f"{prefix}{error}", "InternalServerError", None, 500) if error else None


class GenerateReply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A request's result, one delta of it, or its `error`."""

    format_version: int
    request_id: str
    fingerprint: str | None = None  # in a file: of what was asked, for resuming
    error: Failure | None = None
    usage: Usage | None = None
    choices: list[CompletionOutput] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Scores | None = None
    prompt_token_id_logprobs: np.ndarray | None = None
    prompt_logits: np.ndarray | None = None


def failed_reply(request_id: str, failure: Failure) -> GenerateReply:
    return GenerateReply(format_version=FORMAT_VERSION, request_id=request_id, error=failure)


def usage_of(output: RequestOutput) -> Usage:
    prompt = len(output.prompt_token_ids or ())
    completion = sum(len(choice.token_ids) for choice in output.outputs)
    return Usage(prompt, completion, prompt + completion)


def reply(request_id: str, output: RequestOutput, usage: Usage | None, echo: bool) -> GenerateReply:
    return GenerateReply(
        format_version=FORMAT_VERSION,
        request_id=request_id,
        usage=usage,
        choices=output.outputs,
        prompt_token_ids=output.prompt_token_ids if echo else None,
        prompt_logprobs=output.prompt_logprobs,
        prompt_token_id_logprobs=output.prompt_token_id_logprobs,
        prompt_logits=output.prompt_logits,
    )


def to_json(reply: GenerateReply, prompt_length: int) -> bytes:
    if reply.error:
        return msgspec.json.encode(reply)
    fields = msgspec.structs.asdict(reply)
    del fields["error"]
    if reply.fingerprint is None:
        del fields["fingerprint"]
    fields |= {
        "choices": [_choice(choice) for choice in reply.choices or ()],
        "prompt_logprobs": prompt_logprobs(reply.prompt_logprobs, prompt_length),
        "prompt_token_id_logprobs": npy(reply.prompt_token_id_logprobs),
        "prompt_logits": npy(reply.prompt_logits),
    }
    return msgspec.json.encode(fields)


def floats(values: np.ndarray) -> list[Any]:
    return np.where(np.isneginf(values), MINUS_INFINITY, values).tolist()


def npy(array: np.ndarray | None) -> str | None:
    """Base64 of a .npy file."""
    if array is None:
        return None
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getbuffer()).decode()


def entries(scores: Scores) -> list[dict[str, Any]]:
    """Per token, its id, score and rank, with its alternatives under `top_logprobs`."""

    def listed(ids: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> list[dict[str, Any]]:
        rows = zip(ids.tolist(), floats(values), ranks.tolist(), strict=True)
        return [
            {"token_id": i, "logprob": value, "rank": rank} for i, value, rank in rows if i >= 0
        ]

    tops = map(listed, scores.top_token_ids, scores.top_logprobs, scores.top_ranks)
    own = listed(scores.token_ids, scores.logprobs, scores.ranks)
    return [entry | {"top_logprobs": top} for entry, top in zip(own, tops, strict=True)]


def prompt_logprobs(scores: Scores | None, prompt_length: int) -> list[Any] | None:
    """Per prompt position, scores by token id; None where the position is not scored."""
    if scores is None:
        return None
    scored = [
        {
            str(item["token_id"]): {"logprob": item["logprob"], "rank": item["rank"]}
            for item in (entry, *entry["top_logprobs"])
        }
        for entry in entries(scores)
    ]
    return [None] * (prompt_length - len(scored)) + scored


def sampling_fields(choice: CompletionOutput) -> dict[str, Any]:
    """The outputs that vLLM's OpenAI routes lack."""
    mask, drawn = choice.sampling_mask, choice.sampling_logprobs
    return {
        "sampling_mask": None if mask is None else mask.tolist(),
        "sampling_logprobs": None if drawn is None else floats(drawn),
        "sample_logits": npy(choice.sample_logits),
    }


def _choice(choice: CompletionOutput) -> dict[str, Any]:
    fields = msgspec.structs.asdict(choice) | sampling_fields(choice)
    del fields["error"]
    if choice.logprobs is not None:
        fields["logprobs"] = {"content": entries(choice.logprobs)}
    return fields
