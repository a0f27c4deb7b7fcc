"""A window is a run of tokens that is scored on its own. A shard holds several, end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_PER_WINDOW = "token_ids", "lengths", "text_lengths"


@dataclass(frozen=True)
class Window:
    """Position `i` of a window predicts `token_ids[i + 1]`."""

    index: int  # the window's place in the capture
    token_ids: np.ndarray  # int32 [tokens]
    text_length: int  # how many tokens came from the text; the rest were generated
    rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [positions, ...]

    @property
    def positions(self) -> int:
        return len(self.token_ids) - 1


def join(windows: Sequence[Window]) -> dict[str, np.ndarray]:
    """Lays windows end to end, as the tensors of a shard."""
    return {
        "token_ids": np.concatenate([window.token_ids for window in windows]),
        "lengths": np.array([len(window.token_ids) for window in windows], np.int32),
        "text_lengths": np.array([window.text_length for window in windows], np.int32),
        **{name: np.concatenate([w.rows[name] for w in windows]) for name in windows[0].rows},
    }


def split(tensors: Mapping[str, np.ndarray], first_index: int) -> Iterator[Window]:
    """Undoes `join`, and numbers the windows from `first_index`."""
    token_ids, lengths, text_lengths = (tensors[name] for name in _PER_WINDOW)
    start = 0
    for place, length in enumerate(lengths.tolist()):
        positions = slice(start - place, start - place + length - 1)
        rows = {name: t[positions] for name, t in tensors.items() if name not in _PER_WINDOW}
        ids = token_ids[start : (start := start + length)]
        yield Window(first_index + place, ids, int(text_lengths[place]), rows)
