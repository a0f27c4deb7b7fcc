"""The sampler's `logit_bias` and penalties, differentiable and for the entries of masks only."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.api.outputs import SamplingSettings


class Entries(NamedTuple):
    """Where some scores belong. Each field is int64 [entries]."""

    rows: Tensor  # of the batch
    positions: Tensor  # of the token that was drawn
    turns: Tensor  # the index of its settings
    starts: Tensor  # the position at which its turn's output begins
    ids: Tensor


def add_bias(
    scores: Tensor, entries: Entries, settings: Sequence[SamplingSettings], vocab: int
) -> Tensor:
    # A request's choices share its table, which may be as large as the vocabulary.
    tables = {id(each.logit_bias): each.logit_bias for each in settings if each.logit_bias}
    if not tables:
        return scores
    numbers = {key: number for number, key in enumerate(tables)}
    pairs = sorted(
        (numbers[key] * vocab + token, bias)
        for key, table in tables.items()
        for token, bias in table.items()
    )
    keys = entries.ids.new_tensor([key for key, _ in pairs])
    biases = scores.new_tensor([bias for _, bias in pairs])
    table_of_turn = keys.new_tensor([numbers.get(id(each.logit_bias), -1) for each in settings])
    wanted = table_of_turn[entries.turns] * vocab + entries.ids
    found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    return _saturated(scores + biases[found].where(keys[found] == wanted, 0))


def penalise(
    scores: Tensor,
    entries: Entries,
    settings: Sequence[SamplingSettings],
    vocab: int,
    input_ids: Tensor,
    attention_mask: Tensor,
    completion_mask: Tensor,
) -> Tensor:
    """The earlier turns of an episode count as part of a turn's prompt, and not of its output."""
    if not any(each.has_penalties for each in settings):
        return scores
    values = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in settings]
    repetition, frequency, presence = scores.new_tensor(values)[entries.turns].unbind(1)
    count, length = input_ids.shape

    def key(rows: Tensor, ids: Tensor, positions: Tensor | int) -> Tensor:
        return (rows * vocab + ids) * length + positions

    rows, positions = (torch.arange(size, device=scores.device) for size in (count, length))
    keys = key(rows[:, None], input_ids, positions)

    def earlier_among(tokens: Tensor, start: Tensor | int) -> Tensor:
        """How often each entry's id stands in its row between `start` and its own position."""
        ordered = tokens.sort().values
        first, last = (key(entries.rows, entries.ids, at) for at in (start, entries.positions))
        return torch.searchsorted(ordered, last) - torch.searchsorted(ordered, first)

    repeated = _saturated((scores / repetition).where(scores > 0, scores * repetition))
    scores = repeated.where(earlier_among(keys[attention_mask], 0) > 0, scores)
    counts = earlier_among(keys[completion_mask], entries.starts)
    return scores - frequency * counts - presence * (counts > 0)


def _saturated(scores: Tensor) -> Tensor:
    limit = torch.finfo(torch.float32).max
    return scores.clamp(-limit, limit)
