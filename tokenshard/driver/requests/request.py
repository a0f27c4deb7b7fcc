"""A request in progress. The engine's thread writes to it, and its reader pulls from it.

Nothing is queued for a reader: one that falls behind gets a larger delta, and costs no more memory.
"""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import FinishReason
from tokenshard.driver.requests.choice import Choice, ChoiceRules
from tokenshard.driver.requests.progress import Progress
from tokenshard.driver.requests.row_log import RowLog
from tokenshard.driver.requests.sizes import output_bytes
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.records import RowFormat, first_prompt_row, output_format, prompt_format
from tokenshard.scheduler.cache.block_pool import chain_hash, root_hash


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
        *,
        streamed: bool,
    ) -> None:
        """Raises InvalidRequestError if the outputs would take more than `max_output_bytes`."""
        self.id, self.text, self.prompt, self.cache_salt = request_id, text, prompt, cache_salt
        self.settings, self.shown_tokens = settings, shown_tokens
        self.params = params = settings.params
        config, vocab = model.setup.config, model.setup.spec.vocab_size
        output_rows = output_format(settings, model.setup)
        prompt_rows = prompt_format(params, vocab)
        size = output_bytes(params, len(prompt), output_rows, prompt_rows, model.setup.spec.routing)
        self.output_bytes = size
        self.may_overflow = size.worst_case > config.max_output_bytes
        if size.total > config.max_output_bytes:
            raise InvalidRequestError(
                f"this request's outputs could take {size.total:,} bytes, but "
                f"max_output_bytes is {config.max_output_bytes:,}"
            )

        self.prompt_digest = chain_hash(root_hash(cache_salt), prompt)
        self.rules = ChoiceRules(prompt, params, output_rows, model, shown_tokens)
        self.progress = Progress(params.n, config.max_output_bytes - size.scores)
        self.choices = [Choice(i, params, self.rules, self.progress) for i in range(params.n)]
        self.prompt_log = self._new_prompt_log(prompt_rows) if prompt_rows else None
        self.num_cached_tokens: int | None = None
        self.lock = threading.Lock()  # held to change the choices, or to note how far they are
        self.done = False  # finished, and the engine has let go of it
        # If not, nobody reads its outputs before it ends, so the engine may deliver them late.
        self.is_streamed = streamed
        self.watcher: Callable[[Request], None] | None = None  # the engine calls it with any news
        self.steps_in_news = 1  # A replica may report several steps at once.
        # These are made only when someone waits. A future is a dozen objects, which the garbage
        # collector would walk again and again in a long queue.
        self._change: Future[None] | None = None
        self._ending: Future[None] | None = None

    @property
    def finished(self) -> bool:
        return not self.progress.unfinished

    @property
    def next_prompt_row(self) -> int | None:
        """The first position whose logits the prompt outputs still need."""
        if self.prompt_log is None:
            return None
        position = first_prompt_row(self.params) + self.prompt_log.rows
        return position if position < len(self.prompt) - 1 else None

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        """End every choice that is still going."""
        with self.lock:
            for choice in self.choices:
                choice.finish(reason, error)

    def forget_prompt_rows(self) -> None:
        """The weights have changed. A prompt that is only partly scored starts over."""
        with self.lock:
            if self.prompt_log and not self.progress.changes:
                self.prompt_log = self._new_prompt_log(self.prompt_log.format)

    def publish(self) -> None:
        """Wake whoever waits for news or for the end."""
        if self.watcher and not self.done:
            self.watcher(self)
        # This needs no lock: a reader that asks after this check sees the news, and does not wait.
        if change := self._change:
            with self.lock:
                self._change = None
            change.set_result(None)
        if not (self.progress.unfinished or self.done):
            with self.lock:
                self.done = True
                ending = self._ending
            if ending:
                ending.set_result(None)

    def ending(self) -> Future[None]:
        """Something to wait on until the request is `done`."""
        with self.lock:
            if self._ending is None:
                self._ending = _signal()
                if self.done:
                    self._ending.set_result(None)
            return self._ending

    def news(self, changes_seen: int) -> Future[None] | None:
        """Something to wait on until there is a change after those seen, or None if there is."""
        with self.lock:
            if self.progress.changes > changes_seen:
                return None
            self._change = self._change or _signal()
            return self._change

    def _new_prompt_log(self, row_format: RowFormat) -> RowLog:
        return RowLog(row_format, None if self.rules.max_tokens else self._finish_if_scored)

    def _finish_if_scored(self, _mask_bytes: int) -> None:
        """A request with no room for a token ends with its prompt's last row."""
        if self.next_prompt_row is None:
            for choice in self.choices:
                choice.finish(FinishReason.LENGTH)


def _signal() -> Future[None]:
    """A future that a waiter who gives up cannot cancel for the others."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
