"""Collectives through shared memory, for the CPU ranks of one machine.

A decode step has four gathers a layer, and gloo takes longer for one than the layer takes to
compute. Here a gather of columns is an operation of the recorded forward pass, like any kernel.
Only bytes move, so no bit changes.
"""

import contextlib
import itertools
import logging
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard.collectives import shared_memory
from tokenshard.collectives.group import Group
from tokenshard.collectives.torch_group import CollectiveError, as_bytes
from tokenshard.kernels.cpu import exchange, recording
from tokenshard.kernels.cpu.waiting import LINE_WORDS

logger = logging.getLogger(__name__)

SLOT_BYTES = 256 << 10  # Larger blocks go in several rounds, so that the slots stay in the caches.
MAX_CHANNELS = 8  # More threads than this would not copy any faster.

_CPU = torch.device("cpu")


class LocalGroup:
    """`memory` has `nbytes(size, channels)` bytes, which start as zeros and which all ranks map."""

    def __init__(self, memory: Tensor, rank: int, size: int, channels: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        slots, counters = np.split(memory.numpy(), [2 * channels * size * SLOT_BYTES])
        lines = counters.view(np.int64).reshape(-1, LINE_WORDS)
        self._channels = exchange.Channels(
            slots=slots.view(np.float32).reshape(channels, 2, size, -1),
            arrivals=lines[1:].reshape(channels, size, LINE_WORDS),
            is_broken=lines[0, :1],
            rank=rank,
            patience=int(min(timeout * 1e6, 2**62)),
        )
        # The collectives that Python runs use the first channel alone.
        self._slots, self._arrivals = self._channels.slots[0].view(np.uint8), lines[1 : 1 + size]

    @staticmethod
    def nbytes(size: int, channels: int) -> int:
        return 2 * channels * size * SLOT_BYTES + (1 + channels * size) * LINE_WORDS * 8

    @property
    def collectives(self) -> int:
        """Counts the barriers entered. A rank that holds the others up has the lowest count."""
        return int(self._channels.arrivals[:, self.rank, 0].sum())

    def gather_columns(self, x: Tensor, widths: Sequence[int], runs: int) -> Tensor:
        joined = exchange.gather_columns(self._channels, x, widths, runs)
        recording.check_afterwards(self._check)
        return joined

    def all_gather(self, block: Tensor) -> Tensor:
        gathered = block.new_empty((self.size, *block.shape))
        mine, out = as_bytes(block).numpy(), as_bytes(gathered).numpy()
        for start in range(0, len(mine), SLOT_BYTES):
            slots, piece = self._next_slots(), mine[start : start + SLOT_BYTES]
            slots[self.rank, : len(piece)] = piece
            self._barrier()
            out.reshape(self.size, -1)[:, start : start + SLOT_BYTES] = slots[:, : len(piece)]
        return gathered

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        arrived, room = flat.new_empty(sum(receive)), SLOT_BYTES // self.size
        leaving, coming = _pieces(flat, send), _pieces(arrived, receive)
        coming[self.rank][:] = leaving[self.rank]
        peers = [peer for peer in range(self.size) if peer != self.rank]
        # A rank knows only its own counts, but all must go through the same number of rounds.
        longest = self.all_gather(torch.tensor(max(len(leaving[peer]) for peer in peers)))
        for start in range(0, max(longest.tolist()), room):
            slots = self._next_slots()
            for peer in peers:
                piece = leaving[peer][start : start + room]
                slots[self.rank, peer * room :][: len(piece)] = piece
            self._barrier()
            for peer in peers:
                piece = coming[peer][start : start + room]
                piece[:] = slots[peer, self.rank * room :][: len(piece)]
        return arrived

    def all_reduce(self, block: Tensor) -> Tensor:
        return self.all_gather(block).sum(0)

    def _next_slots(self) -> np.ndarray:
        """uint8 [ranks, SLOT_BYTES], for the round that the next barrier belongs to."""
        return self._slots[self._arrivals[self.rank, 0] % 2]

    def _barrier(self) -> None:
        channels = self._channels
        exchange.barrier(self._arrivals, channels.is_broken, self.rank, channels.patience)
        self._check()

    def _check(self) -> None:
        if self._channels.is_broken[0]:
            raise CollectiveError(f"a rank did not reach a collective within {self._timeout:g} s")


def with_shared_memory(group: Group, node: str, timeout: float) -> Group:
    """A `LocalGroup` if all ranks are on one `node` and can map one buffer, and else `group`.

    All ranks call this together, and make the same choice. `timeout` bounds each wait for a rank.
    """
    place = zlib.crc32(f"{node} {shared_memory.domain(_CPU)}".encode())
    places, threads = group.all_gather(torch.tensor([place, torch.get_num_threads()])).T.tolist()
    if group.size == 1 or len(set(places)) > 1:
        return group
    channels = min(*threads, MAX_CHANNELS)
    nbytes, memory = LocalGroup.nbytes(group.size, channels), None
    # Rank 0 keeps the buffer's handle valid until every rank has reported.
    with contextlib.ExitStack() as stack:
        handle = bytes(shared_memory.HANDLE_BYTES)
        if group.rank == 0:
            with _unless_refused(group):
                memory, handle = stack.enter_context(shared_memory.create(nbytes, _CPU))
        handle = bytes(group.all_gather(torch.tensor(list(handle), dtype=torch.uint8))[0].tolist())
        if group.rank > 0 and any(handle):
            with _unless_refused(group):
                memory = stack.enter_context(shared_memory.attach(handle, nbytes, _CPU))
        have_mapped = group.all_gather(torch.tensor(memory is not None))
    if memory is None or not have_mapped.all():
        return group
    return LocalGroup(memory, group.rank, group.size, channels, timeout)


@contextlib.contextmanager
def _unless_refused(group: Group) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("rank %d cannot share memory, so the ranks use gloo: %s", group.rank, error)


def _pieces(flat: Tensor, counts: Sequence[int]) -> list[np.ndarray]:
    """The bytes of each run of `counts` elements."""
    data, size = as_bytes(flat).numpy(), flat.element_size()
    ends = itertools.accumulate((count * size for count in counts), initial=0)
    return [data[start:stop] for start, stop in itertools.pairwise(ends)]
