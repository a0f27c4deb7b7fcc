"""Keeps the records of a prompt or a choice as they arrive, and unpacks them only when read."""

import array
import functools
from collections.abc import Callable, Mapping

import msgspec
import numpy as np

from tokenshard.api.outputs import SamplingMask, Scores
from tokenshard.protocol.records import WORD_BYTES, RowFormat

Columns = Mapping[str, np.ndarray]

_COPY_BYTES = 2**20  # copied at a time, since a copy holds the GIL and so stops the engine's thread
_PADDED = "mask_ids", "mask_words"
_MASK_WORD = np.dtype([("masks", np.int32)])


class NewRows(msgspec.Struct, gc=False):
    """Rows on their way from a log in a scheduler process to the same log in the driver."""

    rows: int
    gathered: bytearray
    direct: bytearray
    masks: bytearray
    mask_ends: list[int]  # in words of `masks`


class RowLog:
    """Rows are only ever appended, so another thread may read the earlier ones without a lock."""

    def __init__(
        self, row_format: RowFormat, on_append: Callable[[int], None] | None = None
    ) -> None:
        """`on_append` is called after each append, with the bytes of the masks that it added."""
        self.format, self._on_append = row_format, on_append
        self.rows = 0
        self.words = row_format.words
        self.direct_bytes = row_format.direct.itemsize
        self._gathered, self._direct = bytearray(), bytearray()
        # A mask arrives padded to its greatest possible width, and is kept apart without padding.
        self._masks = bytearray()
        self._mask_offsets = array.array("q", [0])
        self._mask_place = _mask_place(row_format) if row_format.mask_bound else None

    def append(self, gathered: memoryview, direct: memoryview | None, rows: int) -> None:
        """Keep `rows` gathered records, given as words, and as many from the start of `direct`."""
        before = len(self._masks)
        if self._mask_place:
            size_at, first, last = self._mask_place
            start, total = 0, len(gathered)
            while start < total:
                size, mask = gathered[start + size_at], start + first
                self._masks += gathered[mask : mask + size if size < last - first else start + last]
                self._mask_offsets.append(len(self._masks) // WORD_BYTES)
                self._gathered += gathered[start:mask]
                if last < self.words:
                    self._gathered += gathered[start + last : start + self.words]
                start += self.words
        else:
            self._gathered += gathered
        if direct is not None:
            self._direct += direct[: rows * self.direct_bytes]
        self._count(rows, len(self._masks) - before)

    def append_array(self, records: np.ndarray) -> None:
        """Like `append` with no direct records, but faster for many: int32 [rows, words]."""
        before = len(self._masks)
        if self._mask_place:
            size_at, first, last = self._mask_place
            sizes = np.minimum(records[:, size_at], last - first)
            self._masks += records[:, first:last][np.arange(last - first) < sizes[:, None]].data
            ends = sizes.cumsum(dtype=np.int64) + self._mask_offsets[-1]
            self._mask_offsets.frombytes(ends.tobytes())
            records = np.concatenate([records[:, :first], records[:, last:]], axis=1)
        self._gathered += records.tobytes()
        self._count(len(records), len(self._masks) - before)

    def take(self) -> NewRows:
        """Give up the rows that are held. `rows` goes on counting them, and none can be read."""
        count = len(self._gathered) // _without_mask(self.format).itemsize
        ends = self._mask_offsets[1:].tolist()
        taken = NewRows(count, self._gathered, self._direct, self._masks, ends)
        self._gathered, self._direct, self._masks = bytearray(), bytearray(), bytearray()
        del self._mask_offsets[1:]
        return taken

    def put(self, new: NewRows) -> None:
        """Append what `take` returned."""
        start = len(self._masks) // WORD_BYTES
        self._gathered += new.gathered
        self._direct += new.direct
        self._masks += new.masks
        self._mask_offsets.extend([start + end for end in new.mask_ends])
        self._count(new.rows, len(new.masks))

    def columns(self, start: int = 0, end: int | None = None) -> Columns:
        """Each output's values in rows `start` to `end`, as arrays of their own."""
        end = self.rows if end is None else end
        columns = _unpack(self._gathered, _without_mask(self.format), start, end)
        columns |= _unpack(self._direct, self.format.direct, start, end)
        if self.format.mask_bound:
            offsets = self._mask_offsets
            columns |= _unpack(self._masks, _MASK_WORD, offsets[start], offsets[end])
        return columns

    def _count(self, rows: int, mask_bytes: int) -> None:
        self.rows += rows
        if self._on_append:
            self._on_append(mask_bytes)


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
        width=min(row_format.mask_bound, row_format.bitmap_words),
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


@functools.lru_cache(maxsize=4096)
def _without_mask(row_format: RowFormat) -> np.dtype:
    record = row_format.gathered
    return np.dtype([(name, record[name]) for name in record.names or () if name not in _PADDED])


@functools.lru_cache(maxsize=4096)
def _mask_place(row_format: RowFormat) -> tuple[int, int, int]:
    """The words of a record at which its mask's size stands, and its mask begins and ends."""
    fields = row_format.gathered.fields
    assert fields is not None
    mask, start = next(fields[name][:2] for name in _PADDED if name in fields)
    size = fields["mask_size"][1]
    return size // WORD_BYTES, start // WORD_BYTES, (start + mask.itemsize) // WORD_BYTES
