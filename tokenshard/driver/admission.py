"""Builds a request for any front: renders its prompt, and settles and checks its parameters."""

import dataclasses
import functools
import random
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tokenshard.api import codec
from tokenshard.api.errors import ContextLengthError, InvalidRequestError, reading
from tokenshard.api.limits import check_sizes
from tokenshard.api.params import RequestOutputKind, SamplingParams, TruncationSide
from tokenshard.api.prompts import Prompt, PromptLike, TokenLimit, is_single
from tokenshard.api.validation import checked, is_empty, without_ignored_fields
from tokenshard.driver import scoring
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.replicas.loras import LoRARegistry
from tokenshard.driver.request_checks import check_drawable, check_params, check_prompt
from tokenshard.driver.requests.request import Request
from tokenshard.driver.requests.sizes import fewest_tokens
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.driver.thinking import thinking_markers
from tokenshard.protocol.model import ScoreHead
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.records import Source, score_source
from tokenshard.sampling.extensions import Extensions, describe
from tokenshard.text.grammars import GrammarChecker
from tokenshard.text.rendering import RenderedPrompt, Renderer
from tokenshard.text.tools.choice import ToolChoice, chosen_form, with_grammar
from tokenshard.text.tools.definitions import read_tools
from tokenshard.text.tools.grammar import special_markers
from tokenshard.text.tools.parser import CONTENT_ONLY, ReplyForm

ParamsLike = SamplingParams | Mapping[str, Any]

# These ask for nothing when they are empty. An empty `allowed_token_ids` or trace is a mistake.
_IGNORED_IF_EMPTY = "stop", "logit_bias", "logprob_token_ids", "structured_outputs"
_LONGEST_TO_TRUNCATE = 2**19  # In tokens. Encoding takes hundreds of bytes for each.


class Admission:
    """Any thread may admit requests. `cache_tokens` is the most that one sequence can hold."""

    def __init__(
        self, model: ServedModel, cache_tokens: int, loras: LoRARegistry | None = None
    ) -> None:
        self._loras = loras or LoRARegistry(is_enabled=False)
        self._model, self._config = model, model.setup.config
        self._vocab, self._max_length = model.setup.spec.vocab_size, model.setup.max_sequence_len
        self._cache_tokens = cache_tokens
        self._undrawable = frozenset(model.setup.undrawable_ids)
        self._extensions = Extensions(self._config)
        self.grammars = GrammarChecker(model.tokenizer, self._vocab, model.eos_token_ids)
        self.renderer = Renderer(
            model.tokenizer, self._config.tool_call_parser, self._config.reasoning_parser
        )
        # As in vLLM, the operator's max_new_tokens is a limit, and the checkpoint's only a default.
        self._max_tokens_cap = int(model.given_generation_config.get("max_new_tokens") or 0)
        self._bad_word_ids = functools.lru_cache(4)(self._spell)  # A batch repeats its words.
        seed = self._config.seed
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)

    def admit(
        self,
        prompt: PromptLike | Prompt | RenderedPrompt,
        params: ParamsLike | None,
        request_id: str | None = None,
        *,
        defaults: Defaults = Defaults.DRIVER,
        streamed: bool = True,
        only_scores: bool = False,
        tool_choice: ToolChoice | None = None,
        score_head: ScoreHead | None = None,
        model: str | None = None,
    ) -> Request:
        """The request, ready to submit, or an InvalidRequestError that says what is wrong.

        A request that is not `streamed` is read only at its end, so its tokens may come in bulk.
        If the caller `only_scores` the prompt, it may fill the context, and then gets no token.
        A caller that parses the reply gives its `tool_choice`, and the form that it will parse.
        `model` is one of the model's names, or an adapter's.
        """
        if self._model.setup.spec.score_head and not score_head:
            raise InvalidRequestError(
                "this checkpoint has a score head, and generates no text; use /classify, /pooling, "
                "LLM.classify or LLM.reward"
            )
        if not isinstance(request_id, str | None):
            raise InvalidRequestError("request_id must be a string", "request_id")
        check_sizes({"request_id": request_id})
        request_id = uuid.uuid4().hex if request_id is None else request_id
        default_params = self.defaults(defaults)
        params = _read_params(params, default_params)
        if not isinstance(prompt, RenderedPrompt):
            prompt = self.render(prompt, will_truncate=params.truncate_prompt_tokens is not None)
        lora_id = self._lora_id(prompt.lora, model)
        form, shown_tokens = CONTENT_ONLY, set[int]()
        if not score_head:
            params, form, shown_tokens = self._for_reply(params, prompt, tool_choice)
        self._model.setup.check_decodable(params)
        text, tokens = prompt.text, prompt.token_ids
        if (kept := self._tokens_to_keep(params, only_scores)) and kept < len(tokens):
            keeps_start = params.truncation_side is TruncationSide.RIGHT
            text, tokens = None, tokens[:kept] if keeps_start else tokens[-kept:]
        if score_head:
            tokens = score_head.without_padding(tokens)

        check_prompt(tokens, only_scores, self._model.setup)
        params = self._settled(params, len(tokens), default_params.get("max_tokens"))
        check_params(params, len(tokens), self._model.setup)
        grammar, grammar_bytes = self.grammars.grammar_of(params)
        thinking = None
        if params.thinking_token_budget not in (None, -1):
            thinking = thinking_markers(
                self.renderer, tokens, self._model.eos_token_ids, self._vocab
            )
        settings = SequenceSettings(
            params=_as_workers_see(params),
            prompt_length=len(tokens),
            end_ids=sorted({*self._model.eos_token_ids, *(params.stop_token_ids or ())}),
            bad_word_ids=self._bad_word_ids(tuple(params.bad_words or ())),
            processors=[i for i, p in enumerate(self._extensions.processors) if _uses(p, params)],
            custom_sampler=self._uses_sampler(params),
            grammar=grammar,
            grammar_bytes=grammar_bytes,
            thinking=thinking,
        )
        check_drawable(settings, self._undrawable)
        return Request(
            request_id,
            text,
            tokens,
            prompt.cache_salt,
            settings,
            self._model,
            shown_tokens,
            form,
            cache_tokens=self._cache_tokens,
            streamed=streamed and params.output_kind is not RequestOutputKind.FINAL_ONLY,
            lora_id=lora_id,
        )

    def admit_to_score(
        self, prompt: PromptLike, options: Mapping[str, Any], model: str | None = None
    ) -> Request:
        """A request for the score head's logits. Of `options`, only `scoring.OPTIONS` are read."""
        head, params = self.score_head(), scoring.params(options)
        return self.admit(
            scoring.as_read(prompt), params, streamed=False, score_head=head, model=model
        )

    def score_head(self) -> ScoreHead:
        if (head := self._model.setup.spec.score_head) is None:
            raise InvalidRequestError(
                "this checkpoint has no score head, as one of a class ...ForSequenceClassification "
                "has; to score text with it, use prompt_logprobs"
            )
        return head

    def admit_all(
        self,
        prompts: PromptLike | Iterable[PromptLike | RenderedPrompt],
        params: ParamsLike | Sequence[ParamsLike] | None,
        admit: Callable[[Any, Any], Request] | None = None,
    ) -> list[Request]:
        """Unstreamed requests, with one set of parameters for all prompts or one each."""
        admit = admit or functools.partial(self.admit, streamed=False)
        listed: list[Any] = [prompts] if is_single(prompts) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each) != len(listed):
            raise InvalidRequestError(f"got {len(listed)} prompts but {len(each)} sampling_params")
        requests = []
        for index, (prompt, own_params) in enumerate(zip(listed, each, strict=True)):
            try:
                requests.append(admit(prompt, own_params))
            except InvalidRequestError as error:
                raise error.at(f"prompt {index}") from None
        return requests

    def defaults(self, front: Defaults) -> dict[str, Any]:
        return front.read(self._model.generation_config, self._model.given_generation_config)

    def render(self, prompt: PromptLike | Prompt, will_truncate: bool) -> RenderedPrompt:
        """The first step of `admit`, for a caller whose parameters depend on the reply's form."""
        limit = TokenLimit(self._model.setup.max_model_len)
        if will_truncate:
            tokens = max(limit.tokens, _LONGEST_TO_TRUNCATE)
            limit = TokenLimit(tokens, "the limit for truncating of", margin=tokens)
        return self.renderer.render(prompt, limit)

    def _lora_id(self, lora: str | None, model: str | None) -> int | None:
        if model not in (None, *self._model.names):
            if lora not in (None, model):
                raise InvalidRequestError("model and lora name different adapters", "lora")
            lora = model
        name = self._config.lora if lora is None else lora
        return None if name is None else self._loras.id_of(name)

    def _for_reply(
        self, params: SamplingParams, prompt: RenderedPrompt, choice: ToolChoice | None
    ) -> tuple[SamplingParams, ReplyForm, set[int]]:
        """The parameters with the whole reply's grammar, its form, and its markers' special ids.

        Those stay in the text, which could not be taken apart without them.
        """
        form = shown = prompt.reply_form
        if not (self._model.tokenizer and (choice or form.markers or prompt.tools)):
            return params, form, set()
        is_parsed = choice is not None
        if choice is None:
            form, choice = self._as_text(prompt)
        special = self._model.tokenizer.special_tokens
        whole = with_grammar(params, form, choice, special, self.grammars)
        # Free calls that are plain JSON once their opener is skipped come back as such.
        if not is_parsed and whole is params and shown.calls and shown.calls.bare_start:
            shown = dataclasses.replace(shown, calls=None)
        return whole, form, set(special_markers(shown, special).values())

    def _as_text(self, prompt: RenderedPrompt) -> tuple[ReplyForm, ToolChoice]:
        """What a reply may hold if it comes back as one text."""
        form, tools = prompt.reply_form, read_tools(prompt.tools)
        # A caller that names no parser expects the answer alone, unless the prompt opens a thought.
        # In Harmony no answer comes without markers.
        if not (form.starts_in_reasoning or form.has_channels or self._config.reasoning_parser):
            form = dataclasses.replace(form, reasoning=None, answer=None)
        choice = ToolChoice.read("auto", tools, parallel=True)
        if not (form.calls or choice.enforced):  # Free calls need no known format.
            choice = ToolChoice.read("none", tools, parallel=True)
        return chosen_form(form, choice, self._config.enable_auto_tool_choice), choice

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
        """A seed has 52 bits, so that JavaScript reads it exactly with a choice's index added."""
        return self._seeds.getrandbits(52)

    def _settled(
        self, params: SamplingParams, prompt_length: int, default_max_tokens: int | None
    ) -> SamplingParams:
        """Settle everything that a request may leave open, so that later code need not ask."""
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            message = f"min_tokens={params.min_tokens} exceeds max_tokens={params.max_tokens}"
            raise InvalidRequestError(message, "min_tokens")
        if params.stop and not (params.detokenize and self._model.tokenizer):
            raise InvalidRequestError("stop strings need detokenize and a tokenizer", "stop")
        room = min(self._max_length - prompt_length, self._max_tokens_cap or self._max_length)
        max_tokens = min(
            room, params.max_tokens or room, len(params.trace_decode_token_ids or ()) or room
        )
        # A request that asks for no length may stop in time, and fails only if it fills the cache.
        is_open_ended = params.max_tokens in (None, default_max_tokens)
        needed = fewest_tokens(params, max_tokens) if is_open_ended else max_tokens
        if prompt_length + needed - 1 > self._cache_tokens:
            cause = (
                f"{prompt_length} prompt tokens and {needed} more do not fit the KV cache of "
                f"{self._cache_tokens} tokens; lower max_tokens or raise num_kv_blocks"
            )
            raise ContextLengthError.describe(self._cache_tokens, cause, "max_tokens")
        if not room:  # Such a request ends at its prompt's last score, so it must ask for scores.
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

    def _spell(self, words: Iterable[str]) -> list[list[int]]:
        spellings: set[tuple[int, ...]] = set()
        for word in dict.fromkeys(words):
            if (tokenizer := self._model.tokenizer) is None:
                raise InvalidRequestError("bad_words needs a tokenizer", "bad_words")
            if tokenizer.is_far_longer(word, 2 * self._max_length):
                continue  # No output is long enough to hold this word.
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


def _read_params(params: ParamsLike | None, defaults: Mapping[str, Any]) -> SamplingParams:
    params = {} if params is None else params
    values = msgspec.structs.asdict(params) if isinstance(params, SamplingParams) else params
    if not isinstance(values, Mapping):
        raise InvalidRequestError(f"expected SamplingParams, got {type(params).__name__}")
    with reading("sampling_params"):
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
