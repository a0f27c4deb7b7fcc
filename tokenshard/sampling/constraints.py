"""The edits that come before temperature, in place on float32 [rows, vocab] scores.

Each works on (row, id) pairs for the whole batch at once, and costs nothing when no row uses it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.interface import Kernels, Penalties
from tokenshard.kernels.transfer import upload
from tokenshard.sampling.rows import Rows


def allow(scores: Tensor, rows: Rows) -> None:
    if entries := rows.entries(lambda rules: rules.allowed_ids):
        limited = [i for i, (run, _) in enumerate(rows.each()) if run.rules.allowed_ids is not None]
        _keep_only(scores, limited, *entries)


def bias(scores: Tensor, rows: Rows) -> None:
    if ids := rows.entries(lambda rules: rules.bias_ids):
        values = rows.entries(lambda rules: rules.bias_values)
        assert values is not None
        scores[ids] += values[1]


def hold_back_stops(scores: Tensor, rows: Rows) -> None:
    """min_tokens."""
    if entries := rows.entries(lambda rules: rules.end_ids):
        row, ids = entries
        generated = rows.history.lengths - rows.history.prompt_lengths
        too_soon = generated < rows.column(lambda run: run.rules.params.min_tokens, np.int64)
        _ban(scores, row, ids, too_soon[row])


def penalise(scores: Tensor, rows: Rows, kernels: Kernels) -> None:
    if any(run.rules.penalised for run in rows.runs):
        penalties = Penalties(*rows.column(lambda run: run.rules.penalties, np.float32))
        kernels.penalise(scores, rows.history, penalties)


def ban_bad_words(scores: Tensor, rows: Rows) -> None:
    """Ban a word's last token wherever the output ends with the rest of it."""
    if entries := rows.entries(lambda rules: rules.bad_words):
        row, words = entries
        history, rest = rows.history, words[:, 1:]
        back = torch.arange(1, words.shape[1], device=scores.device)
        positions = history.lengths[row, None] - back  # [entries, longest - 1]
        recent = history.tokens[history.slots[row, None], positions.clamp(min=0)]
        matches = (recent == rest) & (positions >= history.prompt_lengths[row, None])
        _ban(scores, row, words[:, 0], (matches | (rest < 0)).all(dim=1))


def within_trace_masks(scores: Tensor, rows: Rows) -> Tensor:
    """A copy in which rows with a recorded mask keep only that; `scores` itself if none has one."""
    if not any(run.rules.params.trace_sampling_mask for run in rows.runs):
        return scores
    masks = {
        row: recorded[run.start + place]
        for row, (run, place) in enumerate(rows.each())
        if (recorded := run.rules.params.trace_sampling_mask)
    }
    row = np.repeat(list(masks), [len(mask) for mask in masks.values()])
    ids = np.concatenate(list(masks.values()))
    scores = scores.clone()
    _keep_only(scores, list(masks), *upload([row, ids], np.int64, scores.device))
    return scores


def _keep_only(scores: Tensor, limited: list[int], row: Tensor, ids: Tensor) -> None:
    kept = scores[row, ids]
    scores.index_fill_(0, upload(limited, np.int64, scores.device), -math.inf)
    scores[row, ids] = kept


def _ban(scores: Tensor, row: Tensor, ids: Tensor, banned: Tensor) -> None:
    # A minimum, because the same id may be listed both as banned and as not.
    ceiling = torch.where(banned, -math.inf, math.inf).to(scores.dtype)
    scores.view(-1).scatter_reduce_(0, row * scores.shape[1] + ids, ceiling, "amin")
