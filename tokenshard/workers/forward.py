"""The forward pass, recorded once and then replayed, so that a step runs no Python for a layer.

A recording holds addresses: of its inputs, the weights and the state. So a step copies its inputs
into fixed buffers, and whoever frees the weights or the state drops the recordings first.

A CUDA graph runs a fixed number of rows, so there is one for each bucket of row counts. The rows
that fill up a bucket are one-token sequences in a slot and a block of their own. Exact kernels give
a row the same bits whatever its neighbours, so the padding changes nothing.
"""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.api.speculation import Method
from tokenshard.kernels.interface import Batch, Replay, Work
from tokenshard.layers.context import Context
from tokenshard.protocol.plan import Readout
from tokenshard.protocol.setup import WorkerSetup

# A larger step computes for so long that Python's share of it is negligible.
MAX_RECORDED_ROWS, MAX_GRAPH_ROWS = 2048, 512
GRAPH_BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, MAX_GRAPH_ROWS, 32))


class PaddedRows(NamedTuple):
    """A replay's rows, padding included. For one bucket they have the same addresses each step."""

    hidden: Tensor  # [rows, hidden]
    slots: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]


class Forward:
    """Runs the model: by a replay if one fits the step, and else eagerly.

    The choice follows from the plan alone, so all ranks replay the same graph, as NCCL requires.
    """

    def __init__(
        self,
        model: Callable[..., Tensor],
        context: Context,
        setup: WorkerSetup,
        takes_hidden: bool = False,
    ) -> None:
        """`model` is a `Transformer` or an `MTPLayer`, which `takes_hidden` as diffusion does."""
        kernels, device = context.kernels, context.device
        self._model, self._kernels, self._setup, self._device = model, kernels, setup, device
        config = setup.config
        if kernels.REPLAYS_FEWER_ROWS:
            self._sequence_rows = most = min(config.max_num_batched_tokens, MAX_RECORDED_ROWS)
            self._buckets = [most]
        else:  # A graph also fixes how attention is launched, so only decode steps are recorded.
            self._sequence_rows = setup.decode_rows
            decoding = config.max_num_seqs * setup.decode_rows
            most = min(decoding, config.max_num_batched_tokens, MAX_GRAPH_ROWS)
            self._buckets = [*(rows for rows in GRAPH_BUCKETS if rows < most), most]
        self._replays: dict[int, Replay] = {}  # by bucket
        self.max_rows, self._padding_slot = most, config.max_num_seqs
        self.padded: PaddedRows | None = None  # of the last call, if it was a replay

        # Every recording reads these buffers, from their first row on.
        self._tokens = torch.zeros(most, dtype=torch.int32, device=device)
        self._slots = torch.zeros(most, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._slots)
        self._read_rows: list[int] = []
        # Kept routes and an MTP layer read every row, whether or not it has a readout.
        has_mtp = setup.draft is not None and setup.draft.method is Method.MTP
        self._all_rows_are_read = config.enable_return_routed_experts or has_mtp
        self._row_starts = self._slots.new_zeros(most + 1)
        shape, dtype = (most, setup.spec.hidden_size), context.dtype
        self._hidden = [torch.zeros(shape, dtype=dtype, device=device)] if takes_hidden else []

    def __call__(
        self,
        tokens: Tensor,
        batch: Batch,
        *hidden: Tensor,
        readouts: Sequence[Readout] | None = None,
    ) -> Tensor:
        """Final hidden states [rows, hidden], which the next call may overwrite.

        If `readouts` are given, the states of all other rows may be left at zero.
        """
        self._read_rows.clear()
        only_decodes = batch.max_rows <= self._setup.decode_rows
        if readouts is None or self._all_rows_are_read or only_decodes:
            return self._run(tokens, batch, hidden)
        read = {row for r in readouts for row in range(r.first_row, r.first_row + r.rows)}
        self._read_rows += sorted(read) or [0]  # An empty list would stand for all rows.
        states = self._run(tokens, dataclasses.replace(batch, read_rows=self._read_rows), hidden)
        if len(states) == len(tokens):
            return states
        whole = states.new_zeros(len(tokens), states.shape[1])
        whole[self._read_rows] = states
        return whole

    def _run(self, tokens: Tensor, batch: Batch, hidden: Sequence[Tensor]) -> Tensor:
        rows, self.padded = len(tokens), None
        fits_a_replay = batch.max_rows <= self._sequence_rows and rows <= self.max_rows
        if not (self._replays and fits_a_replay):
            return self._model(tokens, batch, *hidden)
        bucket = self._buckets[bisect.bisect_left(self._buckets, rows)]
        size = rows if self._kernels.REPLAYS_FEWER_ROWS else bucket
        padded = self._batch(size)
        self._kernels.pad_batch(tokens, batch, self._tokens[:size], padded, self._padding_slot)
        for buffer, states in zip(self._hidden, hidden, strict=True):
            buffer[:rows] = states
        self.padded = PaddedRows(self._replays[bucket](size), padded.slots, padded.positions)
        return self.padded.hidden[:rows]

    @torch.inference_mode()
    def record(self) -> None:
        """Make the recordings if they are missing. All ranks call this together, between steps."""
        if self._replays or self._setup.config.enforce_eager:
            return
        nothing, padded = self._tokens[:0], self._batch(self.max_rows)
        self._kernels.pad_batch(nothing, self._batch(0), self._tokens, padded, self._padding_slot)
        # The largest goes first, so that the others fit in its memory.
        buckets = self._buckets[::-1]
        replays = self._kernels.record([self._work(bucket) for bucket in buckets], self._device)
        self._replays = dict(zip(buckets, replays, strict=True))

    def drop_recordings(self) -> None:
        self._replays, self.padded = {}, None

    def _batch(self, rows: int) -> Batch:
        return Batch(
            slots=self._slots[:rows],
            positions=self._positions[:rows],
            row_starts=self._row_starts[: rows + 1],
            max_rows=self._sequence_rows,
            read_rows=self._read_rows,
            max_length=self._setup.max_reserved_len,
        )

    def _work(self, bucket: int) -> Work:
        model, tokens, batch = self._model, self._tokens[:bucket], self._batch(bucket)
        hidden = [buffer[:bucket] for buffer in self._hidden]
        # Each run gets a new batch. Otherwise the recording would miss the launches whose results
        # the warm-up run left in `Batch.shared`.
        return lambda: model(tokens, dataclasses.replace(batch), *hidden)
