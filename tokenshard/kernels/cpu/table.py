"""A table of operations, and the one compiled loop that runs it on all threads.

A row of the table holds the address of an operation's compiled code and then its operands. Each
operation is cut into `parts` tasks. Threads claim tasks in table order and start one only when all
earlier operations are done. No task belongs to a thread, so the loop is right with any number of
threads, and one that the system has descheduled holds up only the task that it has begun.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from tokenshard.kernels.cpu.jit import callback, helper, kernel, source_hash, threads
from tokenshard.kernels.cpu.simd import I64, address
from tokenshard.kernels.cpu.waiting import LINE_WORDS, back_off, increment, read

Operand = np.ndarray | int | float

_WIDTH = 64  # words in a row of the table
_CLAIMED, _DONE = (
    0,
    LINE_WORDS,
)  # places of the two task counters

# The signature of every operation's compiled code: its operand words, `part`, `parts` and `rows`.
_ENTRY = types.void(types.CPointer(types.int64), types.int64, types.int64, types.int64)
_ENTRY_POINTER = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, I64]).as_pointer()


class Operation(NamedTuple):
    """What is compiled: a helper `function(part, parts, rows, *operands)`, for some operands."""

    function: Any
    kinds: tuple[tuple[str, int | None], ...]  # each operand's dtype, and its axes if it has any

    @property
    def name(self) -> str:
        return self.function.__name__ + "".join(f"_{c}{axes or ''}" for c, axes in self.kinds)


_named: dict[str, Operation] = {}
_loaded: dict[Operation, Any] = {}


def encode(function: Any, operands: Sequence[Operand]) -> tuple[Operation, list[int]]:
    """An operation, and the words that follow its address in a row of the table.

    An array stands there as its address and its shape, so the caller must keep it alive.
    """
    words: list[int] = []
    kinds: list[tuple[str, int | None]] = []
    for operand in operands:
        if isinstance(operand, np.ndarray):
            if not operand.flags.c_contiguous:
                raise ValueError(f"{function.__name__} was given an array that is not contiguous")
            words += operand.ctypes.data, *operand.shape
            kinds.append((operand.dtype.char, operand.ndim))
        elif isinstance(operand, float):
            words += struct.unpack("q", struct.pack("d", operand))
            kinds.append(("d", None))
        else:
            words.append(operand)
            kinds.append(("q", None))
    if len(words) >= _WIDTH:
        raise ValueError(f"the operands of {function.__name__} do not fit in a row of the table")
    return Operation(function, tuple(kinds)), words + [0] * (_WIDTH - 1 - len(words))


def assemble(rows: Sequence[tuple[Operation, list[int]]]) -> np.ndarray:
    """The table, int64 [operations, words], of what `encode` gave."""
    return np.array([[load(operation), *words] for operation, words in rows])


def run(table: np.ndarray, parts: int, rows: int) -> None:
    """Run the operations of `table` on their first `rows` rows."""
    _run(table, np.zeros(2 * _DONE, np.int64), parts, rows, threads())


def load(operation: Operation) -> int:
    """The address of the operation's code, which is compiled unless Numba's cache has it."""
    if not is_loaded(operation):
        _loaded.setdefault(operation, _entry(operation))
    address: int = _loaded[operation].address
    return address


def is_loaded(operation: Operation) -> bool:
    return operation in _loaded


def cache_name(operation: Operation) -> str:
    """What the names of the operation's files in Numba's cache contain."""
    return f"{operation.name}_{source_hash(_entry, operation.function)}"


def _entry(operation: Operation) -> Any:
    """The operation, compiled behind the common signature."""
    _named[name := operation.name] = operation

    # Numba's cache tells closures apart by their values, and only a name is the same in each run.
    def entry(words: Any, part: int, parts: int, rows: int) -> None:
        _decode_and_call(name, words, part, parts, rows)

    entry.__qualname__ = name
    return callback(entry, _ENTRY, operation.function)


@intrinsic(prefer_literal=True)
def _decode_and_call(typing: Any, name: Any, words: Any, part: Any, parts: Any, rows: Any) -> Any:
    """The inverse of `encode`: rebuild the operands from their words, and call the function."""
    if not isinstance(name, types.Literal):  # Numba tries this too, after a typing error.
        return None
    function, kinds = _named[name.literal_value]
    scalars = [(numba.from_dtype(np.dtype(char)), axes) for char, axes in kinds]
    operand_types = [one if axes is None else types.Array(one, axes, "C") for one, axes in scalars]
    callee = types.Dispatcher(function)
    called = callee.get_call_type(typing, (part, parts, rows, *operand_types), {})

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        unread = (builder.load(builder.gep(args[1], [I64(i)])) for i in range(_WIDTH))

        def decode(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return builder.bitcast(next(unread), context.get_value_type(kind))
            array, size = context.make_array(kind)(context, builder), I64(kind.dtype.bitwidth // 8)
            data = builder.inttoptr(next(unread), array.data.type)
            shape, strides = [next(unread) for _ in range(kind.ndim)], [size]
            for length in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], length))
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
            )
            return array._getvalue()

        context.get_function(callee, called)(builder, [*args[2:], *map(decode, operand_types)])

    return types.void(name, words, part, parts, rows), generate


@kernel
def _run(table: np.ndarray, counters: np.ndarray, parts: int, rows: int, team: int) -> None:
    for member in prange(team):
        _work(table, counters, parts, rows, np.int64(member))


@helper
def _work(table: np.ndarray, counters: np.ndarray, parts: int, rows: int, member: int) -> None:
    """`member` is only there so that Numba cannot hoist this call out of the parallel loop."""
    while True:
        index, part = divmod(increment(counters, _CLAIMED), parts)
        if index >= len(table):
            return
        turn = 0
        while read(counters, _DONE) < index * parts:
            back_off(turn)
            turn += 1
        _call_row(table[index], part, parts, rows)
        increment(counters, _DONE)


@intrinsic
def _call_row(_: Any, row: Any, part: Any, parts: Any, rows: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        code, words = (address(context, builder, row, args[0], I64(i)) for i in (0, 1))
        builder.call(builder.inttoptr(builder.load(code), _ENTRY_POINTER), [words, *args[1:]])

    return types.void(row, types.int64, types.int64, types.int64), generate
