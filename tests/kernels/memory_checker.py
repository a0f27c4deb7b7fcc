"""Checks every access that a kernel makes in Triton's interpreter, for bounds and for races.

Each tensor argument's number rides in the top bits of its pointer. So an access is held to the
tensor that its pointer came from, even if it lands in another. The interpreter runs programs one
after another, but a GPU runs them in any order. So within a launch, no program may touch what
another writes, unless both use atomics. Races among the threads of one program are not seen.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

TAG_SHIFT = 48
ADDRESS = np.uint64(2**TAG_SHIFT - 1)
READ, WRITE, ATOMIC = range(3)
VERBS = "reads", "writes", "atomically changes"


class MemoryFault(AssertionError):
    pass


class Argument(NamedTuple):
    name: str
    start: int
    end: int


class Access(NamedTuple):
    program: tuple[int, int, int]
    kind: int
    argument: Argument
    addresses: np.ndarray
    size: int  # of each element, in bytes


class Launch:
    def __init__(self, kernel, values):
        self.kernel, self._names = kernel, [n for n, v in values if torch.is_tensor(v)]
        self._arguments, self._accesses = [], []

    def tag(self, tensor):
        """What to add to the pointer of the kernel's next tensor."""
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        elements = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)
        start, name = tensor.data_ptr(), self._names[len(self._arguments)]
        self._arguments.append(Argument(name, start, start + elements * tensor.itemsize))
        return np.uint64(len(self._arguments) << TAG_SHIFT)

    def access(self, kind, pointers, mask):
        """Check and note an access, and return its real pointers."""
        tagged = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool)]
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        while tagged.size:
            first, last, own = int(tagged.min()), int(tagged.max()), tagged
            tag, tagged = first >> TAG_SHIFT, tagged[:0]
            if last >> TAG_SHIFT != tag:  # `tl.where` chose among several tensors.
                is_own = own >> TAG_SHIFT == tag
                own, tagged = own[is_own], own[~is_own]
                last = int(own.max())
            self._note(kind, tag, own, first & int(ADDRESS), last & int(ADDRESS), size)
        return interpreter.TensorHandle(pointers.data & ADDRESS, pointers.dtype)

    def _note(self, kind, tag, addresses, first, last, size):
        program = interpreter.interpreter_builder.grid_idx
        if not 0 < tag <= len(self._arguments):
            raise MemoryFault(f"{self.kernel}: program {program} {VERBS[kind]} far from any tensor")
        name, start, end = argument = self._arguments[tag - 1]
        if first < start or last + size > end:
            raise MemoryFault(
                f"{self.kernel}: program {program} {VERBS[kind]} bytes {first - start} to "
                f"{last + size - start} of `{name}`, which has {end - start}"
            )
        self._accesses.append(Access(program, kind, argument, addresses, size))

    def check_races(self):
        written = {access.argument for access in self._accesses if access.kind != READ}
        shared = {
            argument
            for argument in self._arguments
            if any(argument.start < other.end and other.start < argument.end for other in written)
        }
        accesses = [access for access in self._accesses if access.argument in shared]
        programs = {program: n for n, program in enumerate({a.program for a in accesses})}
        if len(programs) < 2:
            return
        unit = min(access.size for access in accesses)
        cells = [
            ((a.addresses & ADDRESS)[:, None] + np.arange(0, a.size, unit, np.uint64)).ravel()
            for a in accesses
        ]
        sources = np.repeat(np.arange(len(cells)), [len(each) for each in cells])
        cells = np.concatenate(cells)
        order = cells.argsort(kind="stable")
        cells, sources = cells[order], sources[order]
        starts = np.flatnonzero(np.concatenate([[True], cells[1:] != cells[:-1]]))

        def extremes(values):
            """The least and the greatest of these values among the accesses to each cell."""
            values = np.array(values)[sources]
            return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)

        least, greatest = extremes([access.kind for access in accesses])
        is_harmless = (greatest == READ) | (least == ATOMIC)
        races = np.not_equal(*extremes([programs[a.program] for a in accesses])) & ~is_harmless
        if races.any():
            cell = cells[starts[races.argmax()]]
            rivals = [accesses[source] for source in sources[cells == cell]]
            name, start, _ = rivals[0].argument
            told = sorted({f"program {each.program} {VERBS[each.kind]}" for each in rivals})
            raise MemoryFault(
                f"{self.kernel}: a race for byte {int(cell) - start} of `{name}`, which "
                + " and ".join(told[:4])
            )


@contextlib.contextmanager
def checking_memory():
    """Check every launch meanwhile. Yields a list that gains the name of each kernel that runs."""
    builder, ran, launch = interpreter.interpreter_builder, [], None
    run, convert = interpreter.GridExecutor.__call__, interpreter._implicit_cvt

    def checked_run(executor, *arguments, **named):
        nonlocal launch
        values = [*zip(executor.arg_names, arguments, strict=False), *named.items()]
        launch = Launch(name_of(executor.fn), values)
        if all(executor.grid):
            ran.append(launch.kernel)
        run(executor, *arguments, **named)
        launch.check_races()

    def tagged(argument):
        converted = convert(argument)
        if torch.is_tensor(argument):
            converted.handle.data += launch.tag(argument)
        return converted

    def checked(method, kind, pointers_at, mask_at):
        unchecked = getattr(builder, method)

        def call(*arguments):
            arguments, mask = [*arguments], arguments[mask_at].data if mask_at else True
            arguments[pointers_at] = launch.access(kind, arguments[pointers_at], mask)
            return unchecked(*arguments)

        return mock.patch.object(builder, method, call)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", checked_run),
        mock.patch.object(interpreter, "_implicit_cvt", tagged),
        checked("create_masked_load", READ, 0, 1),
        checked("create_masked_store", WRITE, 0, 2),
        checked("create_atomic_rmw", ATOMIC, 1, 3),
        checked("create_atomic_cas", ATOMIC, 0, None),
    ):
        yield ran


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
