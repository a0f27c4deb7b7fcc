"""The generate reply. MessagePack encodes these structs as they are; reply_json.py makes JSON."""

from typing import Self

import msgspec
import numpy as np

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import CompletionOutput, RequestOutput, SamplingSettings, Scores

# Version 1, which `decode` still reads, padded each token's mask to the widest possible one.
FORMAT_VERSION = 2


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class CompletionTokensDetails(msgspec.Struct):
    reasoning_tokens: int


class Usage(msgspec.Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None
    completion_tokens_details: CompletionTokensDetails | None = None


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
        """Returns the error of a request that failed while it ran, or None."""
        error = next((choice.error for choice in output.outputs if choice.error), None)
        return cls(f"{prefix}{error}", "InternalServerError", None, 500) if error else None


class GenerateReply(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A request's whole result, one delta of its stream, or its `error`."""

    format_version: int
    request_id: str
    fingerprint: str | None = None  # Only a file's replies have one, for `--resume` to compare.
    error: Failure | None = None
    usage: Usage | None = None
    choices: list[CompletionOutput] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: Scores | None = None
    prompt_token_id_logprobs: np.ndarray | None = None
    prompt_logits: np.ndarray | None = None
    sampling_settings: SamplingSettings | None = None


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
        sampling_settings=output.sampling_settings,
    )
