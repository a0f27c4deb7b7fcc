"""Results as vLLM's scripts read them, with an object for each score."""

import functools
from collections.abc import Callable

import msgspec
import torch

from tokenshard.api import outputs
from tokenshard.api.params import SamplingParams
from tokenshard.compat.lora import LoRARequest
from tokenshard.formats import reply_json


class Logprob(msgspec.Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str | None


Position = dict[int, Logprob]  # The token that stands there comes first, then its alternatives.


class SamplingMask(outputs.SamplingMask, kw_only=True):
    @functools.cached_property
    def token_ids(self) -> list[list[int]]:  # type: ignore[override]
        """For each token, the ids that it was drawn from."""
        return self.tolist()


class CompletionOutput(outputs.CompletionOutput, kw_only=True):
    logprobs: list[Position] | None = None  # type: ignore[assignment]
    cumulative_logprob: float | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestOutput(outputs.RequestOutput, kw_only=True):
    outputs: list[CompletionOutput]  # type: ignore[assignment]
    prompt_logprobs: list[Position | None] | None = None  # type: ignore[assignment]
    lora_request: LoRARequest | None = None


class PoolingOutput(msgspec.Struct, eq=False):
    data: torch.Tensor  # float32 [labels]

    @property
    def probs(self) -> list[float]:
        return self.data.tolist()

    @property
    def num_classes(self) -> int:
        return len(self.data)


class PoolingRequestOutput(msgspec.Struct, kw_only=True):
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int] | None
    num_cached_tokens: int
    error: str | None  # If there is one, the scores are NaN.
    finished: bool = True


def as_in_vllm(
    result: outputs.RequestOutput,
    params: SamplingParams,
    decode: Callable[[int], str | None],
) -> RequestOutput:
    """`decode` gives a token's text."""
    fields = msgspec.structs.asdict(result)
    fields["outputs"] = [_choice(choice, decode) for choice in result.outputs]
    if result.prompt_logprobs is not None:
        rows = _positions(result.prompt_logprobs, decode)
        fields["prompt_logprobs"] = list(reply_json.by_prompt_position(result, params, rows))
    return RequestOutput(**fields)


def _choice(
    choice: outputs.CompletionOutput, decode: Callable[[int], str | None]
) -> CompletionOutput:
    fields = msgspec.structs.asdict(choice)
    fields["finish_reason"] = choice.finish_reason and choice.finish_reason.value
    if choice.logprobs is not None:
        fields["logprobs"] = _positions(choice.logprobs, decode)
        fields["cumulative_logprob"] = sum(choice.logprobs.logprobs.tolist(), 0.0)
    if choice.sampling_mask is not None:
        fields["sampling_mask"] = SamplingMask(**msgspec.structs.asdict(choice.sampling_mask))
    return CompletionOutput(**fields)


def _positions(scores: outputs.Scores, decode: Callable[[int], str | None]) -> list[Position]:
    own = zip(
        scores.token_ids.tolist(), scores.logprobs.tolist(), scores.ranks.tolist(), strict=True
    )
    tops = zip(scores.top_token_ids, scores.top_logprobs, scores.top_ranks, strict=True)
    positions = []
    for first, columns in zip(own, tops, strict=True):
        entries = first, *zip(*(column.tolist() for column in columns), strict=True)
        positions.append(
            {t: Logprob(value, rank, decode(t)) for t, value, rank in entries if t >= 0}
        )
    return positions
