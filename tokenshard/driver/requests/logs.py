"""Keeps the rows of a prompt or a choice as they arrive, and unpacks them only when read.

Rows are only ever appended, so another thread may read the earlier ones without a lock.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenshard.api.outputs import SamplingMask, Scores
from tokenshard.protocol.core import PackedRecords
from tokenshard.protocol.model import Routing
from tokenshard.protocol.records import WORD_BYTES, RowFormat

Columns = Mapping[str, np.ndarray]

_COPY_BYTES = 2**20  # copied at a time, since a copy holds the GIL and so stops the engine's thread
_MASK_WORD = np.dtype([("masks", np.int32)])


class Mark(NamedTuple):
    """A place between two rows of a `RowLog`."""

    rows: int = 0
    mask_words: int = 0


_START = Mark()


class RowLog:
    def __init__(self, row_format: RowFormat) -> None:
        self.format, self._rows = row_format, PackedRecords()

    @property
    def end(self) -> Mark:
        rows = len(self._rows.gathered) // self.format.unmasked.itemsize
        return Mark(rows, len(self._rows.masks) // WORD_BYTES)

    def append(self, rows: PackedRecords) -> None:
        own = self._rows
        if not own.gathered:  # A prompt's logits come all at once, and are too large to copy.
            self._rows = rows
            return
        own.gathered += rows.gathered
        own.masks += rows.masks
        own.direct += rows.direct

    def columns(self, start: Mark = _START, end: Mark | None = None) -> Columns:
        """Each output's values between two marks, as arrays of their own."""
        end = end or self.end
        columns = _unpack(self._rows.gathered, self.format.unmasked, start.rows, end.rows)
        columns |= _unpack(self._rows.direct, self.format.direct, start.rows, end.rows)
        if self.format.mask_bound:
            columns |= _unpack(self._rows.masks, _MASK_WORD, start.mask_words, end.mask_words)
        return columns


class RouteLog:
    """A choice's `routed_experts`. A row is one position's [layers, k] expert ids.

    A row stays as it was when its token was drawn, even if the sequence is later computed again
    under other weights.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self._prompt = b""  # These rows come with the first token.
        self._output = bytearray()  # Each later token brings the row of the token before it.

    def append(self, prompt: bytes, output: bytes) -> None:
        self._prompt = self._prompt or prompt
        self._output += output

    def read(self, start: int, end: int, finished: bool) -> np.ndarray:
        """The rows that came with output tokens `start` to `end`, as an array of their own."""
        routing = self._routing
        low, high = (max(0, token - 1) * routing.row_bytes for token in (start, end))
        rows = bytearray(self._prompt if start == 0 and (end or finished) else b"")
        rows += self._output[low:high]
        return np.frombuffer(rows, routing.dtype).reshape(-1, routing.layers, routing.top_k)


def mask_bytes(rows: PackedRecords, row_format: RowFormat) -> np.ndarray:
    """The bytes that each row's mask takes."""
    records = np.frombuffer(bytes(rows.gathered), row_format.unmasked)
    sizes = records["mask_size"] if row_format.mask_bound else np.zeros(len(records))
    return np.minimum(sizes, row_format.mask_width).astype(np.int64) * WORD_BYTES


def first_rows(rows: PackedRecords, row_format: RowFormat, count: int) -> PackedRecords:
    return PackedRecords(
        rows.gathered[: count * row_format.unmasked.itemsize],
        rows.masks[: mask_bytes(rows, row_format)[:count].sum()],
        rows.direct[: count * row_format.direct.itemsize],
    )


def scores(columns: Columns, start: int = 0) -> Scores | None:
    if "score" not in columns:
        return None
    return Scores(
        token_ids=columns["token"][start:],
        logprobs=columns["score"][start:],
        ranks=columns["rank"][start:],
        top_token_ids=columns["top_ids"][start:],
        top_logprobs=columns["top_scores"][start:],
        top_ranks=columns["top_ranks"][start:],
    )


def sampling_mask(columns: Columns, row_format: RowFormat) -> SamplingMask | None:
    if not row_format.mask_bound:
        return None
    return SamplingMask(
        sizes=columns["mask_size"],
        words=columns["masks"],
        is_bitmap=row_format.mask_as_bitmap,
        width=row_format.mask_width,
    )


def _unpack(data: bytearray, record: np.dtype, start: int, end: int) -> dict[str, np.ndarray]:
    if not record.names:
        return {}
    columns = {
        name: np.empty((end - start, *record[name].shape), record[name].base)
        for name in record.names
    }
    step = max(1, _COPY_BYTES // record.itemsize)
    for first in range(start, end, step):
        last = min(end, first + step)
        # The slice is a copy. A view would stop the engine's thread from growing the bytearray.
        records = np.frombuffer(data[first * record.itemsize : last * record.itemsize], record)
        for name, column in columns.items():
            column[first - start : last - start] = records[name]
    return columns
