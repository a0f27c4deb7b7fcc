"""The most memory that a call holds at once, whichever library allocates it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_MMAP_THRESHOLD = -3  # glibc's number for this option


def peak_megabytes(call: Callable[[], object]) -> float:
    """This makes large allocations slower in the process for good, so time the calls first."""
    libc = ctypes.CDLL(None)
    # From here malloc returns large blocks at once, so that resident memory is live memory.
    libc.mallopt(_MMAP_THRESHOLD, 2**17)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    call()
    return (_high_water_mark() - before) / 1e6


def _high_water_mark() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
