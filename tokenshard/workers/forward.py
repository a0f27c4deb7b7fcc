"""The forward pass, recorded once and then replayed, so that a step runs no Python for a layer.

A recording holds addresses: of its inputs, the weights and the state. So a step copies its inputs
into fixed buffers, and whoever frees the weights or the state drops the recordings first.

A CUDA graph runs a fixed number of rows, so there is one for each bucket of row counts. The rows
that fill up a bucket are one-token sequences in a slot and a block of their own. Exact kernels give
a row the same bits whatever its neighbours, so the padding changes nothing. Kernels read lengths on
the device, so one graph serves any mix of prompts and decodes. Steps that only decode have graphs
of their own, in finer buckets and without the launches that only a prompt needs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenshard.api.speculation import Method
from tokenshard.kernels.interface import Batch, Replay, Work
from tokenshard.layers.context import Context
from tokenshard.protocol.plan import Readout
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import LastResult
from tokenshard.workers.adapters import AdapterSlots

# A larger step computes for so long that Python's share of it is negligible.
MAX_RECORDED_ROWS, MAX_DECODE_ROWS = 2048, 512
DECODE_BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, MAX_DECODE_ROWS, 32))
PROMPT_BUCKETS = (64, *range(128, MAX_RECORDED_ROWS, 128))


class _Bucket(NamedTuple):
    """The largest batch that a recording serves."""

    rows: int
    sequence_rows: int  # of one sequence
    sequences: int  # those that pad it included


class PaddedRows(NamedTuple):
    """Rows that draw tokens, and padding. For one bucket they have the same addresses each step."""

    hidden: Tensor  # [rows, hidden]
    slots: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]
    is_adapted: bool = False  # A bucket has a second recording, for steps with LoRA adapters.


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
        adapters: AdapterSlots | None = None,
    ) -> None:
        """`model` is a `Transformer` or an `MTPLayer`, which `takes_hidden` as diffusion does."""
        kernels, device = context.kernels, context.device
        self._model, self._kernels, self._setup, self._device = model, kernels, setup, device
        config = setup.config
        most = min(config.max_num_batched_tokens, MAX_RECORDED_ROWS)
        self.max_decode_rows = min(config.max_num_seqs * setup.decode_rows, most, MAX_DECODE_ROWS)
        if kernels.REPLAYS_FEWER_ROWS:
            self._buckets = [_Bucket(most, most, most)]
        else:
            self._buckets = _graph_buckets(setup, self.max_decode_rows, most)
        self._replays: dict[tuple[_Bucket, bool], Replay] = {}  # with adapters, and without
        self._adapters = adapters
        self._padding_slot, self._decode_rows = config.max_num_seqs, setup.decode_rows
        self._first_rows = LastResult(self._first_rows_of_buffers)
        self.padded: PaddedRows | None = None  # of the last call, if it replayed a decode step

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
        adapted: bool = False,
    ) -> Tensor:
        """Final hidden states [rows, hidden], which the next call may overwrite.

        If `readouts` are given, the states of all other rows may be left at zero. Only an
        `adapted` pass applies the rows' LoRA adapters, so that others pay nothing for them.
        """
        self._read_rows.clear()
        only_decodes = batch.max_rows <= self._decode_rows
        if readouts is None or self._all_rows_are_read or only_decodes:
            return self._run(tokens, batch, hidden, adapted)
        read = {row for r in readouts for row in range(r.first_row, r.first_row + r.rows)}
        self._read_rows += sorted(read) or [0]  # An empty list would stand for all rows.
        batch = dataclasses.replace(batch, read_rows=self._read_rows)
        states = self._run(tokens, batch, hidden, adapted)
        if len(states) == len(tokens):
            return states
        whole = states.new_zeros(len(tokens), states.shape[1])
        whole[self._read_rows] = states
        return whole

    def decode_bucket(self, rows: int) -> int:
        """The size that a decode step of up to `max_decode_rows` is padded to."""
        return next(bucket.rows for bucket in self._buckets if rows <= bucket.rows)

    def _run(self, tokens: Tensor, batch: Batch, hidden: Sequence[Tensor], adapted: bool) -> Tensor:
        rows, self.padded = len(tokens), None
        fitting = (b for b in self._buckets if rows <= b.rows and batch.max_rows <= b.sequence_rows)
        if not self._replays or not (bucket := next(fitting, None)):
            return self._call_model(tokens, batch, hidden, adapted)
        size = rows if self._kernels.REPLAYS_FEWER_ROWS else bucket.rows
        padded = self._pad(tokens, batch, size)
        for buffer, states in zip(self._hidden, hidden, strict=True):
            buffer[:rows] = states
        output = self._replays[bucket, adapted](size)
        if bucket.sequence_rows == self._decode_rows:
            self.padded = PaddedRows(output, padded.slots, padded.positions, adapted)
        return output[:rows]

    @torch.inference_mode()
    def record(self) -> None:
        """Make the recordings if they are missing. All ranks call this together, between steps."""
        if self._replays or self._setup.config.enforce_eager:
            return
        self._pad(self._tokens[:0], self._batch(_Bucket(0, 0, 0)), len(self._tokens))
        # The largest goes first, so that the others fit in its memory.
        kinds = sorted(
            itertools.product(self._buckets, {False, bool(self._adapters)}), reverse=True
        )
        replays = self._kernels.record([self._work(*kind) for kind in kinds], self._device)
        self._replays = dict(zip(kinds, replays, strict=True))

    def drop_recordings(self) -> None:
        self._replays, self.padded = {}, None

    def _pad(self, tokens: Tensor, batch: Batch, rows: int) -> Batch:
        """Fill so many rows of the buffers, with this batch and then with padding."""
        padded_tokens, padded = self._first_rows(rows)
        self._kernels.pad_batch(tokens, batch, padded_tokens, padded, self._padding_slot)
        return padded

    def _first_rows_of_buffers(self, rows: int) -> tuple[Tensor, Batch]:
        return self._tokens[:rows], self._batch(_Bucket(rows, rows, rows))

    def _batch(self, bucket: _Bucket) -> Batch:
        return Batch(
            slots=self._slots[: bucket.rows],
            positions=self._positions[: bucket.rows],
            row_starts=self._row_starts[: bucket.sequences + 1],
            max_rows=bucket.sequence_rows,
            read_rows=self._read_rows,
            max_length=self._setup.max_reserved_len,
        )

    def _call_model(
        self, tokens: Tensor, batch: Batch, hidden: Sequence[Tensor], adapted: bool
    ) -> Tensor:
        if not (adapted and self._adapters):
            return self._model(tokens, batch, *hidden)
        with self._adapters.applied(batch.slots):
            return self._model(tokens, batch, *hidden)

    def _work(self, bucket: _Bucket, adapted: bool) -> Work:
        tokens, batch = self._tokens[: bucket.rows], self._batch(bucket)
        hidden = [buffer[: bucket.rows] for buffer in self._hidden]
        # Each run gets a new batch. Otherwise the recording would miss the launches whose results
        # the warm-up run left in `Batch.shared`.
        return lambda: self._call_model(tokens, dataclasses.replace(batch), hidden, adapted)


def _graph_buckets(setup: WorkerSetup, most_decoding: int, most: int) -> list[_Bucket]:
    """A step takes the first of these that it fits."""
    sizes = [*(rows for rows in DECODE_BUCKETS if rows < most_decoding), most_decoding]
    buckets = [_Bucket(rows, setup.decode_rows, rows) for rows in sizes]
    sizes = [*(rows for rows in PROMPT_BUCKETS if rows < most), most]
    for fewer, rows in itertools.pairwise([0, *sizes]):
        # Kernels start programs for each sequence that a batch may have, so the bound saves time.
        sequences = min(rows, setup.config.max_num_seqs + rows - fewer - 1)
        if rows > setup.decode_rows:
            buckets.append(_Bucket(rows, rows, sequences))
    return buckets
