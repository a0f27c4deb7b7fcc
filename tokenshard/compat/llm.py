"""vLLM's offline interface, over `Driver`."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from tqdm.auto import tqdm

from tokenshard.api import outputs
from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.api.params import PoolingParams, SamplingParams
from tokenshard.api.prompts import PromptLike, is_single
from tokenshard.api.validation import check_fields
from tokenshard.compat.lora import LoRACache, LoRARequests, one_each
from tokenshard.compat.options import translate
from tokenshard.compat.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput, as_in_vllm
from tokenshard.driver import scoring
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.driver import Driver
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup import overrides
from tokenshard.text.rendering import RenderedPrompt

logger = logging.getLogger(__name__)

Chat = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
ProgressBar = bool | Callable[..., Any]  # A callable is used in place of tqdm.


class LLM:
    """Runs a script that was written for `vllm.LLM`.

    `settings` are those of `EngineConfig`, or vLLM's arguments. As there, `seed` is 0 unless it is
    given, so a script gives the same results each time. `driver` can update weights and stream.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        found = translate({"model": model, "seed": 0} | settings, EngineConfig.__struct_fields__)
        if found.problems:
            bad = check_fields(EngineConfig, found.settings, "setting")[1]
            raise ConfigError.listing(found.problems + [problem.message for problem in bad])
        for notice in found.notices:
            logger.warning("%s", notice)
        self.driver = Driver(found.settings)
        self._loras = LoRACache(self.driver)
        self._model = self.driver.engine.model
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Run prompts to the end, with one set of parameters for all or one each."""
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several. Tool calls come back as text."""
        if chat_template_content_format not in ("auto", "string"):
            message = "a template gets each message's content as one string"
            raise InvalidRequestError(message, "chat_template_content_format")
        tokenizer = overrides.with_chat_template(self._model.tokenizer, chat_template)
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools,
        }
        renderer = dataclasses.replace(self.driver.engine.admission.renderer, tokenizer=tokenizer)
        chats = [messages] if is_single(messages) else messages
        rendered = [renderer.render({"messages": chat} | options) for chat in chats]
        return self._run(rendered, sampling_params, use_tqdm, lora_request)

    def classify(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """Each prompt's probabilities under the checkpoint's score head, as `outputs.probs`."""
        activates = pooling_params is None or pooling_params.use_activation is not False
        return self._score(prompts, activates, use_tqdm, lora_request, tokenization_kwargs or {})

    def reward(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput]:
        """Each prompt's logits under the checkpoint's score head, as `outputs.data`."""
        activates = bool(pooling_params and pooling_params.use_activation)
        return self._score(prompts, activates, use_tqdm, lora_request, tokenization_kwargs or {})

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer. It is a copy, so changing it does not change the engine's."""
        return self._tokenizer_copy

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of the checkpoint's generation_config.json, for a call that gives none."""
        return SamplingParams(**self.driver.engine.admission.defaults(Defaults.LLM))

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        self.driver.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        self.driver.wake_up(tags)

    def reset_prefix_cache(self) -> bool:
        self.driver.reset_prefix_cache()
        return True

    @functools.cached_property
    def _tokenizer_copy(self) -> Any:
        if self._model.tokenizer is None:
            raise ConfigError("this checkpoint has no tokenizer")
        return self._model.tokenizer.for_transformers()

    def _run(
        self,
        prompts: PromptLike | Iterable[PromptLike | RenderedPrompt],
        sampling_params: Params,
        use_tqdm: ProgressBar,
        lora_request: LoRARequests,
    ) -> list[RequestOutput]:
        listed: list[Any] = [prompts] if is_single(prompts) else list(prompts)
        loras = one_each(lora_request, len(listed))
        admission, models = self.driver.engine.admission, iter(self._loras.names(loras))

        def admit(prompt: Any, params: SamplingParams) -> Request:
            return admission.admit(prompt, params, streamed=False, model=next(models))

        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        requests = admission.admit_all(iter(listed), params, admit)
        results = zip(self._finish(requests, use_tqdm), requests, loras, strict=True)
        return [
            msgspec.structs.replace(self._as_in_vllm(result, request.params), lora_request=lora)
            for result, request, lora in results
        ]

    def _score(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        use_activation: bool,
        use_tqdm: ProgressBar,
        lora_request: LoRARequests,
        options: Mapping[str, Any],
    ) -> list[PoolingRequestOutput]:
        admission = self.driver.engine.admission
        head = admission.score_head()
        for name in options.keys() - set(scoring.OPTIONS):
            message = f"tokenization_kwargs takes {', '.join(scoring.OPTIONS)}, and not {name!r}"
            raise InvalidRequestError(message, "tokenization_kwargs")
        listed: list[Any] = [prompts] if is_single(prompts) else list(prompts)
        models = iter(self._loras.names(one_each(lora_request, len(listed))))

        def admit(prompt: Any, options: Mapping[str, Any]) -> Request:
            return admission.admit_to_score(prompt, options, next(models))

        requests = admission.admit_all(iter(listed), options, admit)
        return [
            PoolingRequestOutput(
                request_id=result.request_id,
                outputs=PoolingOutput(scoring.scores(result.outputs[0], head, use_activation)),
                prompt_token_ids=result.prompt_token_ids,
                num_cached_tokens=result.num_cached_tokens,
                error=result.outputs[0].error,
            )
            for result in self._finish(requests, use_tqdm)
        ]

    def _finish(
        self, requests: list[Request], use_tqdm: ProgressBar
    ) -> list[outputs.RequestOutput]:
        handles = self.driver.engine.submit(requests)
        new_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=not use_tqdm)
        results, tokens = [], 0
        try:
            with new_bar(total=len(handles), desc="Processed prompts", dynamic_ncols=True) as bar:
                for handle in handles:
                    results.append(self._read(handle))
                    tokens += sum(len(choice.token_ids) for choice in results[-1].outputs)
                    bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                    bar.update()
        except BaseException:  # After an interruption, nobody will read the rest.
            self.driver.abort(handles)
            raise
        return results

    def _read(self, handle: RequestHandle) -> outputs.RequestOutput:
        result, request_id = handle.result(), next(self._request_ids)
        if any(choice.error for choice in result.outputs):
            logger.warning("request %s failed; see `error` in its outputs", request_id)
        return msgspec.structs.replace(result, request_id=request_id)

    def _as_in_vllm(self, result: outputs.RequestOutput, params: SamplingParams) -> RequestOutput:
        tokenizer = self._model.tokenizer if params.detokenize else None

        @functools.cache
        def decode(token: int) -> str | None:
            decoded = tokenizer.decode_token(token) if tokenizer else None
            return decoded.data.decode(errors="replace") if decoded else None

        return as_in_vllm(result, params, decode)
