"""Builds a request's outputs, on the thread of whoever reads them.

The request's lock is held only to note how far each choice has come. What lies before that point
never changes, so it is copied and detokenised while the engine goes on.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from tokenshard.api.outputs import CompletionOutput, RequestOutput
from tokenshard.driver.requests import logs
from tokenshard.driver.requests.choice import Choice
from tokenshard.driver.requests.logs import Columns, Mark
from tokenshard.driver.requests.request import Request
from tokenshard.protocol.records import ARRAY_FIELDS, first_prompt_row


class _Position(NamedTuple):
    """How far a choice had come at one moment."""

    mark: Mark = Mark()  # A choice has one row for each token.
    tokens_in_text: int = 0
    text_limit: int | None = None
    finished: bool = False

    @classmethod
    def of(cls, choice: Choice) -> Self:
        finished = choice.finish_reason is not None
        return cls(choice.log.end, choice.tokens_in_text, choice.text_limit, finished)


class _GrowingArray:
    """An array that is extended at a cost that does not depend on its length."""

    def __init__(self, like: np.ndarray) -> None:
        self._buffer, self._length = like[:0], 0

    def extend(self, rows: np.ndarray) -> np.ndarray:
        """All the rows so far. They are read-only, because later calls return the same memory."""
        start, self._length = self._length, self._length + len(rows)
        if self._length > len(self._buffer):
            earlier = self._buffer[:start]
            self._buffer = np.empty((max(self._length, 2 * start), *rows.shape[1:]), rows.dtype)
            self._buffer[:start] = earlier
        self._buffer[start : self._length] = rows
        view = self._buffer[: self._length]
        view.flags.writeable = False
        return view


class _ChoiceReader:
    def __init__(self, request: Request, choice: Choice, cumulative: bool) -> None:
        self._choice, self._cumulative = choice, cumulative
        self._detokenizer = request.choice_settings.detokenizer()
        self._position = _Position()
        self._shown = 0  # characters
        self._held = ""  # text that may begin a stop string
        self._text = ""  # this and the arrays are kept for a cumulative stream only
        self._arrays: dict[str, _GrowingArray] = {}

    def read(self, end: _Position) -> CompletionOutput:
        choice, start = self._choice, self._position.mark.rows
        text, columns = self._read_text(end), _columns(choice, self._position, end)
        self._position = end
        if self._cumulative:
            self._text += text
            self._arrays = self._arrays or {name: _GrowingArray(columns[name]) for name in columns}
            start, text = 0, self._text
            columns = {name: self._arrays[name].extend(rows) for name, rows in columns.items()}
        return _output(choice, choice.tokens[start : end.mark.rows], text, columns, end.finished)

    def _read_text(self, end: _Position) -> str:
        if self._detokenizer is None:
            return ""
        tokens = self._choice.tokens[self._position.tokens_in_text : end.tokens_in_text]
        text = self._held + "".join(map(self._detokenizer.add, tokens))
        if end.finished:
            text += self._detokenizer.end()
        count = len(text) if end.text_limit is None else end.text_limit - self._shown
        self._shown, self._held = self._shown + count, text[count:]
        return text[:count]


class Reader:
    """One pass over a request's outputs, as deltas or as items that each hold all so far."""

    def __init__(self, request: Request, cumulative: bool = False) -> None:
        self._request, self._cumulative = request, cumulative
        self.changes = 0  # the request's count of them at the last read
        self._tokens = 0
        self._choices: dict[int, _ChoiceReader] = {}
        self._outputs: list[CompletionOutput] = []  # of a cumulative stream's last item
        self._prompt_outputs: dict[str, Any] | None = None

    def unread(self) -> tuple[int, int]:
        """About how many rows the next read will copy, and their bytes."""
        request = self._request
        whole = self._prompt_outputs is None or (self._cumulative and request.finished)
        tokens = request.progress.tokens - (0 if whole else self._tokens)
        parts = [(tokens, request.choice_settings.row_format)]
        if request.prompt_log and whole:
            parts.append((request.prompt_log.end.rows, request.prompt_log.format))
        size = sum(rows * (row.gathered.itemsize + row.direct.itemsize) for rows, row in parts)
        if routing := request.choice_settings.routing:
            prompts = request.params.n * len(request.prompt) if whole else 0
            size += (prompts + tokens) * routing.row_bytes
        return sum(rows for rows, _ in parts), size

    def read(self) -> RequestOutput:
        request, progress = self._request, self._request.progress
        shows_all = self._cumulative and self._prompt_outputs is None
        with request.lock:
            shown = range(request.params.n) if shows_all else progress.changed_since(self.changes)
            positions = {index: _Position.of(request.choices[index]) for index in sorted(shown)}
            self.changes, self._tokens = progress.changes, progress.tokens
            finished = request.finished
        if finished and self._cumulative:
            return Reader(request).read()  # the last item is the result, with arrays of its own
        outputs = [self._choice(index).read(end) for index, end in positions.items()]
        if self._cumulative:
            self._outputs = self._outputs or outputs
            for output in outputs:
                self._outputs[output.index] = output
            outputs = list(self._outputs)

        # A prompt's rows come before any token, so at the first change they are all there.
        prompt_outputs = self._prompt_outputs
        if prompt_outputs is None:
            prompt_outputs = _prompt_outputs(request)
            self._prompt_outputs = prompt_outputs if self._cumulative else {}
        return RequestOutput(
            request_id=request.id,
            outputs=outputs,
            finished=finished,
            num_cached_tokens=request.num_cached_tokens or 0,
            **prompt_outputs,
        )

    def _choice(self, index: int) -> _ChoiceReader:
        if index not in self._choices:
            choice = self._request.choices[index]
            self._choices[index] = _ChoiceReader(self._request, choice, self._cumulative)
        return self._choices[index]


def empty_output(choice: Choice) -> CompletionOutput:
    """A choice as it is before its first token."""
    return _output(choice, [], "", _columns(choice, _Position(), _Position()), finished=False)


def _columns(choice: Choice, start: _Position, end: _Position) -> Columns:
    columns = choice.log.columns(start.mark, end.mark)
    if choice.routes is None:
        return columns
    routes = choice.routes.read(start.mark.rows, end.mark.rows, end.finished)
    return {**columns, "routed_experts": routes}


def _output(
    choice: Choice, tokens: list[int], text: str, columns: Columns, finished: bool
) -> CompletionOutput:
    arrays: dict[str, Any] = {field: columns.get(name) for field, name in ARRAY_FIELDS.items()}
    output = CompletionOutput(
        index=choice.index,
        seed=choice.seed,
        token_ids=tokens,
        text=text,
        logprobs=logs.scores(columns),
        sampling_mask=logs.sampling_mask(columns, choice.log.format),
        routed_experts=columns.get("routed_experts"),
        **arrays,
    )
    if finished:
        output.finish_reason, output.stop_reason = choice.finish_reason, choice.stop_reason
        output.error, output.weight_versions = choice.error, choice.weight_versions()
    return output


def _prompt_outputs(request: Request) -> dict[str, Any]:
    columns = request.prompt_log.columns() if request.prompt_log else {}
    start = (request.params.prompt_logprob_start or 0) - first_prompt_row(request.params)
    given = columns.get("given_scores")
    return {
        "prompt": request.text,
        "prompt_token_ids": list(request.prompt),
        "prompt_logprobs": logs.scores(columns, start),
        "prompt_token_id_logprobs": None if given is None else given[start:],
        "prompt_logits": columns.get("logits"),
        "sampling_settings": request.sampling_settings,
    }
