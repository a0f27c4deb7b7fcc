"""Repetition, frequency and presence penalties, at a cost set by the history's length."""

import numpy as np
from torch import Tensor

from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.recording import launch
from tokenshard.kernels.cpu.scans import flat_rows
from tokenshard.kernels.sampling import History, Penalties


def penalise(scores: Tensor, history: History, penalties: Penalties) -> None:
    launch(
        _penalise,
        len(scores),
        *flat_rows(scores),
        history.tokens.numpy(),
        history.slots.numpy(),
        history.lengths.numpy(),
        history.prompt_lengths.numpy(),
        penalties.repetition.numpy(),
        penalties.frequency.numpy(),
        penalties.presence.numpy(),
        np.empty((threads(), scores.shape[1]), np.int32),
    )


@helper
def _penalise(
    part: int,
    parts: int,
    rows: int,
    flat: np.ndarray,
    stride: int,
    vocab: int,
    tokens: np.ndarray,
    slots: np.ndarray,
    lengths: np.ndarray,
    prompt_lengths: np.ndarray,
    repetition: np.ndarray,
    frequency: np.ndarray,
    presence: np.ndarray,
    scratch: np.ndarray,
) -> None:
    for r in share(rows, part, parts):
        if repetition[r] != 1 or frequency[r] != 0 or presence[r] != 0:
            row, history = flat[r * stride :][:vocab], tokens[slots[r], : lengths[r]]
            penalties = repetition[r], frequency[r], presence[r]
            penalise_row(row, history, prompt_lengths[r], penalties, scratch[part])


@helper
def penalise_row(
    row: np.ndarray,
    history: np.ndarray,
    prompt_length: int,
    penalties: tuple[np.float32, np.float32, np.float32],
    counts: np.ndarray,
) -> None:
    """`counts` is scratch space: an int32 for each id."""
    repetition, frequency, presence = penalties
    for token in history:
        counts[token] = 0
    for token in history[prompt_length:]:
        counts[token] += 1
    for token in history:
        if counts[token] < 0:  # The token was penalised at an earlier place in the history.
            continue
        x = row[token]
        x = x / repetition if x > 0 else x * repetition
        if counts[token]:
            x = x - frequency * np.float32(counts[token]) - presence
        row[token] = x
        counts[token] = -1
