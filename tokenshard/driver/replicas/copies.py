"""A request's copy in a scheduler process, and the news that keeps the original up to date.

A copy gives up its rows as it reports them, so each output is held in one place. The original
holds enough to start another copy at any time, from the last token that it has been told of.
"""

from collections.abc import Collection

import msgspec

from tokenshard.api.codec import decode, encode
from tokenshard.api.outputs import FinishReason
from tokenshard.driver.requests.choice import Choice
from tokenshard.driver.requests.request import Request
from tokenshard.driver.requests.routed_experts import NewRoutes
from tokenshard.driver.requests.row_log import NewRows
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.plan import SequenceSettings

# Of each choice that nobody streams. If the scheduler process dies, they are generated again.
_TOKENS_PER_NEWS = 64

Ending = tuple[FinishReason, str | None]  # with the error, if there is one


class Snapshot(msgspec.Struct, gc=False):
    """What a scheduler needs to take up a request where it stands."""

    prompt: list[int]
    cache_salt: str | None
    settings: bytes
    shown_tokens: Collection[int]
    tokens: list[list[int]]  # by choice
    endings: list[Ending | None]
    prompt_rows: int
    mask_bytes: int
    is_streamed: bool

    @classmethod
    def of(cls, request: Request) -> "Snapshot":
        return cls(
            request.prompt,
            request.cache_salt,
            encode(request.settings),
            request.shown_tokens,
            [list(choice.tokens) for choice in request.choices],
            [_ending(choice) for choice in request.choices],
            request.prompt_log.rows if request.prompt_log else 0,
            request.progress.mask_bytes,
            request.is_streamed,
        )


class ChoiceNews(msgspec.Struct, gc=False):
    index: int
    tokens: list[int]
    rows: NewRows
    routes: NewRoutes | None
    ending: Ending | None


class News(msgspec.Struct, gc=False):
    """What a request has gained since the last news of it."""

    ticket: str
    steps: int
    num_cached_tokens: int | None
    prompt_rows: NewRows | None
    choices: list[ChoiceNews]

    def apply(self, request: Request, version: str) -> None:
        """Bring the original up to date."""
        with request.lock:
            request.steps_in_news = self.steps
            if request.num_cached_tokens is None:
                request.num_cached_tokens = self.num_cached_tokens
            if self.prompt_rows and request.prompt_log:
                request.prompt_log.put(self.prompt_rows)
            # All tokens go in before any mask is counted. The copy has judged whether each had
            # room, and so only the server's own limit can refuse them here.
            taken = [
                news
                for news in self.choices
                if request.choices[news.index].extend(news.tokens, version) == len(news.tokens)
            ]
            for news in taken:
                choice = request.choices[news.index]
                choice.log.put(news.rows)
                if choice.routes and news.routes:
                    choice.routes.put(news.routes)
                if news.ending:
                    choice.finish(*news.ending)


class Copy:
    """The ticket is the copy's request id. It is never used again, while a request's own may be."""

    def __init__(self, ticket: str, snapshot: Snapshot, model: ServedModel) -> None:
        settings = decode(snapshot.settings, SequenceSettings)
        prompt, salt, shown = snapshot.prompt, snapshot.cache_salt, snapshot.shown_tokens
        self.request = request = Request(
            ticket, None, prompt, salt, settings, model, shown, streamed=snapshot.is_streamed
        )
        if request.prompt_log:
            request.prompt_log.rows = snapshot.prompt_rows
        for choice, tokens, ending in zip(
            request.choices, snapshot.tokens, snapshot.endings, strict=True
        ):
            choice.extend(tokens, version="")  # The original keeps the versions.
            if choice.routes:
                choice.routes.tokens = len(tokens)
            if ending:
                choice.finish(*ending)
        request.progress.count_masks(snapshot.mask_bytes)
        self._reported_tokens = [len(tokens) for tokens in snapshot.tokens]
        self._reported_changes = request.progress.changes
        self._reported_total = request.progress.tokens
        self._reported_at: int | None = None  # by the replica's count of steps

    @property
    def is_due(self) -> bool:
        """Whether someone may be waiting for its news, or enough has gathered."""
        request, progress = self.request, self.request.progress
        if progress.changes == self._reported_changes:
            return False
        if request.is_streamed or not self._reported_changes or request.finished:
            return True
        return progress.tokens - self._reported_total >= _TOKENS_PER_NEWS * progress.unfinished

    def take_news(self, step: int) -> News | None:
        request, progress = self.request, self.request.progress
        if progress.changes == self._reported_changes:
            return None
        # A prompt's rows are all there before any choice changes. Until then they stay here, where
        # a weight update may still discard them.
        log = None if self._reported_changes else request.prompt_log
        choices = [self._news_of(i) for i in progress.changed_since(self._reported_changes)]
        steps = 1 if self._reported_at is None else max(1, step - self._reported_at)
        self._reported_changes, self._reported_at = progress.changes, step
        self._reported_total = progress.tokens
        prompt_rows = log.take() if log else None
        return News(request.id, steps, request.num_cached_tokens, prompt_rows, choices)

    def _news_of(self, index: int) -> ChoiceNews:
        choice = self.request.choices[index]
        tokens = choice.tokens[self._reported_tokens[index] :]
        self._reported_tokens[index] += len(tokens)
        routes = choice.routes.take() if choice.routes else None
        return ChoiceNews(index, tokens, choice.log.take(), routes, _ending(choice))


def _ending(choice: Choice) -> Ending | None:
    return None if choice.finish_reason is None else (choice.finish_reason, choice.error)
