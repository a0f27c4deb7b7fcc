"""One choice of a request: its tokens so far, and when it stops."""

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from tokenshard.api.outputs import FinishReason, WeightVersion
from tokenshard.api.params import SamplingParams
from tokenshard.driver.requests.logs import RouteLog, RowLog, first_rows, mask_bytes
from tokenshard.driver.requests.progress import Progress
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.core import ChoiceOutput
from tokenshard.protocol.records import RowFormat
from tokenshard.text.stop_strings import StopFinder, StopStrings
from tokenshard.text.tokenizer import Detokenizer
from tokenshard.text.tools.parser import ReplyForm


class ChoiceSettings:
    """When a request's choices stop, and the form of their outputs. All its choices share this."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        row_format: RowFormat,
        model: ServedModel,
        shown_tokens: Collection[int],
        reply_form: ReplyForm,
        cache_tokens: int,
    ) -> None:
        assert params.max_tokens is not None
        self.params, self.row_format = params, row_format
        self.routing = model.setup.spec.routing if params.return_routed_experts else None
        # A request that only scores its prompt may fill the context, and then gets no token.
        wanted = min(params.max_tokens, model.setup.max_sequence_len - len(prompt))
        self.max_tokens = min(wanted, cache_tokens + 1 - len(prompt))  # The last is never run.
        self.cache_error = None  # for a choice that reaches `max_tokens`, if the cache sets that
        if self.max_tokens < wanted:
            self.cache_error = (
                f"the output has filled the KV cache of {cache_tokens} tokens before its end; "
                "raise num_kv_blocks, or give max_tokens"
            )
        self._tokenizer = tokenizer = model.tokenizer if params.detokenize else None
        self._shown_tokens = shown_tokens
        self._context = tokenizer.context(prompt, params.skip_special_tokens) if tokenizer else None

        self.stop_ids: dict[int, int | None] = {}  # to the stop reason, which for EOS is None
        self.stop_strings = None
        if not params.trace_decode_token_ids:  # A trace runs to its end.
            self.stop_ids |= {token: token for token in params.stop_token_ids or ()}
            self.stop_ids |= dict.fromkeys(() if params.ignore_eos else model.eos_token_ids)
            self.stop_strings = (
                StopStrings(tokenizer, params, reply_form) if tokenizer and params.stop else None
            )

    def detokenizer(self) -> Detokenizer | None:
        """A new detokenizer that goes on from the prompt, if the request wants text."""
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer, self.params.skip_special_tokens, self._context, self._shown_tokens
        )


class Choice:
    """Changed under the request's lock. Its tokens and rows are only ever appended."""

    def __init__(self, index: int, settings: ChoiceSettings, progress: Progress) -> None:
        assert settings.params.seed is not None
        self.index, self._settings, self._progress = index, settings, progress
        self.seed = (settings.params.seed + index + 2**63) % 2**64 - 2**63

        self.tokens: list[int] = []
        self._versions: list[tuple[tuple[str, bool], int]] = []  # version, stale, and first token
        self.log = RowLog(settings.row_format)
        self.routes = RouteLog(settings.routing) if settings.routing else None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self._stop_finder = None
        if settings.stop_strings and (detokenizer := settings.detokenizer()):
            self._stop_finder = StopFinder(settings.stop_strings, detokenizer)

    def append(self, output: ChoiceOutput, version: str) -> None:
        """Take a core's output, up to a stop string or the first token that outgrows the limit.

        The core knows of neither, so the output may run on past them.
        """
        progress = self._progress
        if progress.growing_bytes + _growth(output) > progress.max_growing_bytes:
            output = self._cut(output, self._tokens_until_overflow(output))
        if self._stop_finder:
            output = self._until_stop_string(output, self._stop_finder)

        if output.tokens:
            source = version, output.is_stale
            if not self._versions or self._versions[-1][0] != source:
                self._versions.append((source, len(self.tokens)))
            self.tokens += output.tokens
            self.log.append(output.rows)
            progress.tokens += len(output.tokens)
            progress.note_change(self.index)
        if self.routes:
            self.routes.append(output.prompt_routes, output.routes)
            progress.route_bytes += len(output.prompt_routes) + len(output.routes)
        progress.growing_bytes += _growth(output)

        if self.stop_reason is not None:
            self.finish(FinishReason.STOP)
        elif output.finish_reason is FinishReason.LENGTH and self._settings.cache_error:
            self.finish(FinishReason.ERROR, self._settings.cache_error)
        elif output.finish_reason:
            if output.finish_reason is FinishReason.STOP:
                self.stop_reason = self._settings.stop_ids[self.tokens[-1]]
            self.finish(output.finish_reason, output.error)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if self.finish_reason is None:
            self.finish_reason, self.error = reason, error
            self._progress.unfinished -= 1
            self._progress.note_change(self.index)

    @property
    def text_limit(self) -> int | None:
        """How many characters may be shown, where a stop string ends the text or still might."""
        if self._stop_finder and (not self.finish_reason or isinstance(self.stop_reason, str)):
            return self._stop_finder.settled
        return None

    @property
    def tokens_in_text(self) -> int:
        """A stop token is left out of the text, unless the request wants it there."""
        at_stop_string = isinstance(self.stop_reason, str)
        at_stop_id = self.finish_reason is FinishReason.STOP and not at_stop_string
        is_hidden = at_stop_id and not self._settings.params.include_stop_str_in_output
        return len(self.tokens) - is_hidden

    def weight_versions(self) -> list[WeightVersion]:
        ends = [start for _, start in self._versions[1:]] + [len(self.tokens)]
        spans = zip(self._versions, ends, strict=False)
        return [WeightVersion(name, start, end, stale) for ((name, stale), start), end in spans]

    def _until_stop_string(self, output: ChoiceOutput, finder: StopFinder) -> ChoiceOutput:
        """If the output completes a stop string, cut it there and set `stop_reason`."""
        ends_in_stop_id = output.finish_reason is FinishReason.STOP
        for count, token in enumerate(output.tokens[: len(output.tokens) - ends_in_stop_id], 1):
            if stop := finder.add(token):
                self.stop_reason = stop
                return self._cut(output, count)
        return output

    def _tokens_until_overflow(self, output: ChoiceOutput) -> int:
        """How many of the output's tokens it takes to outgrow the limit."""
        room = self._progress.max_growing_bytes - self._progress.growing_bytes
        masks = mask_bytes(output.rows, self.log.format).cumsum()
        routes = self._route_bytes(np.arange(1, len(masks) + 1)) + len(output.prompt_routes)
        return 1 + int(np.count_nonzero(masks + routes <= room))

    def _cut(self, output: ChoiceOutput, count: int) -> ChoiceOutput:
        """The output's first `count` tokens, with their records and their routes."""
        if count >= len(output.tokens):
            return output
        return msgspec.structs.replace(
            output,
            tokens=output.tokens[:count],
            rows=first_rows(output.rows, self.log.format, count),
            routes=output.routes[: self._route_bytes(count)],
            finish_reason=None,
        )

    def _route_bytes(self, count: Any) -> Any:
        """The routes that come with the next `count` tokens. The first token of all has none."""
        routing = self._settings.routing
        return (count - (not self.tokens)) * (routing.row_bytes if routing else 0)


def _growth(output: ChoiceOutput) -> int:
    return len(output.rows.masks) + len(output.prompt_routes) + len(output.routes)
