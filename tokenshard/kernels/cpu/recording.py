"""Recordings as tables of operations, cut wherever torch has to run, as for gloo.

The model's operations get their outputs from `activations` and start through `launch`. Like
kernels under a CUDA graph's capture, they run at once unless their thread is recording. Each reads
its row count when it runs, so one recording serves every step that fits its buffers.
"""

import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenshard.kernels.cpu import compiling, memory, table
from tokenshard.kernels.cpu.jit import threads
from tokenshard.kernels.interface import Batch, Layer, Replay, Work

REPLAYS_FEWER_ROWS = True

# A step runs part of a recording on some rows, and returns how many rows remain.
_Step = Callable[[int], int]
_Rows = list[tuple[table.Operation, list[int]]]  # of a table whose operations may not be compiled
_recorder: contextvars.ContextVar["_Recorder | None"] = contextvars.ContextVar(
    "recorder", default=None
)


def activations(rows: int, width: int) -> Tensor:
    """float32 [rows, width] for an operation to write."""
    recorder = _recorder.get()
    return recorder.buffers.take(rows, width) if recorder else memory.empty(rows, width)


def optional(vector: Tensor | None) -> np.ndarray:
    """A float32 vector as an operand, which is empty if there is none."""
    return np.empty(0, np.float32) if vector is None else vector.numpy()


def launch(function: Any, rows: int, *operands: table.Operand) -> None:
    """Run or record the helper `function(part, parts, rows, *operands)` for `threads()` parts."""
    if recorder := _recorder.get():
        recorder.add_operation(function, operands)
    elif rows:
        table.run(table.assemble([table.encode(function, operands)]), threads(), rows)


def check_afterwards(check: Callable[[], None]) -> None:
    """Call `check` now, or at the end of each replay. An operation cannot raise an error itself."""
    if recorder := _recorder.get():
        recorder.checks.add(check)
    else:
        check()


def run_torch(function: Layer, x: Tensor, width: int) -> Tensor:
    recorder = _recorder.get()
    return recorder.add_torch_call(function, x, width) if recorder else function(x)


def keep_read_rows(batch: Batch, *tensors: Tensor) -> tuple[Batch, list[Tensor]]:
    sources = batch.slots, batch.positions, *tensors
    if recorder := _recorder.get():
        slots, positions, *kept = recorder.add_selection(batch.read_rows, sources)
    else:
        slots, positions, *kept = (source[batch.read_rows or ...] for source in sources)
    return dataclasses.replace(batch, slots=slots, positions=positions), kept


def reads_blocks(width: int) -> bool:
    """Never: a block's offset would depend on the row count, which a recording leaves open."""
    return False


def capturer(device: torch.device) -> None:
    """There is no capturer, because only this backend's own operations can be recorded."""


def record(works: Sequence[Work], device: torch.device) -> list[Replay]:
    replays: list[Replay] = []
    for work in works:
        recorder = _Recorder()
        token = _recorder.set(recorder)
        try:
            with _NoTorchArithmetic():
                output = work()
        finally:
            _recorder.reset(token)
        replays.append(recorder.finish(output))
    return replays


def expect(work: Callable[[], object]) -> None:
    """Have the operations that `work` launches compiled with the next recording's. None runs."""
    token = _recorder.set(recorder := _Recorder())
    try:
        work()
    finally:
        _recorder.reset(token)
    compiling.expected.update(dict.fromkeys(recorder.operations()))


@dataclasses.dataclass(frozen=True)
class _Recording:
    steps: list[_Step]
    output: Tensor
    arrays: list[np.ndarray]  # The tables hold the addresses of these arrays.
    checks: set[Callable[[], None]]

    def __call__(self, rows: int) -> Tensor:
        for step in self.steps:
            rows = step(rows)
        for check in self.checks:
            check()
        return self.output[:rows]


class _Recorder:
    def __init__(self) -> None:
        self.buffers = _BufferPlan()
        self.checks: set[Callable[[], None]] = set()
        self._steps: list[_Step | _Rows] = []
        self._arrays: list[np.ndarray] = []
        self._table: _Rows = []  # the operations since the last torch call

    def add_operation(self, function: Any, operands: Sequence[table.Operand]) -> None:
        self._table.append(table.encode(function, operands))
        self._arrays += [self.buffers.alias(x) for x in operands if isinstance(x, np.ndarray)]

    def add_torch_call(self, function: Layer, x: Tensor, width: int) -> Tensor:
        self._end_table()
        out = self.buffers.take(len(x), width)
        source, target = (torch.from_numpy(self.buffers.alias(t.numpy())) for t in (x, out))
        self._steps.append(lambda rows: len(target[:rows].copy_(function(source[:rows]))))
        return out

    def add_selection(self, chosen: list[int], sources: Sequence[Tensor]) -> list[Tensor]:
        """Record a step that keeps the rows that `chosen` lists at each replay, or all if none."""
        self._end_table()
        outs = [self._room_for(x) for x in sources]
        pairs = [
            [self.buffers.alias(x.numpy()) for x in pair]
            for pair in zip(sources, outs, strict=True)
        ]

        def select(rows: int) -> int:
            for source, target in pairs:
                target[: len(chosen) or rows] = source[chosen or slice(rows)]
            return len(chosen) or rows

        self._steps.append(select)
        return outs

    def operations(self) -> list[table.Operation]:
        self._end_table()
        tables = [step for step in self._steps if isinstance(step, list)]
        return [operation for rows in tables for operation, _ in rows]

    def finish(self, output: Tensor) -> _Recording:
        compiling.compile_together(self.operations())
        steps = [_as_step(step) if isinstance(step, list) else step for step in self._steps]
        return _Recording(steps, output, self._arrays, self.checks)

    def _room_for(self, x: Tensor) -> Tensor:
        if x.ndim == 1:
            return torch.from_numpy(x.numpy().copy())
        return self.buffers.take(*x.view(torch.float32).shape).view(x.dtype)

    def _end_table(self) -> None:
        if self._table:
            self._steps.append(self._table)
            self._table = []


def _as_step(rows: _Rows) -> _Step:
    return functools.partial(_run_table, table.assemble(rows), threads())


def _run_table(operations: np.ndarray, parts: int, rows: int) -> int:
    table.run(operations, parts, rows)
    return rows


class _BufferPlan:
    """Gives each output the smallest buffer whose last contents nothing refers to any more."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []
        self._free: set[int] = set()

    def take(self, rows: int, width: int) -> Tensor:
        fitting = [i for i in self._free if self._buffers[i].size >= rows * width]
        index = min(fitting, key=lambda i: self._buffers[i].size, default=len(self._buffers))
        if not fitting:
            self._buffers.append(memory.floats(rows * width))
        self._free.discard(index)
        # The tensor and all its views keep this array alive, and nothing else does.
        array = np.ndarray((rows, width), np.float32, self._buffers[index])
        weakref.finalize(array, self._free.add, index)
        return torch.from_numpy(array)

    def alias(self, array: np.ndarray) -> np.ndarray:
        """The same memory, by a reference that does not keep a planned buffer from reuse."""
        for buffer in self._buffers:
            if 0 <= (offset := array.ctypes.data - buffer.ctypes.data) < buffer.nbytes:
                return np.ndarray(array.shape, array.dtype, buffer, offset)
        return array


class _NoTorchArithmetic(TorchFunctionMode):
    """A torch call would run once, on empty buffers, and be missing from every replay."""

    _HARMLESS = "__get__", "__len__", "is_contiguous", "numpy", "view"

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in self._HARMLESS:
            raise RuntimeError(
                f"torch's {function.__name__} cannot be recorded: use a kernel, or run_torch"
            )
        return function(*args, **kwargs or {})
