"""The array in which an `OutputBuffer` keeps the records of plain decode steps, by slot.

Adding a record to its sequence touches a dozen Python objects that have left the processor's cache
since the last step. For 256 sequences that takes as long as all the rest of a core's step.
Most records only add a token that nobody is waiting for, so they are copied here all at once.
"""

import numpy as np

from tokenshard.protocol.plan import Readout, RowKind
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import Paged
from tokenshard.scheduler.sequence import RunningSequence
from tokenshard.utils import LastResult

_MAX_RECORDS, _MAX_RECORD_WORDS = 128, 256  # These bound a slot's memory at 128 KiB.
_MIN_SEQUENCES = 8  # For fewer, the array operations take longer than the Python that they save.


class SlotRecords:
    """Each kept record has drawn one token, which has not ended its sequence."""

    def __init__(self, setup: WorkerSetup) -> None:
        shape, slots = setup.decode_shape, setup.config.max_num_seqs
        # Drafts, canvases and routed experts need bookkeeping after every step.
        draws_one_token = shape.kind is RowKind.SAMPLE and shape.rows == 1
        self._is_used = draws_one_token and not setup.config.enable_return_routed_experts
        self._has_window = any(isinstance(s, Paged) and s.window for s in setup.states.values())
        # [slots, records, words]. It grows as wide as the widest record. `keep` writes every
        # record before it knows which to keep, so each slot has a spare row.
        self._records = np.empty((slots, _MAX_RECORDS + 1, 0), np.int32)
        self._counts = np.zeros(slots, np.int64)
        self._limits = np.zeros(slots, np.int64)
        # For each token id, the number of open sequences that it would stop.
        self._stops = np.zeros(setup.spec.vocab_size, np.int32)
        self._open: dict[RunningSequence, list[int]] = {}  # with their stop ids
        self._batch_size = 0
        self._indices = LastResult(_indices)

    def open(self, running: RunningSequence) -> None:
        """Keep a decoding sequence's next records, up to the first that needs more than that."""
        sequence = running.sequence
        if not self._is_used or self._batch_size < _MIN_SEQUENCES or sequence.trace:
            return
        layout = sequence.group.output_format.layout
        limit = min(sequence.due_at, sequence.max_tokens) - len(sequence.tokens) - 1
        if self._has_window:  # The prefix cache can take blocks late, but a window must free them.
            limit = min(limit, running.confirm_at - sequence.length)
        if limit < 1 or layout.direct_bytes or layout.words > _MAX_RECORD_WORDS:
            return
        self._limits[running.slot] = min(limit, _MAX_RECORDS)
        # A checkpoint may name an EOS id that its model cannot draw.
        stop_ids = [token for token in sequence.stop_ids if 0 <= token < len(self._stops)]
        self._open[running] = stop_ids
        for token in stop_ids:
            self._stops[token] += 1
        if (wider := layout.words - self._records.shape[2]) > 0:
            self._records = np.pad(self._records, [(0, 0), (0, 0), (0, wider)])

    def keep(self, readouts: list[Readout], starts: list[int], words: memoryview) -> list[bool]:
        """Keep those of a step's records that can wait. Says for each readout whether it was kept.

        `starts` has the word at which each readout's records begin.
        """
        self._batch_size = len(readouts)
        if not (self._open and readouts):
            return [False] * len(readouts)
        slots, indices = self._indices(readouts, starts, self._records.shape[2])
        records = np.frombuffer(words, np.int32).take(indices, mode="clip")
        counts = self._counts[slots]
        may_stop = self._stops.take(records[:, TOKEN_WORD], mode="clip")
        is_kept = (counts < self._limits[slots]) & ((records[:, STATUS_WORD] | may_stop) == 0)
        self._records[slots, counts] = records
        self._counts[slots] = counts + is_kept
        kept: list[bool] = is_kept.tolist()
        return kept

    def close(self, running: RunningSequence) -> bool:
        """Move a sequence's records into it, and keep no more. Returns False if it had none."""
        if (stop_ids := self._open.pop(running, None)) is None:
            return False
        for token in stop_ids:
            self._stops[token] -= 1
        slot, sequence = running.slot, running.sequence
        records = self._records[slot, : self._counts[slot]]
        self._counts[slot] = self._limits[slot] = 0
        words, mask_start, mask_size_at, _ = sequence.group.output_format.layout
        sequence.tokens += records[:, TOKEN_WORD].tolist()
        sequence.rows.gathered += records[:, :mask_start].tobytes()
        if mask_start < words:
            is_used = np.arange(words - mask_start) < records[:, mask_size_at, None]
            sequence.rows.masks += records[:, mask_start:words][is_used].tobytes()
        return len(records) > 0


def _indices(
    readouts: list[Readout], starts: list[int], width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each readout's slot, and the indices of `width` words from its first, even past its end."""
    slots = np.array([readout.slot for readout in readouts])
    return slots, np.array(starts[:-1])[:, None] + np.arange(width)
