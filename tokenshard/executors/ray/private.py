"""A Ray cluster of one node, on loopback, for a process that has no other."""

import contextlib
import os
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenshard.api.errors import EngineError

START_TIMEOUT = 120.0
STOP_TIMEOUT = 30.0
# Ray's Unix sockets lie 84 characters below this, and their paths may have 103 in all.
LONGEST_TEMP_DIR = 19

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means: stay on 127.0.0.1
    "RAY_AUTH_MODE": "token",  # Ray 2.55 is open to every local user by default
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    # Ranks have their own environment, so workers that are started ahead would go unused.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
OTHER_CLUSTERS = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_AUTH_TOKEN_PATH")


class PrivateRay:
    """Ray runs under a child process, not under this one.

    Ray reads its settings when it is imported, which the host may have done, and it ties its
    processes to the thread that starts them, which may end before the engine does.
    """

    def __init__(self) -> None:
        self.token = secrets.token_hex(32)  # in the environment, so that ~/.ray is not written
        short = len(tempfile.gettempdir()) <= LONGEST_TEMP_DIR
        self._folder = tempfile.mkdtemp(prefix="tokenshard-", dir=None if short else "/tmp")
        script = Path(__file__).with_name("private_node.py")
        inherited = {key: value for key, value in os.environ.items() if key not in OTHER_CLUSTERS}
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            self._node = subprocess.Popen(
                [sys.executable, "-P", script, self._folder, str(os.getpid())],
                env=inherited | SETTINGS | {"RAY_AUTH_TOKEN": self.token, "TMPDIR": self._folder},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the host, which closes us in good order
            )
            try:
                self.address = self._read_address()
                if not self.address:
                    log.seek(0)
                    cause = log.read()[-2000:].strip() or f"no answer in {START_TIMEOUT:g} s"
                    raise EngineError(f"could not start a private Ray: {cause}")
            except BaseException:
                self.stop()
                raise

    def _read_address(self) -> str:
        assert self._node.stdout is not None
        with self._node.stdout as pipe:
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            return pipe.readline().decode().strip() if poller.poll(START_TIMEOUT * 1000) else ""

    def stop(self) -> None:
        """Returns once all of the cluster's processes and files are gone."""
        assert self._node.stdin is not None
        self._node.terminate()
        self._node.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._node.wait(STOP_TIMEOUT)
        self._node.kill()
        self._node.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
