"""Teacher scores for distillation, as `tokenshard capture --teacher-top-k` wrote them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenshard.api.errors import CaptureError
from tokenshard.capture.reader import Capture


@dataclass(frozen=True)
class TeacherScores:
    """One window. Row `i` of the scores is the teacher's prediction of `token_ids[i + 1]`."""

    token_ids: Tensor  # int64 [tokens]
    text_length: int  # how many tokens came from the text; the teacher generated the rest
    logprobs: Tensor  # float32 [tokens - 1]: the logprob of the actual next token
    top_token_ids: Tensor  # int64 [tokens - 1, k]: best first
    top_logprobs: Tensor  # float32 [tokens - 1, k]: normalised over the whole vocabulary
    leftover_mass: Tensor  # float32 [tokens - 1]: the probability of all other tokens


def read_teacher_scores(folder: str | os.PathLike[str]) -> Iterator[TeacherScores]:
    """Yields a capture's windows in order, with one shard in memory at a time.

    Raises CaptureError if the capture is unfinished, has no teacher scores or has a damaged shard.
    """
    capture = Capture(Path(folder))
    if not capture.manifest.recipe.teacher_top_k:
        raise CaptureError(f"the capture in {folder} was made without --teacher-top-k")
    return (
        TeacherScores(
            token_ids=torch.tensor(window.token_ids, dtype=torch.int64),
            text_length=window.text_length,
            logprobs=torch.tensor(window.rows["logprobs"]),
            top_token_ids=torch.tensor(window.rows["top_token_ids"], dtype=torch.int64),
            top_logprobs=torch.tensor(window.rows["top_logprobs"]),
            leftover_mass=torch.tensor(window.rows["leftover_mass"]),
        )
        for window in capture
    )
