"""One choice of a request: its tokens so far, and when it stops."""

from collections.abc import Collection, Sequence

from tokenshard.api.outputs import FinishReason, WeightVersion
from tokenshard.api.params import SamplingParams
from tokenshard.driver.requests.progress import Progress
from tokenshard.driver.requests.routed_experts import RouteLog
from tokenshard.driver.requests.row_log import RowLog
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.records import RowFormat
from tokenshard.text.stop_strings import StopFinder, StopStrings
from tokenshard.text.tokenizer import Detokenizer


class ChoiceRules:
    """What is the same for all of a request's choices, worked out once."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        row_format: RowFormat,
        model: ServedModel,
        shown_tokens: Collection[int],
    ) -> None:
        assert params.max_tokens is not None
        self.params, self.row_format, self.prompt_length = params, row_format, len(prompt)
        self.routing = model.setup.spec.routing if params.return_routed_experts else None
        # A request that only scores its prompt may fill the context, and then gets no token.
        self.max_tokens = min(params.max_tokens, model.setup.max_model_len - len(prompt))
        self._tokenizer = tokenizer = model.tokenizer if params.detokenize else None
        self._shown_tokens = shown_tokens
        self._context = tokenizer.context(prompt, params.skip_special_tokens) if tokenizer else None

        self.stop_ids: dict[int, int | None] = {}  # to the stop reason, which for EOS is None
        self.stop_strings = None
        if not params.trace_decode_token_ids:  # a trace runs to its end
            self.stop_ids |= {token: token for token in params.stop_token_ids or ()}
            self.stop_ids |= dict.fromkeys(() if params.ignore_eos else model.eos_token_ids)
            self.stop_strings = (
                StopStrings(tokenizer, params) if tokenizer and params.stop else None
            )

    def detokenizer(self) -> Detokenizer | None:
        """One that goes on from the prompt, if the request wants text."""
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer, self.params.skip_special_tokens, self._context, self._shown_tokens
        )


class Choice:
    """Changed under the request's lock. Its tokens and rows are only ever appended."""

    def __init__(
        self, index: int, params: SamplingParams, rules: ChoiceRules, progress: Progress
    ) -> None:
        assert params.seed is not None
        self.index, self.max_tokens = index, rules.max_tokens
        self._rules, self._progress = rules, progress
        self.seed = (params.seed + index + 2**63) % 2**64 - 2**63

        self.tokens: list[int] = []
        self._versions: list[tuple[str, int]] = []  # each with its first token
        has_masks = rules.row_format.mask_bound
        self.log = RowLog(rules.row_format, progress.count_masks if has_masks else None)
        self.routes: RouteLog | None = None
        if rules.routing:
            start = params.routed_experts_prompt_start or 0
            self.routes = RouteLog(rules.routing, start, rules.prompt_length, progress.count_routes)
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self._stop_finder = None
        if rules.stop_strings and (detokenizer := rules.detokenizer()):
            self._stop_finder = StopFinder(rules.stop_strings, detokenizer)

    def extend(self, tokens: Sequence[int], version: str) -> int:
        """Take tokens until one ends the choice, and return how many were taken."""
        if self._progress.overflow:
            self.finish(FinishReason.ERROR, self._progress.overflow)
        if self.finish_reason or not tokens:
            return 0
        if not self._versions or self._versions[-1][0] != version:
            self._versions.append((version, len(self.tokens)))
        before, stop_ids = len(self.tokens), self._rules.stop_ids
        for token in tokens:
            self.tokens.append(token)
            if token in stop_ids:
                self._stop(stop_ids[token])
            elif self._stop_finder and (stop := self._stop_finder.add(token)):
                self._stop(stop)
            elif len(self.tokens) == self.max_tokens:
                self.finish(FinishReason.LENGTH)
            if self.finish_reason:
                break
        taken = len(self.tokens) - before
        self._progress.tokens += taken
        self._progress.note_change(self.index)
        return taken

    def append(self, tokens: list[int]) -> None:
        """Take tokens that do not end the choice, and come from the same weights as the last."""
        self.tokens += tokens
        self._progress.tokens += len(tokens)
        self._progress.note_change(self.index)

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
        at_stop_id = self.finish_reason is FinishReason.STOP and not isinstance(
            self.stop_reason, str
        )
        return len(self.tokens) - (at_stop_id and not self._rules.params.include_stop_str_in_output)

    def weight_versions(self) -> list[WeightVersion]:
        ends = [start for _, start in self._versions[1:]] + [len(self.tokens)]
        return [WeightVersion(*span, end) for span, end in zip(self._versions, ends, strict=False)]

    def _stop(self, reason: int | str | None) -> None:
        self.stop_reason = reason
        self.finish(FinishReason.STOP)
