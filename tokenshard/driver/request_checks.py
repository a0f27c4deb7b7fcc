"""Refuses a prompt or parameters that do not fit the model, so that none can upset a worker."""

from collections.abc import Iterable, Set

from tokenshard.api.errors import ContextLengthError, InvalidRequestError, reading
from tokenshard.api.params import SamplingParams
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.setup import WorkerSetup


def check_prompt(tokens: list[int], only_scores: bool, setup: WorkerSetup) -> None:
    if not tokens:
        raise InvalidRequestError("the prompt is empty", "prompt")
    needs_room = not only_scores or len(tokens) == 1  # A lone token has no position to score.
    if len(tokens) + needs_room > setup.max_sequence_len:
        limit = setup.max_model_len
        fault = "is more than" if len(tokens) > limit else "leaves no room for output within"
        cause = f"the prompt has {len(tokens)} tokens, which {fault} max_model_len {limit}"
        raise ContextLengthError.describe(limit, cause)
    _check_range("token_ids", tokens, setup.spec.vocab_size)


def check_params(params: SamplingParams, prompt_length: int, setup: WorkerSetup) -> None:
    """Takes parameters whose defaults are settled."""
    _check_ids(params, setup.spec.vocab_size)
    _check_scores(params, prompt_length, setup)
    _check_trace(params)
    _check_routed_experts(params, prompt_length, setup)


def check_drawable(settings: SequenceSettings, undrawable_ids: Set[int]) -> None:
    params = settings.params
    if not params.allowed_token_ids or settings.processors or settings.custom_sampler:
        return
    left = set(params.allowed_token_ids) - undrawable_ids
    left.difference_update(word[0] for word in settings.bad_word_ids if len(word) == 1)
    left.difference_update(settings.end_ids if params.min_tokens else ())
    if not left:
        raise InvalidRequestError(
            "no token can be drawn: every one of allowed_token_ids is a bad word, is held back "
            "by min_tokens, or is unknown to the tokenizer",
            "allowed_token_ids",
        )


def _check_ids(params: SamplingParams, vocab: int) -> None:
    lists = "logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"
    for name in (*lists, "trace_decode_token_ids"):
        _check_range(name, getattr(params, name) or (), vocab)
    for mask in params.trace_sampling_mask or ():
        _check_range("trace_sampling_mask", mask, vocab)
    for row in params.prompt_logprob_token_ids or ():
        _check_range("prompt_logprob_token_ids", (token for token in row if token != -1), vocab)


def _check_range(name: str, ids: Iterable[int], vocab: int) -> None:
    for token in ids:
        if not 0 <= token < vocab:
            with reading(name):  # Python refuses to print a huge integer.
                held = f"{name} holds id {token}"
            message = f"{held}, outside the vocabulary (0 to {vocab - 1})"
            raise InvalidRequestError(message, name)


def _check_scores(params: SamplingParams, prompt_length: int, setup: WorkerSetup) -> None:
    given = params.prompt_logprob_token_ids
    counts = {
        "logprobs": params.logprobs,
        "prompt_logprobs": params.prompt_logprobs,
        "logprob_token_ids": len(params.logprob_token_ids or ()),
        "prompt_logprob_token_ids": max(map(len, given or ()), default=0),
    }
    limit = setup.config.max_logprobs
    for name, count in counts.items():
        wanted = setup.spec.vocab_size if count == -1 else count or 0
        if 0 <= limit < wanted:
            message = f"{name} asks for {wanted} scores a token, but max_logprobs is {limit}"
            raise InvalidRequestError(message, name)

    start = params.prompt_logprob_start or 0
    if start and params.prompt_logprobs is None and given is None:
        message = "prompt_logprob_start needs prompt_logprobs or prompt_logprob_token_ids"
        raise InvalidRequestError(message, "prompt_logprob_start")
    rows = prompt_length - 1 - start
    if start and rows < 1:
        message = f"prompt_logprob_start={start} leaves none of {prompt_length} tokens to score"
        raise InvalidRequestError(message, "prompt_logprob_start")
    if given is None:
        return
    if len(given) != rows or (given and not any(given)):
        message = f"prompt_logprob_token_ids needs {rows} rows, and an id in one of them"
        raise InvalidRequestError(message, "prompt_logprob_token_ids")


def _check_trace(params: SamplingParams) -> None:
    trace, masks = params.trace_decode_token_ids or [], params.trace_sampling_mask
    if masks is None:
        return
    if not trace or len(masks) != len(trace):
        raise InvalidRequestError(
            f"trace_sampling_mask has {len(masks)} masks for the {len(trace)} tokens of "
            "trace_decode_token_ids",
            "trace_sampling_mask",
        )
    for index, (token, mask) in enumerate(zip(trace, masks, strict=True)):
        if token not in mask:
            message = f"traced token {token} is outside its mask, trace_sampling_mask[{index}]"
            raise InvalidRequestError(message, "trace_sampling_mask")


def _check_routed_experts(params: SamplingParams, prompt_length: int, setup: WorkerSetup) -> None:
    start, spec = params.routed_experts_prompt_start or 0, setup.spec
    name = "routed_experts_prompt_start" if start else "return_routed_experts"
    if (start or params.return_routed_experts) and spec.routing is None:
        raise InvalidRequestError(f"{name}: this {spec.family} model has no experts", name)
    if params.return_routed_experts and not setup.config.enable_return_routed_experts:
        message = "return_routed_experts needs an engine with enable_return_routed_experts"
        raise InvalidRequestError(message, "return_routed_experts")
    if start and not params.return_routed_experts:
        raise InvalidRequestError(f"{name} needs return_routed_experts", name)
    if start > prompt_length:
        raise InvalidRequestError(f"{name}={start} is past the {prompt_length} prompt tokens", name)
