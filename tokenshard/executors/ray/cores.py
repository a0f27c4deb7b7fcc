"""Which of a node's cores each of its CPU ranks runs on."""

import contextlib
import os
import re
from pathlib import Path

from tokenshard.collectives.columns import span, split

_CPUS = Path("/sys/devices/system/cpu")


def take_own_cores(index: int, ranks: int) -> None:
    """Keep this thread, and those that it starts, to share `index` of the node's `ranks` shares.

    Ranks wait for each other many times a step, so two on one core would halve the speed. Linux
    puts a page in the memory of the socket that first touches it, so a rank that has a socket to
    itself also gets its weights and cache there. The shares cover all cores that the process may
    use, so other engines on the node load them evenly too.
    """
    if hasattr(os, "sched_setaffinity") and 1 < ranks <= len(allowed := os.sched_getaffinity(0)):
        cpus = sorted(allowed, key=_place)
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs speed.
            os.sched_setaffinity(0, cpus[span(split(len(cpus), ranks), index)])


def _place(cpu: int) -> tuple[int, int, int]:
    """Sorts processors by memory node and then by core, so that a share parts as few as it can."""
    folder = _CPUS / f"cpu{cpu}"
    node = min((int(path.name[4:]) for path in folder.glob("node[0-9]*")), default=0)
    siblings = folder / "topology/thread_siblings_list"  # such as "3,67" or "2-3"
    core = int(re.split("[,-]", siblings.read_text())[0]) if siblings.exists() else cpu
    return node, core, cpu
