"""The process that tries grammars, so that a crash or a deadline costs only one request.

llguidance compiles by recursion, and nothing can interrupt it. So this process indexes the
vocabulary once, and forks for each connection. The child tries grammars until one ends it. Neither
torch nor NumPy is imported, so that the process starts quickly and has one thread when it forks.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import msgspec
import psutil
from llguidance.gbnf_to_lark import any_to_lark

from tokenshard.protocol.grammars import TRIAL_STACK_BYTES, Trial, TrialResult, Vocabulary
from tokenshard.sampling.matching import Compiler, GrammarError, Matcher

CPU_SECONDS = 0.75  # Unlike the clock, this does not count the time that other processes take.
CPU_SECONDS_A_TRACED_TOKEN = 1e-4
MEMORY_BYTES = 80 * 2**20
_WORN_BYTES = 2**18  # A child that has grown by this much would hide the next grammar's size.

_OUT_OF_MEMORY = f"compiling it takes more than the limit of {MEMORY_BYTES // 2**20} MiB"
_CAUSES: dict[int, str] = {
    signal.SIGPROF: f"checking it takes more than the limit of {CPU_SECONDS} s of CPU time",
    signal.SIGABRT: _OUT_OF_MEMORY,  # Rust aborts when an allocation fails.
    signal.SIGSEGV: "its rules or definitions refer to each other in too long a chain to compile",
}


def serve(control: socket.socket, vocabulary: Vocabulary) -> None:
    """Answer trials on each socket that comes over `control`, until that is closed."""
    compiler = Compiler(vocabulary)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as caller:
            _fork(_supervise, control, caller, compiler)


def _fork(work: Callable[..., None], *arguments: object) -> int:
    if not (pid := os.fork()):
        try:
            work(*arguments)
        finally:
            os._exit(0)
    return pid


def _supervise(control: socket.socket, caller: Connection, compiler: Compiler) -> None:
    """Answer for the child that does the work, if a grammar ends it."""
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, status = os.waitpid(_fork(_answer, caller, compiler), 0)
    if cause := _CAUSES.get(-os.waitstatus_to_exitcode(status)):
        caller.send_bytes(msgspec.msgpack.encode(TrialResult(refusal=cause, is_last=True)))


def _answer(caller: Connection, compiler: Compiler) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust explains its aborts.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _limit(resource.RLIMIT_STACK, TRIAL_STACK_BYTES)
    process, is_last = psutil.Process(), False
    at_first = process.memory_info()
    while not is_last:
        _limit(resource.RLIMIT_AS, sys.maxsize)
        trial = msgspec.msgpack.decode(caller.recv_bytes(), type=Trial)
        _limit(resource.RLIMIT_AS, process.memory_info().vms + MEMORY_BYTES)
        seconds = CPU_SECONDS + CPU_SECONDS_A_TRACED_TOKEN * len(trial.trace)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        lark, refusal = "", None
        try:
            lark = any_to_lark(trial.grammar)
            matcher = compiler.compile(lark)  # It stays alive until its memory has been measured.
            _check(matcher, trial.trace)
        except MemoryError:
            refusal = _OUT_OF_MEMORY
        except GrammarError as error:
            refusal = str(error)
        except Exception as error:  # The converter of GBNF raises plain Exception.
            refusal = f"grammar cannot be read: {error}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        now = process.memory_info()
        grown = (now.rss - now.shared) - (at_first.rss - at_first.shared)
        is_last = grown > _WORN_BYTES
        result = TrialResult(refusal=refusal, lark=lark, compiled_bytes=grown, is_last=is_last)
        caller.send_bytes(msgspec.msgpack.encode(result))


def _check(matcher: Matcher, trace: Sequence[int]) -> None:
    # One token shows an empty language, and rules that drafts could not roll back.
    if not (allowed := int.from_bytes(matcher.mask(), "little")):
        raise GrammarError("no token can begin it")
    matcher.consume(allowed.bit_length() - 1)
    matcher.roll_back(0)
    for index, token in enumerate(trace):
        if not matcher.accepts([token]):
            raise GrammarError(
                f"trace_decode_token_ids[{index}], which is {token}, does not fit it"
            )
        matcher.consume(token)


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


if __name__ == "__main__":
    with contextlib.suppress(msgspec.DecodeError):  # The driver ended before it had sent it all.
        given = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary)
        serve(socket.socket(fileno=int(sys.argv[1])), given)
