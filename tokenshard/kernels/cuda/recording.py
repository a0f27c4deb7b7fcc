"""Recordings as CUDA graphs. torch's allocator plans their buffers, in a pool of their own."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch, Capture, Layer, Replay, Work

REPLAYS_FEWER_ROWS = False


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def __call__(self, rows: int) -> Tensor:
        self.graph.replay()
        return self.output[:rows]


class _GraphPool:
    """Graphs that share their scratch memory, which they can because they share a stream too."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._device = torch.cuda.graph_pool_handle(), device
        self.stream = _capture_stream(device)

    def __call__(self, work: Work) -> Replay:
        # Unlike `torch.cuda.graph`, this never waits for the device.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            with _own_generator_state(self._device):
                # Other threads, such as NCCL's watchdog or a trainer's, may use CUDA meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                return _Graph(graph, work())
            finally:
                graph.capture_end()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals out 32 streams in turn, so a new one at each wake would soon be someone's."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_generator_state(device: torch.device) -> Iterator[None]:
    """A capture locks the random state that it begins with, and a trainer's dropout needs that."""
    generator = torch.cuda.default_generators[device.index]
    shared = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(shared)


def capturer(device: torch.device) -> Capture:
    return _GraphPool(device)


def record(works: Sequence[Work], device: torch.device) -> list[Replay]:
    # Loading a kernel, linking NCCL ranks and setting up cuBLAS cannot be captured, so each work
    # runs once beforehand. Its memory then goes back, for the graphs' pool to take.
    capture = _GraphPool(device)
    capture.stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(capture.stream):
        for work in works:
            work()
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return [capture(work) for work in works]


def keep_read_rows(batch: Batch, *tensors: Tensor) -> tuple[Batch, list[Tensor]]:
    """All rows stay: a graph fixes their count, and attention takes a sequence's rows in runs."""
    return batch, list(tensors)


def run_torch(function: Layer, x: Tensor, width: int) -> Tensor:
    """A graph captures torch's kernels and NCCL's collectives just as it does ours."""
    return function(x)
