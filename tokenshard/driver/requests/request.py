"""A request in progress. The engine's thread writes to it, and its reader pulls from it.

Nothing is queued for a reader: one that falls behind gets a larger delta, and costs no more memory.
"""

import asyncio
import contextlib
import threading
from collections.abc import Collection, Iterator

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason, SamplingSettings
from tokenshard.api.params import LogprobsMode
from tokenshard.driver.requests.choice import Choice, ChoiceSettings
from tokenshard.driver.requests.logs import RowLog
from tokenshard.driver.requests.progress import Progress
from tokenshard.driver.requests.sizes import output_bytes
from tokenshard.driver.requests.waiters import Waiter
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.core import ChoiceOutput, CoreChoice, CoreRequest, PromptOutput
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.records import output_format, prompt_format
from tokenshard.text.tools.parser import CONTENT_ONLY, ReplyForm

# A request that nobody streams is reported after this many tokens a choice, or fewer if that many
# records could exceed the bytes below. If a core's process dies, they are generated again.
_REPORT_TOKENS, _REPORT_BYTES = 128, 2**18


class Request:
    def __init__(
        self,
        request_id: str,
        text: str | None,
        prompt: list[int],
        cache_salt: str | None,
        settings: SequenceSettings,
        model: ServedModel,
        shown_tokens: Collection[int] = (),
        reply_form: ReplyForm = CONTENT_ONLY,
        *,
        cache_tokens: int,
        streamed: bool,
        lora_id: int | None = None,
    ) -> None:
        """Raises InvalidRequestError if the outputs would take more than `max_output_bytes`."""
        self.id, self.text, self.prompt, self.cache_salt = request_id, text, prompt, cache_salt
        self.settings, self.is_streamed, self.lora_id = settings, streamed, lora_id
        self.params = params = settings.params
        config, vocab = model.setup.config, model.setup.spec.vocab_size
        output_rows = output_format(settings, model.setup)
        prompt_rows = prompt_format(params, vocab)
        self.choice_settings = ChoiceSettings(
            prompt, params, output_rows, model, shown_tokens, reply_form, cache_tokens
        )
        reachable = msgspec.structs.replace(
            params, max_tokens=max(1, self.choice_settings.max_tokens)
        )
        size = output_bytes(
            reachable, len(prompt), output_rows, prompt_rows, model.setup.spec.routing
        )
        self.output_bytes = size
        self._may_overflow = size.worst_case > config.max_output_bytes
        if size.total > config.max_output_bytes:
            raise InvalidRequestError(
                f"this request's outputs could take {size.total:,} bytes, but "
                f"max_output_bytes is {config.max_output_bytes:,}"
            )

        self.sampling_settings = _sampling_settings(settings, model)
        self.progress = Progress(params.n, config.max_output_bytes - size.scores)
        self.choices = [Choice(i, self.choice_settings, self.progress) for i in range(params.n)]
        self.prompt_log = RowLog(prompt_rows) if prompt_rows else None
        self.num_cached_tokens: int | None = None  # This comes with the prompt's rows.
        self.last_step = 0  # the step count of its replica at its latest outputs
        self.lock = threading.Lock()  # held to change the choices, or to note how far they are
        self.done = False  # finished, and the engine has let go of it
        # Each with the count of changes that it has seen, or None if it waits for the end.
        self.waiters: dict[Waiter, int | None] = {}

    @property
    def finished(self) -> bool:
        return not self.progress.unfinished

    @property
    def report_every(self) -> int:
        """The most tokens of a choice that a core may hold back."""
        if self.is_streamed or self.choice_settings.stop_strings:
            return 1
        if self._may_overflow and self.params.n > 1:  # No choice may take the others' room.
            return 1
        row = self.choice_settings.row_format
        fitting = _REPORT_BYTES // (row.gathered.itemsize + row.direct.itemsize)
        return max(1, min(fitting, _REPORT_TOKENS))

    def for_core(self, core_id: int, report_every: int) -> CoreRequest:
        """The message with which any core can go on from where the request stands."""
        unfinished = (choice for choice in self.choices if not choice.finish_reason)
        return CoreRequest(
            id=core_id,
            prompt=self.prompt,
            cache_salt=self.cache_salt,
            lora_id=self.lora_id,
            settings=self.settings,
            choices=[CoreChoice(each.index, each.seed, list(each.tokens)) for each in unfinished],
            max_tokens=self.choice_settings.max_tokens,
            stop_ids=frozenset(self.choice_settings.stop_ids),
            has_prompt_outputs=self.num_cached_tokens is not None,
            report_every=report_every,
        )

    def set_prompt_outputs(self, output: PromptOutput) -> None:
        """No reader looks at these before a choice has changed, so they need no lock."""
        self.num_cached_tokens = output.num_cached_tokens
        if self.prompt_log:
            self.prompt_log.append(output.rows)

    def append(self, output: ChoiceOutput, version: str) -> None:
        choice, progress = self.choices[output.index], self.progress
        if choice.finish_reason:  # The core had not yet heard that it has ended.
            return
        with self.lock:
            choice.append(output, version)
        if progress.growing_bytes > progress.max_growing_bytes:
            self.end(FinishReason.ERROR, progress.describe_overflow())

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        """End every choice that is still going."""
        with self.lock:
            for choice in self.choices:
                choice.finish(reason, error)

    def wait(self, changes_seen: int | None = None, timeout: float | None = None) -> None:
        """Wait for a change after those seen, or with None until the request is `done`."""
        if self._has_come(changes_seen):
            return
        with self._waiting(event := threading.Event(), changes_seen):
            if not (self._has_come(changes_seen) or event.wait(timeout)):
                raise TimeoutError(f"request {self.id!r} has not ended after {timeout:g} s")

    async def wait_async(self, changes_seen: int | None = None) -> None:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._waiting(future, changes_seen):
            if not self._has_come(changes_seen):
                await future

    def due_waiters(self) -> list[Waiter]:
        """This needs no lock, since a waiter looks for the change itself once it has been added."""
        return [waiter for waiter, seen in self.waiters.copy().items() if self._has_come(seen)]

    @contextlib.contextmanager
    def _waiting(self, waiter: Waiter, changes_seen: int | None) -> Iterator[None]:
        self.waiters[waiter] = changes_seen
        try:
            yield
        finally:
            del self.waiters[waiter]

    def _has_come(self, changes_seen: int | None) -> bool:
        """The last change waits until the engine has let go of the request, and its id is free."""
        if changes_seen is None or self.finished:
            return self.done
        return self.progress.changes > changes_seen


def _sampling_settings(settings: SequenceSettings, model: ServedModel) -> SamplingSettings | None:
    params, config = settings.params, model.setup.config
    has_logprobs = params.logprobs is not None or params.logprob_token_ids
    are_processed = has_logprobs and params.logprobs_mode is LogprobsMode.PROCESSED_LOGPROBS
    if not (params.return_sampling_mask or are_processed):
        return None
    is_filtered = not params.temperature or params.top_k > 0 or params.top_p < 1 or params.min_p
    constraints = params.allowed_token_ids, params.bad_words, params.min_tokens, settings.grammar
    is_steered = any(constraints) or params.thinking_token_budget is not None
    has_masks = params.return_sampling_mask or params.trace_sampling_mask
    processors = [config.logits_processors[index] for index in settings.processors]
    sampler = [config.sampler] if config.sampler and settings.custom_sampler else []
    return SamplingSettings(
        temperature=params.temperature,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias,
        extensions=(*processors, *sampler),
        support=None if has_masks or is_filtered or is_steered else model.drawable_spans,
    )
