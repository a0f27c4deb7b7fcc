"""How one sampling graph serves requests that ask for different outputs.

A graph cannot know which row belongs to which request, so it gives every row a record in each of a
few formats. The mask ends a record, and lists its ids first if they are few. So a record with a
narrow mask, or with none, is the start of the same row's record with a wider one, and one format
covers all the requests that are scored alike: greedy and sampled, whatever their `top_k`.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.sampling import History
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import RowKind
from tokenshard.protocol.records import RowFormat
from tokenshard.sampling.rows import Rows, Segment
from tokenshard.sampling.sampler import Packed, Sampled
from tokenshard.sampling.settings import RequestSampling


class GraphOutputs:
    def __init__(self, sequences: Sequence[RequestSampling]) -> None:
        self._own = [request.format(RowKind.SAMPLE) for request in sequences]
        self._by_format = dict(zip(self._own, sequences, strict=True))
        by_width = sorted(self._by_format, key=lambda row: row.mask_bound)
        widest = {_scoring(row): row for row in by_width}
        self._covering = {row: widest[_scoring(row)] for row in by_width}
        # In a fixed order, so that the same mix of requests finds its graph again.
        self.formats = tuple(widest[scoring] for scoring in sorted(widest))
        self.words = sum(row.words for row in self.formats)  # of all of one row's records together
        self.penalised = any(request.penalised for request in sequences)

    def rows(self, history: History, max_length: int) -> Rows:
        """Rows that make the sampler launch whatever any of the sequences needs."""
        segments = []
        for row_format in self.formats:
            request = copy.copy(self._by_format[row_format])
            request.penalised = self.penalised
            segments.append(Segment(request, RowKind.SAMPLE, 0, len(history.slots)))
        return _OverlaidRows(segments, history, max_length)

    @staticmethod
    def side_by_side(outputs: Iterable[Sampled | Packed]) -> Tensor:
        """int32 [rows * words], from what the sampler makes of `rows`."""
        columns = []
        for sampled in outputs:
            assert isinstance(sampled, Sampled), "a backend with graphs has no fused sampler"
            names = sampled.format.gathered.names or ()
            columns += [sampled.columns[name].view(torch.int32) for name in names]
        return torch.column_stack(columns).view(-1)

    def pick(self, records: Tensor, rows: Sequence[int]) -> Tensor:
        """Each row's own record, given how many `rows` each sequence has.

        The result is a copy, because the next step may overwrite `records` before they reach the
        host.
        """
        if len(self._by_format) == 1:
            return records[: sum(rows) * self.words].clone()
        starts = itertools.accumulate((row.words for row in self.formats), initial=0)
        offsets = dict(zip(self.formats, starts, strict=False))
        places = [(offsets[self._covering[row]], row.words) for row in self._own]
        offset, size = np.repeat(places, rows, axis=0).T
        sources, targets = np.arange(len(size)) * self.words + offset, size.cumsum() - size
        shifts, sizes = upload([sources - targets, size], np.int64, records.device)
        total = int(size.sum())
        index = torch.arange(total, device=records.device)
        return records.index_select(0, index + shifts.repeat_interleave(sizes, output_size=total))


class _OverlaidRows(Rows):
    """Every segment spans all the rows, so the sampler draws once and reports in each format."""

    def groups(self, key: Callable[[Segment], Any]) -> Iterator[tuple[Any, slice, Rows]]:
        everything = slice(0, len(self.history.slots))
        for value, segments in itertools.groupby(self.segments, key):
            yield value, everything, dataclasses.replace(self, segments=list(segments))


@functools.lru_cache(maxsize=4096)
def _scoring(row: RowFormat) -> str:
    """A format's fields but for its mask, as a key that sorts."""
    return repr(dataclasses.replace(row, mask_bound=0))
