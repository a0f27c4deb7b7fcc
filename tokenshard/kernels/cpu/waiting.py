"""Counters that threads or processes share, and how compiled code waits for one."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenshard.kernels.cpu.jit import inlined
from tokenshard.kernels.cpu.simd import I64, address, call

LINE_WORDS = 16  # Counters that lie this many int64 apart share no pair of cache lines.

# A wait spins until this turn, for some tens of microseconds, and then offers its core to others.
_SPINS = 2000
_YIELDS = _SPINS + 4000  # From this turn on, a few milliseconds into the wait, it sleeps.
_LONGEST_NAP = 1000  # microseconds

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


def _counter_operation(emit: Callable[[Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, address(context, builder, signature.args[0], *args))

    return intrinsic(lambda _, counters, place: (types.int64(counters, types.int64), generate))


# Release and acquire order make what was written before an increment visible after a read of it.
increment = _counter_operation(lambda builder, at: builder.atomic_rmw("add", at, I64(1), "acq_rel"))
read = _counter_operation(lambda builder, at: builder.load_atomic(at, "acquire", align=8))


@inlined
def back_off(turn: int) -> int:
    """Pass one turn of a wait, counted from 0. Returns the microseconds that it slept."""
    if turn < _SPINS:
        _pause()
        return 0
    if turn < _YIELDS:
        _yield_core()
        return 0
    nap = min(turn - _YIELDS + 1, _LONGEST_NAP)
    _sleep(nap)
    return nap


@intrinsic
def _pause(_: Any) -> Any:
    """Tell the core that this is a spin, so that it favours its other hardware thread."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), generate
