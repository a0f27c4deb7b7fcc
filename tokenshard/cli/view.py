"""A result for people to read: its text, then each token's probability, alternatives and mask."""

import json
import math
from collections.abc import Callable, Iterable

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenshard.api.outputs import CompletionOutput, RequestOutput, Scores
from tokenshard.cli.terminal import printable

_SHOWN = 8  # The most alternatives, or ids of a mask, in a row. --output has them all.
_PIPE_WIDTH = 240


class View:
    def __init__(self, decode: Callable[[list[int]], str] | None, logits: bool) -> None:
        """If the scores are `logits`, they are not shown as probabilities."""
        self._decode, self._logits = decode, logits
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _PIPE_WIDTH

    def show(self, output: RequestOutput) -> None:
        prompt = printable(output.prompt or "")
        if output.prompt_logprobs is not None:
            scores = output.prompt_logprobs
            self._console.print(f"prompt: {prompt}", soft_wrap=True)
            self._table(scores.token_ids.tolist(), self._score_columns(scores))
        for choice in output.outputs:
            self._console.print(
                Text.assemble((prompt, "dim"), (printable(choice.text), "bold")), soft_wrap=True
            )
            summary = (
                f"choice {choice.index}, seed {choice.seed}, finished by {choice.finish_reason}"
            )
            self._console.print(f"({summary})", style="dim")
            columns = self._mask_columns(choice)
            if choice.logprobs is not None:
                columns = self._score_columns(choice.logprobs) | columns
            if columns or not choice.text:
                self._table(choice.token_ids, columns)

    def _table(self, tokens: list[int], columns: dict[str, list[str]]) -> None:
        columns = {"id": list(map(str, tokens)), "token": list(map(self._spell, tokens))} | columns
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name, cells in columns.items():
            if name in ("token", "alternatives", "mask"):
                table.add_column(name, overflow="fold")
            else:
                table.add_column(
                    name, justify="right", no_wrap=True, min_width=max(map(len, [name, *cells]))
                )
        for row in zip(*columns.values(), strict=True):
            table.add_row(*map(Text, row))
        self._console.print(table)

    def _score_columns(self, scores: Scores) -> dict[str, list[str]]:
        columns = {"logit" if self._logits else "logprob": [f"{v:.4f}" for v in scores.logprobs]}
        if not self._logits:
            columns["prob"] = list(map(_percent, scores.logprobs))
        columns["rank"] = list(map(str, scores.ranks))
        if scores.top_token_ids.shape[1]:
            columns["alternatives"] = list(
                map(self._alternatives, scores.top_token_ids, scores.top_logprobs)
            )
        return columns

    def _alternatives(self, ids: np.ndarray, values: np.ndarray) -> str:
        shown = [f"{value:.2f}" if self._logits else _percent(value) for value in values[:_SHOWN]]
        pairs = zip(ids[ids >= 0].tolist(), shown, strict=False)
        return _some(
            (f"{self._spell(token)} {value}" for token, value in pairs), int((ids >= 0).sum())
        )

    def _mask_columns(self, choice: CompletionOutput) -> dict[str, list[str]]:
        if choice.sampling_mask is None or choice.sampling_logprobs is None:
            return {}
        masks = [_some(map(str, ids[:_SHOWN]), len(ids)) for ids in choice.sampling_mask]
        return {"drawn at": list(map(_percent, choice.sampling_logprobs)), "mask": masks}

    def _spell(self, token: int) -> str:
        if self._decode is None:
            return f"#{token}"
        return printable(json.dumps(self._decode([token]), ensure_ascii=False))


def _percent(logprob: float) -> str:
    return f"{math.exp(logprob):.1%}"


def _some(shown: Iterable[str], total: int) -> str:
    return ", ".join(shown) + (f", ... ({total:,} in all)" if total > _SHOWN else "")
