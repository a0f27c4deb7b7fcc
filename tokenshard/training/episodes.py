"""Lays results out as the rows of a batch, with the turns of an episode joined."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenshard.api.outputs import SamplingSettings
from tokenshard.training.results import Completion, ResultLike, read_result


class Turn(NamedTuple):
    """One choice, and where its tokens stand in its row."""

    result: int  # counted over all results and turns
    start: int
    choice: Completion

    @property
    def end(self) -> int:
        return self.start + len(self.choice.token_ids)


@dataclass
class Row:
    group: int  # the result or episode that it came from
    token_ids: list[int]
    turns: list[Turn]


def lay_out(
    items: Iterable[ResultLike | Sequence[ResultLike]],
) -> tuple[list[Row], list[SamplingSettings | None]]:
    """The rows, and the settings of each result, which `Turn.result` counts."""
    rows, settings = list[Row](), list[SamplingSettings | None]()
    for group, item in enumerate(items):
        episode = [*map(read_result, item if isinstance(item, Sequence) else [item])]
        if not episode:
            raise ValueError(f"episode {group} has no turns")
        if len(episode) > 1 and any(len(result.completions) != 1 for result in episode):
            raise ValueError(f"each turn of episode {group} needs exactly one choice: set n=1")
        for number, result in enumerate(episode):
            prompt = result.prompt_token_ids
            # A template may drop earlier reasoning, and text may be tokenised anew in another way.
            # The model then saw another context than the row's, so the turn begins a new row.
            extends = number > 0 and prompt[: len(rows[-1].token_ids)] == rows[-1].token_ids
            earlier = rows.pop().turns if extends else []
            for choice in result.completions:
                turn = Turn(len(settings), len(prompt), choice)
                rows.append(Row(group, prompt + choice.token_ids, [*earlier, turn]))
            settings.append(result.sampling_settings)
    return rows, settings
