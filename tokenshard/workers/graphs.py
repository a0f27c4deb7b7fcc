"""The decode forward pass as CUDA graphs, one for each bucket of row counts.

A graph holds addresses: of its inputs, the weights and the KV cache. So a step copies its inputs
into fixed buffers, and whoever replaces the weights or the cache drops the graphs first.

Rows that fill up a bucket are one-token sequences in a slot and a KV block of their own. Exact
kernels give a row the same bits whatever its neighbours, so the real rows cannot tell.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch, KVCache
from tokenshard.schema.config import EngineConfig
from tokenshard.schema.workers import WorkerSetup
from tokenshard.workers.kv_cache import PagedCache
from tokenshard.workers.sequences import Sequences

MAX_ROWS = 512  # a larger step keeps the GPU busy for longer than its launches take
BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, MAX_ROWS, 32))

Model = Callable[[Tensor, Batch, Sequence[KVCache]], Tensor]
Work = Callable[[], object]


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def __call__(self, works: Iterable[Work]) -> Iterator[Work]:
        """A graph's replay for each work. They never run at once, so they share their memory."""
        pool, main = torch.cuda.graph_pool_handle(), torch.cuda.current_stream(self._device)
        for work in works:
            # Loading a kernel, linking NCCL ranks and setting up cuBLAS cannot be captured.
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                work()
            main.wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog or a trainer's, may use CUDA meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                work()
            yield graph.replay


def recorder_for(config: EngineConfig, device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" and not config.enforce_eager else None


class Forward:
    """Runs the model: from a graph if there is one for the step, and else eagerly.

    The choice follows from the plan alone, so all ranks replay the same graph, as NCCL requires.
    """

    def __init__(
        self,
        model: Model,
        cache: PagedCache,
        sequences: Sequences,
        setup: WorkerSetup,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._model, self._cache, self._sequences = model, cache, sequences
        config = setup.config
        self._record = recorder_for(config, device)
        self._max_rows, self._max_length = 1 + config.num_speculative_tokens, setup.max_model_len
        most = min(config.max_num_seqs * self._max_rows, config.max_num_batched_tokens, MAX_ROWS)
        self._buckets = [*(rows for rows in BUCKETS if rows < most), most]
        self._graphs: dict[int, Work] = {}

        # What every graph reads and writes, from the first row on.
        self._tokens = torch.zeros(most, dtype=torch.int32, device=device)
        self._slots = torch.zeros(most, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._slots)
        self._row_starts = self._slots.new_zeros(most + 1)
        self._hidden = torch.empty(most, setup.spec.hidden_size, dtype=dtype, device=device)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Final hidden states [rows, hidden], which the next call may overwrite."""
        if not self._graphs or batch.max_rows > self._max_rows or len(tokens) > self._buckets[-1]:
            return self._model(tokens, batch, self._cache.layers)
        rows, sequences = len(tokens), len(batch.row_starts) - 1
        bucket = self._buckets[bisect.bisect_left(self._buckets, rows)]
        self._tokens[:rows] = tokens
        self._slots[:rows] = batch.slots
        self._positions[:rows] = batch.positions
        self._row_starts[: sequences + 1] = batch.row_starts
        if sequences < bucket:
            self._pad(rows, sequences, bucket)
        self._graphs[bucket]()
        return self._hidden[:rows]

    @torch.inference_mode()
    def record_graphs(self) -> None:
        """Unless they are there already. All ranks call this together, between steps."""
        if self._record is None or self._graphs:
            return
        self._sequences.block_tables[self._sequences.padding_slot].fill_(self._cache.blocks)
        self._pad(0, 0, self._buckets[-1])
        buckets = self._buckets[::-1]  # the smaller then fit in the largest one's memory
        self._graphs = dict(zip(buckets, self._record(map(self._work, buckets)), strict=True))

    def drop_graphs(self) -> None:
        self._graphs = {}

    def _pad(self, rows: int, sequences: int, bucket: int) -> None:
        """Fill the buffers after these real rows. Sequences that are left over get no rows."""
        self._tokens[rows:bucket].zero_()
        self._positions[rows:bucket].zero_()
        self._slots[rows:bucket].fill_(self._sequences.padding_slot)
        starts = self._row_starts[sequences : bucket + 1]
        torch.arange(rows, rows + len(starts), out=starts).clamp_(max=bucket)

    def _work(self, bucket: int) -> Work:
        model, caches = self._model, self._cache.layers
        tokens, hidden = self._tokens[:bucket], self._hidden[:bucket]
        batch = Batch(
            slots=self._slots[:bucket],
            positions=self._positions[:bucket],
            row_starts=self._row_starts[: bucket + 1],
            block_tables=self._sequences.block_tables,
            max_rows=self._max_rows,
            max_length=self._max_length,
        )
        return lambda: hidden.copy_(model(tokens, batch, caches))
