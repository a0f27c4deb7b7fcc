"""Checks a request once, for every front. Nothing that passes can upset a worker."""

import random
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tokenshard.api import codec
from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import RequestOutputKind, SamplingParams
from tokenshard.api.prompts import PromptLike
from tokenshard.api.validation import checked, is_empty, without_ignored_fields
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup import overrides
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.records import Source, score_source
from tokenshard.sampling.extensions import Extensions, describe
from tokenshard.text import rendering
from tokenshard.text.grammars import GrammarChecker

ParamsLike = SamplingParams | Mapping[str, Any]

# These ask for nothing when they are empty. An empty `allowed_token_ids` or trace is a mistake.
_IGNORED_IF_EMPTY = "stop", "logit_bias", "logprob_token_ids", "structured_outputs"
_LONGEST_TO_TRUNCATE = 2**19  # tokens; encoding takes hundreds of bytes for each


class Admission:
    def __init__(self, model: ServedModel, cache_tokens: int) -> None:
        self._model, self._config = model, model.setup.config
        self._vocab, self._max_length = model.setup.spec.vocab_size, model.setup.max_model_len
        self._cache_tokens = cache_tokens
        self._undrawable = frozenset(model.setup.undrawable_ids)
        self._extensions = Extensions(self._config)
        self.grammars = GrammarChecker(model)
        self._max_tokens_cap = overrides.max_tokens_cap(self._config, model.generation_config)
        seed = self._config.seed
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)

    def admit(
        self,
        prompt: PromptLike,
        params: ParamsLike | None,
        request_id: str | None = None,
        *,
        defaults: Defaults = Defaults.DRIVER,
        streamed: bool = True,
        only_scores: bool = False,
        shown_tokens: Collection[int] = (),
    ) -> Request:
        """The request, ready to submit, or an InvalidRequestError that says what is wrong.

        A request that is not `streamed` is read only at its end, so its tokens may come in bulk.
        If the caller `only_scores` the prompt, it may fill the context, and then gets no token.
        The special tokens in `shown_tokens` stay in the text, for a caller that parses it.
        """
        if not isinstance(request_id, str | None):
            raise InvalidRequestError("request_id must be a string", "request_id")
        request_id = uuid.uuid4().hex if request_id is None else request_id
        params = _read_params(params, defaults.read(self._model.generation_config))
        self._model.setup.check_decodable(params)
        limit, setting = self._max_length, "max_model_len"
        if params.truncate_prompt_tokens is not None:
            limit, setting = max(limit, _LONGEST_TO_TRUNCATE), "the limit for truncating of"
        parsed = rendering.parse(prompt, limit, setting)
        text, tokens = rendering.tokenize(
            parsed, self._model.tokenizer, limit, setting, self._config.tool_call_parser
        )
        if (kept := self._tokens_to_keep(params, only_scores)) and kept < len(tokens):
            text, tokens = None, tokens[-kept:]

        self._check_prompt(tokens, only_scores)
        params = self._with_defaults(params, len(tokens))
        self._check_ids(params)
        self._check_scores(params, len(tokens))
        self._check_trace(params)
        self._check_routes(params, len(tokens))
        settings = SequenceSettings(
            params=_as_workers_see(params),
            prompt_length=len(tokens),
            end_ids=sorted({*self._model.eos_token_ids, *(params.stop_token_ids or ())}),
            bad_word_ids=self._spell(params.bad_words or ()),
            processors=[i for i, p in enumerate(self._extensions.processors) if _uses(p, params)],
            custom_sampler=self._uses_sampler(params),
            grammar=self.grammars.grammar_of(params),
        )
        self._check_drawable(settings)
        return Request(
            request_id,
            text,
            tokens,
            parsed.cache_salt,
            settings,
            self._model,
            shown_tokens,
            streamed=streamed and params.output_kind is not RequestOutputKind.FINAL_ONLY,
        )

    def admit_all(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        params: ParamsLike | Sequence[ParamsLike] | None,
    ) -> list[Request]:
        """Unstreamed requests, with one set of parameters for all prompts or one each."""
        listed: list[Any] = [prompts] if rendering.is_single(prompts) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each) != len(listed):
            raise InvalidRequestError(f"got {len(listed)} prompts but {len(each)} sampling_params")
        requests = []
        for index, (prompt, own_params) in enumerate(zip(listed, each, strict=True)):
            try:
                requests.append(self.admit(prompt, own_params, streamed=False))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}", error.param) from None
        return requests

    def _tokens_to_keep(self, params: SamplingParams, only_scores: bool) -> int | None:
        if (count := params.truncate_prompt_tokens) == 0:
            message = "truncate_prompt_tokens=0 would leave no prompt"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        if count != -1:
            return count
        if (room := self._max_length - (0 if only_scores else params.max_tokens or 1)) < 1:
            message = "truncate_prompt_tokens=-1: max_tokens leaves no room for a prompt"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        return room

    def draw_seed(self) -> int:
        """JavaScript reads integers of up to 53 bits exactly, and a choice adds its index."""
        return self._seeds.getrandbits(52)

    def _check_prompt(self, tokens: list[int], only_scores: bool) -> None:
        if not tokens:
            raise InvalidRequestError("the prompt is empty", "prompt")
        needs_room = not only_scores or len(tokens) == 1  # one token has no row to score
        if len(tokens) + needs_room > self._max_length:
            raise InvalidRequestError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for output within "
                f"max_model_len {self._max_length}",
                "prompt",
            )
        self._check_range("token_ids", tokens)

    def _with_defaults(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """Settle everything that a request may leave open, so that later code need not ask."""
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            message = f"min_tokens={params.min_tokens} exceeds max_tokens={params.max_tokens}"
            raise InvalidRequestError(message, "min_tokens")
        if params.stop and not (params.detokenize and self._model.tokenizer):
            raise InvalidRequestError("stop strings need detokenize and a tokenizer", "stop")
        room = min(self._max_length - prompt_length, self._max_tokens_cap or self._max_length)
        if params.max_tokens is None:
            room = min(room, max(1, self._cache_tokens + 1 - prompt_length))
        max_tokens = min(
            room, params.max_tokens or room, len(params.trace_decode_token_ids or ()) or room
        )
        if prompt_length + max_tokens - 1 > self._cache_tokens:
            raise InvalidRequestError(
                f"{prompt_length} prompt tokens and {max_tokens} more do not fit the KV cache of "
                f"{self._cache_tokens} tokens; lower max_tokens or raise num_kv_blocks",
                "max_tokens",
            )
        if not room:  # the request will end with its prompt's last score, so it must ask for them
            params = msgspec.structs.replace(params, prompt_logprobs=params.prompt_logprobs or 0)
        mask, routes = params.return_sampling_mask, params.return_routed_experts
        routes = self._config.enable_return_routed_experts if routes is None else routes
        return msgspec.structs.replace(
            params,
            seed=self.draw_seed() if params.seed in (None, -1) else params.seed,
            top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
            max_tokens=max(1, max_tokens),
            stop=[params.stop] if isinstance(params.stop, str) else params.stop,
            logprobs_mode=params.logprobs_mode or self._config.logprobs_mode,
            return_sampling_mask=self._config.return_sampling_mask if mask is None else mask,
            return_routed_experts=routes,
        )

    def _check_ids(self, params: SamplingParams) -> None:
        lists = "logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"
        for name in (*lists, "trace_decode_token_ids"):
            self._check_range(name, getattr(params, name) or ())
        for mask in params.trace_sampling_mask or ():
            self._check_range("trace_sampling_mask", mask)
        for row in params.prompt_logprob_token_ids or ():
            self._check_range("prompt_logprob_token_ids", (token for token in row if token != -1))

    def _check_range(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab:
                with rendering.reading(name):  # Python refuses to print a huge integer
                    held = f"{name} holds id {token}"
                message = f"{held}, outside the vocabulary (0 to {self._vocab - 1})"
                raise InvalidRequestError(message, name)

    def _check_scores(self, params: SamplingParams, prompt_length: int) -> None:
        given = params.prompt_logprob_token_ids
        counts = {
            "logprobs": params.logprobs,
            "prompt_logprobs": params.prompt_logprobs,
            "logprob_token_ids": len(params.logprob_token_ids or ()),
            "prompt_logprob_token_ids": len(given[0]) if given else 0,
        }
        limit = self._config.max_logprobs
        for name, count in counts.items():
            wanted = self._vocab if count == -1 else count or 0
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
        if given is not None and (
            len(given) != rows or any(not 0 < len(r) == len(given[0]) for r in given)
        ):
            message = f"prompt_logprob_token_ids needs {rows} rows of one length, padded with -1"
            raise InvalidRequestError(message, "prompt_logprob_token_ids")

    def _check_trace(self, params: SamplingParams) -> None:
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

    def _check_routes(self, params: SamplingParams, prompt_length: int) -> None:
        start, spec = params.routed_experts_prompt_start or 0, self._model.setup.spec
        name = "routed_experts_prompt_start" if start else "return_routed_experts"
        if (start or params.return_routed_experts) and spec.routing is None:
            raise InvalidRequestError(f"{name}: this {spec.family} model has no experts", name)
        if params.return_routed_experts and not self._config.enable_return_routed_experts:
            message = "return_routed_experts needs an engine with enable_return_routed_experts"
            raise InvalidRequestError(message, "return_routed_experts")
        if start and not params.return_routed_experts:
            raise InvalidRequestError(f"{name} needs return_routed_experts", name)
        if start > prompt_length:
            raise InvalidRequestError(
                f"{name}={start} is past the {prompt_length} prompt tokens", name
            )

    def _spell(self, words: Iterable[str]) -> list[list[int]]:
        spellings: set[tuple[int, ...]] = set()
        for word in dict.fromkeys(words):
            if (tokenizer := self._model.tokenizer) is None:
                raise InvalidRequestError("bad_words needs a tokenizer", "bad_words")
            if tokenizer.is_far_longer(word, self._max_length):
                continue  # no output is long enough to hold it
            bare = word.lstrip()
            for text in (bare, " " + bare) if bare else (word,):
                spellings |= tokenizer.encodings(text)
        # A word with an id that the head lacks can never be output.
        return sorted(list(ids) for ids in spellings if ids and max(ids) < self._vocab)

    def _uses_sampler(self, params: SamplingParams) -> bool:
        sampler = self._extensions.sampler
        if sampler is None or not _uses(sampler, params):
            return False
        source = score_source(params, custom_sampler=True)
        needs_distribution = {
            "return_sampling_mask": params.return_sampling_mask,
            "trace_sampling_mask": params.trace_sampling_mask,
            "logprobs_mode": source is not Source.RAW,
        }
        for name, wanted in needs_distribution.items():
            if wanted and self._extensions.picks_token:
                raise InvalidRequestError(
                    f"{name}: the sampler {type(sampler).__name__} picks the token itself, so "
                    "there is no sampling mask and there are no processed scores",
                    name,
                )
        return True

    def _check_drawable(self, settings: SequenceSettings) -> None:
        params = settings.params
        if not params.allowed_token_ids or settings.processors or settings.custom_sampler:
            return
        left = set(params.allowed_token_ids) - self._undrawable
        left.difference_update(word[0] for word in settings.bad_word_ids if len(word) == 1)
        left.difference_update(settings.end_ids if params.min_tokens else ())
        if not left:
            raise InvalidRequestError(
                "no token can be drawn: every one of allowed_token_ids is a bad word, is held back "
                "by min_tokens, or is unknown to the tokenizer",
                "allowed_token_ids",
            )


def _read_params(params: ParamsLike | None, defaults: Mapping[str, Any]) -> SamplingParams:
    params = {} if params is None else params
    values = msgspec.structs.asdict(params) if isinstance(params, SamplingParams) else params
    if not isinstance(values, Mapping):
        raise InvalidRequestError(f"expected SamplingParams, got {type(params).__name__}")
    with rendering.reading("sampling_params"):
        values = without_ignored_fields({**defaults, **values}, SamplingParams.__struct_fields__)
        values |= {name: None for name in _IGNORED_IF_EMPTY if is_empty(values.get(name))}
        return checked(SamplingParams, values, "sampling parameter")


def _uses(extension: Any, params: SamplingParams) -> bool:
    try:
        if hasattr(extension, "applies_to") and not extension.applies_to(params):
            return False
        if hasattr(extension, "validate_params"):
            extension.validate_params(params)
    except Exception as error:
        raise InvalidRequestError(describe(extension, error), "extra_args") from error
    return True


def _as_workers_see(params: SamplingParams) -> SamplingParams:
    """A copy that has been encoded and decoded, which proves that the workers can get it."""
    try:
        return codec.decode(codec.encode(params), SamplingParams)
    except (NotImplementedError, ValueError, OverflowError, RecursionError) as error:
        message = f"the sampling parameters cannot be sent to the workers: {error}"
        raise InvalidRequestError(message) from error
