"""Compiles a first run's operations on several cores, into Numba's cache.

Numba compiles on one thread, so the work is shared among processes. Each takes the operations that
no other has locked, and then loads the rest from the cache. The ranks of one machine help each
other in the same way, without knowing of each other.
"""

import contextlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from tokenshard.kernels.cpu import jit, table
from tokenshard.kernels.cpu.table import Operation

logger = logging.getLogger(__name__)

# A process takes about as long to start as an operation to compile, so it must have several.
_LEAST_SHARE = 4
_ROOT = Path(__file__).parents[3]

expected: dict[Operation, None] = {}
"""Operations that will be launched soon, and are best compiled along with the next recording's."""


def compile_together(operations: Iterable[Operation]) -> None:
    wanted = [each for each in dict.fromkeys([*operations, *expected]) if not table.is_loaded(each)]
    folder = jit.cache_folder()
    if not wanted or not os.access(folder, os.W_OK):
        return
    cached = " ".join(name for name in os.listdir(folder) if name.endswith(".nbi"))
    missing = [each for each in wanted if table.cache_name(each) not in cached]
    helpers = min(jit.threads(), len(missing) // _LEAST_SHARE) - 1
    # An embedded Python may have no executable, and a frozen one's is the whole application.
    has_interpreter = bool(sys.executable) and not hasattr(sys, "frozen")
    with contextlib.ExitStack() as stack:
        for _ in range(helpers if has_interpreter else 0):
            # Neighbours in the list share code, which each process that needs it compiles again.
            with contextlib.suppress(OSError):
                stack.enter_context(_helper(missing[::-1]))
        for done, operation in enumerate(_in_turn(missing)):
            name = operation.function.__name__.strip("_")
            logger.info("compiling CPU kernel %d of %d, once: %s", done + 1, len(missing), name)
            table.load(operation)


def _in_turn(operations: Sequence[Operation], waits: bool = True) -> Iterator[Operation]:
    """Each operation while it is locked. Those that another process has locked come last."""
    queue = [(operation, False) for operation in operations]
    for operation, is_awaited in queue:
        # A lock ends with its process, so the work of one that dies is taken over.
        lock = filelock.FileLock(jit.cache_folder() / f"{table.cache_name(operation)}.lock")
        try:
            with lock.acquire(blocking=is_awaited):
                yield operation
        except filelock.Timeout:
            queue += [(operation, True)] * waits
        except (OSError, NotImplementedError):  # Without a lock, work is at worst done twice.
            yield operation


@contextlib.contextmanager
def _helper(operations: Sequence[Operation]) -> Iterator[subprocess.Popen[bytes]]:
    """If the process fails, its operations are left for this one, which then reports the cause."""
    names = [(each.function.__module__, each.function.__name__, each.kinds) for each in operations]
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(names)],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _main() -> None:
    operations = [
        Operation(pkgutil.resolve_name(f"{module}:{name}"), tuple(map(tuple, kinds)))
        for module, name, kinds in json.loads(sys.argv[1])
    ]
    for operation in _in_turn(operations, waits=False):
        table.load(operation)


if __name__ == "__main__":
    _main()
