"""What the sampler knows about the rows that it is given."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.sampling import History
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import RowKind
from tokenshard.protocol.records import RowFormat
from tokenshard.sampling.settings import RequestSampling

_BATCH_ENTRIES = 2**16  # About this many entries of the rows' tables are laid end to end at once.


class Segment(NamedTuple):
    """Adjacent rows of one sequence."""

    request: RequestSampling
    kind: RowKind
    start: int  # for prompt and trace rows, how many of that kind the sequence had before these
    rows: int

    @property
    def format(self) -> RowFormat:
        return self.request.format(self.kind)


class Entries(NamedTuple):
    """The tables of some rows, end to end."""

    rows: Tensor  # int64 [tables]: the rows that these tables belong to
    row: Tensor  # int64 [entries]: the row of each entry
    values: Tensor  # [entries, ...]


@dataclass(frozen=True)
class Rows:
    segments: Sequence[Segment]
    history: History
    max_length: int  # no row's history is longer

    @property
    def device(self) -> torch.device:
        return self.history.tokens.device

    def each(self) -> Iterator[tuple[Segment, int]]:
        """Every row, as its segment and its place in that segment."""
        return ((segment, place) for segment in self.segments for place in range(segment.rows))

    def groups(self, key: Callable[[Segment], Any]) -> Iterator[tuple[Any, slice, "Rows"]]:
        """Adjacent rows with the same key: the key, their place among these, and the rows."""
        start, history = 0, self.history
        for value, grouped in itertools.groupby(self.segments, key):
            segments = list(grouped)
            where = slice(start, start := start + sum(segment.rows for segment in segments))
            if len(segments) == len(self.segments):
                yield value, where, self
                return
            per_row = history.slots, history.lengths, history.prompt_lengths
            part = History(history.tokens, *(column[where] for column in per_row))
            yield value, where, Rows(segments, part, self.max_length)

    def flags(self, test: Callable[[Segment], object]) -> Tensor:
        """bool [rows]: whether each row's segment passes the test."""
        return upload([bool(test(segment)) for segment, _ in self.each()], np.bool_, self.device)

    def entries(self, table: Callable[[RequestSampling], Tensor | None]) -> Iterator[Entries]:
        """The table of every row that has one.

        Small tables come together, so that they take few kernel launches. Large ones come a few at
        a time, so that no memory grows with the rows times a table.
        """
        batch: dict[int, Tensor] = {}
        size = 0
        for row, (segment, _) in enumerate(self.each()):
            if (values := table(segment.request)) is not None:
                batch[row], size = values, size + len(values)
                if size >= _BATCH_ENTRIES:
                    yield self._end_to_end(batch, size)
                    batch, size = {}, 0
        if batch:
            yield self._end_to_end(batch, size)

    def next_tokens(self) -> Tensor:
        """int32 [rows]: the token that follows each row, in a prompt or a trace."""
        return self.history.tokens[self.history.slots, self.history.lengths]

    def _end_to_end(self, tables: dict[int, Tensor], size: int) -> Entries:
        rows, sizes = upload([list(tables), list(map(len, tables.values()))], np.int64, self.device)
        row = rows.repeat_interleave(sizes, output_size=size)
        return Entries(rows, row, torch.cat(list(tables.values())))
