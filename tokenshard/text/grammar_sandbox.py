"""The driver's side of the process in `grammar_trial`."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

import msgspec

from tokenshard.api.errors import EngineError
from tokenshard.protocol.grammars import Trial, TrialResult, Vocabulary

_TRIALS_AT_ONCE = 4
_TIMEOUT = 300.0  # A trial limits its own CPU time, so only a stopped process takes this long.


class GrammarSandbox:
    """Any thread may run a trial. The process starts with the first, and again if it has died."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._turns, self._lock = threading.Semaphore(_TRIALS_AT_ONCE), threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: list[Connection] = []
        self._is_closed = False

    def run(self, trial: Trial) -> TrialResult:
        with self._turns:
            try:
                connection = self._connect()
                connection.send_bytes(msgspec.msgpack.encode(trial))
                if not connection.poll(_TIMEOUT):
                    raise TimeoutError
                result = msgspec.msgpack.decode(connection.recv_bytes(), type=TrialResult)
            except (OSError, EOFError) as error:
                message = f"the process that checks grammars gave no answer: {error!r}"
                raise EngineError(message) from error
            with self._lock:
                if result.is_last or self._is_closed:
                    connection.close()
                else:
                    self._idle.append(connection)
        return result

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _connect(self) -> Connection:
        with self._lock:
            if self._is_closed:
                raise EngineError("the engine is closed")
            while self._idle:
                if not (connection := self._idle.pop()).poll():  # Otherwise its child has died.
                    return connection
            if not self._running or self._running[0].poll() is not None:
                self._stop()
                self._running = self._start()
            ours, theirs = Pipe()
            with theirs:
                socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
            return ours

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """The process ends by itself once the socket is closed, as when this process dies."""
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.grammar_trial", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver.
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.msgpack.encode(self._vocabulary()))
        return process, control

    def _stop(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()
