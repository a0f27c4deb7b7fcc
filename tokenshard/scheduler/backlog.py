"""Keeps the records that nobody is waiting for in one array, until their sequence has news.

Handing a record to its request takes several microseconds of Python, which at hundreds of sequences
is longer than a GPU's step. But most decode steps only add a token to an output that will not be
read before it ends. Their records are copied here all at once, and handed over dozens at a time.
"""

import itertools

import numpy as np

from tokenshard.driver.requests.request import Request
from tokenshard.protocol.plan import Readout, RowKind
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import Paged
from tokenshard.scheduler.sequence import RunningSequence
from tokenshard.scheduler.step import Step
from tokenshard.utils import LastResult

# Of one sequence. These bound the backlog's memory at about 128 KiB a slot.
_MAX_RECORDS, _MAX_RECORD_WORDS, _MAX_STOP_IDS = 128, 256, 8
_MIN_SEQUENCES = 8  # For fewer, the array operations take longer than the Python that they save.


class Backlog:
    """A held record has drawn one token, which has not ended its choice. All arrays are by slot."""

    def __init__(self, setup: WorkerSetup) -> None:
        # Drafts, canvases and routes are accounted for in every step, so they cannot wait.
        draws_one_token = setup.decode_shape.kind is RowKind.SAMPLE and setup.decode_shape.rows == 1
        self._is_used = draws_one_token and not setup.config.enable_return_routed_experts
        self._has_window = any(isinstance(s, Paged) and s.window for s in setup.states.values())
        slots = setup.config.max_num_seqs
        # This grows as wide as the widest record yet. It has room for one that is not held.
        self._records = np.empty((slots, _MAX_RECORDS + 1, 0), np.int32)
        self._counts = np.zeros(slots, np.int64)
        self._limits = np.zeros(slots, np.int64)  # the counts at which there is no more room
        self._stop_ids = np.full((slots, _MAX_STOP_IDS), -1, np.int32)
        self._allowed: set[RunningSequence] = set()
        self._places = LastResult(_places)

    def allow(self, running: RunningSequence, step: Step) -> None:
        """Let a decoding sequence's next records wait, if nothing depends on them."""
        sequence, slot = running.sequence, running.slot
        request, choice = sequence.request, sequence.choice
        if request.is_streamed or not self._is_used or step.sequences < _MIN_SEQUENCES:
            return
        if not _can_wait(request):
            return
        self._allowed.add(running)
        limit = sequence.max_length - sequence.length - 1
        if limit > _MAX_RECORDS:  # Sequences that began together must not all be due in one step.
            limit = -(len(choice.tokens) + slot + 1) % _MAX_RECORDS
        if self._has_window:  # The prefix cache can take blocks late, but a window must free them.
            limit = min(limit, running.confirm_at - sequence.length)
        self._limits[slot] = limit
        stop_ids = [*request.rules.stop_ids]
        self._stop_ids[slot] = stop_ids + [-1] * (_MAX_STOP_IDS - len(stop_ids))
        if (wider := choice.log.words - self._records.shape[2]) > 0:
            self._records = np.pad(self._records, [(0, 0), (0, 0), (0, wider)])

    def hold(self, step: Step, gathered: memoryview) -> list[tuple[int, int]]:
        """Keep the records that can wait, and take their sequences out of `step.scheduled`.

        Returns the other readouts, each as its index and its first word in `gathered`.
        """
        if not (self._allowed and step.readers):
            return list(enumerate(itertools.accumulate([0, *step.record_words])))[:-1]
        width = self._records.shape[2]
        slots, places = self._places(step.plan.readouts, step.record_words, width)
        records = np.frombuffer(gathered, np.int32).take(places, mode="clip")
        counts = self._counts[slots]
        is_due = (counts >= self._limits[slots]) | (records[:, STATUS_WORD] != 0)
        is_due |= (self._stop_ids[slots] == records[:, TOKEN_WORD, None]).any(axis=1)
        is_held = ~is_due
        self._records[slots, counts] = records
        self._counts[slots] = counts + is_held

        for running in itertools.compress(step.readers, is_held.tolist()):
            del step.scheduled[running]
        (due,) = is_due.nonzero()
        return list(zip(due.tolist(), places[due, 0].tolist(), strict=True))

    def flush(self, running: RunningSequence) -> bool:
        """Hand over a sequence's records, and hold no more of them. False if it had none."""
        if running not in self._allowed:
            return False
        self._allowed.remove(running)
        slot = running.slot
        count, self._counts[slot], self._limits[slot] = self._counts[slot], 0, 0
        if not count:
            return False
        choice = running.sequence.choice
        records = self._records[slot, :count, : choice.log.words]
        with running.sequence.request.lock:
            choice.append(records[:, TOKEN_WORD].tolist())
            choice.log.append_array(records)
        return True


def _can_wait(request: Request) -> bool:
    """Whether only a stop id or the length can end a choice, and its records are small."""
    rules = request.rules
    return not (
        request.watcher
        or rules.stop_strings
        or request.may_overflow
        or request.params.trace_decode_token_ids
        or len(rules.stop_ids) > _MAX_STOP_IDS
        or rules.row_format.direct.itemsize
        or rules.row_format.words > _MAX_RECORD_WORDS
    )


def _places(readouts: list[Readout], words: list[int], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each readout's slot, and the places of `width` words from its first, even past its end."""
    starts = np.cumsum([0, *words[:-1]])
    return np.array([readout.slot for readout in readouts]), starts[:, None] + np.arange(width)
