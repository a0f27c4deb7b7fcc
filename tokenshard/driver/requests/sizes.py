"""The memory that a request's outputs take, as far as is known before it runs."""

from typing import NamedTuple

from tokenshard.api.params import SamplingParams
from tokenshard.protocol.model import Routing
from tokenshard.protocol.records import WORD_BYTES, RowFormat, first_prompt_row


class OutputBytes(NamedTuple):
    scores: int  # the most that logits and scores can take
    masks: int  # what masks and routes are sure to take; the rest is counted as it arrives
    worst_case: int  # of everything, if every choice runs to its end with the widest masks

    @property
    def total(self) -> int:
        return self.scores + self.masks


def output_bytes(
    params: SamplingParams,
    prompt_length: int,
    output: RowFormat,
    prompt: RowFormat | None,
    routing: Routing | None,
) -> OutputBytes:
    assert params.max_tokens is not None
    size = _scores_and_masks(params, prompt_length, output, prompt)
    if routing is None or not params.return_routed_experts:
        return size
    prompt_rows = prompt_length - 1 - (params.routed_experts_prompt_start or 0)
    least, most = (
        params.n * (prompt_rows + tokens) * routing.row_bytes
        for tokens in (fewest_tokens(params, params.max_tokens), params.max_tokens)
    )
    return OutputBytes(size.scores, size.masks + least, size.worst_case + most)


def _scores_and_masks(
    params: SamplingParams, prompt_length: int, output: RowFormat, prompt: RowFormat | None
) -> OutputBytes:
    """Counting every mask at its worst would refuse most rollouts, which are narrow and stop."""
    assert params.max_tokens is not None
    scores = params.n * params.max_tokens * output.score_bytes
    if prompt:
        scores += (prompt_length - 1 - first_prompt_row(params)) * prompt.score_bytes

    width = output.mask_width
    worst_case = scores + params.n * params.max_tokens * width * WORD_BYTES
    if params.trace_sampling_mask:
        words = sum(
            min(width, len(mask)) for mask in params.trace_sampling_mask[: params.max_tokens]
        )
        return OutputBytes(scores, params.n * words * WORD_BYTES, worst_case)
    if params.top_p < 1 or params.min_p > 0:
        width = min(width, 1)  # only the scores will tell how wide these masks are
    return OutputBytes(
        scores, params.n * fewest_tokens(params, params.max_tokens) * width * WORD_BYTES, worst_case
    )


def fewest_tokens(params: SamplingParams, max_tokens: int) -> int:
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids
    if may_stop and not params.trace_decode_token_ids:
        return min(max_tokens, params.min_tokens + 1)
    return max_tokens
