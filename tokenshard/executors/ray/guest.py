"""Connecting to Ray as a guest in someone else's process.

`ray.init` is written for a script that owns its process. It takes over signals, logging and
standard output, and has no options against that, so this file reaches into Ray to hold it back.
None of it runs when the host has its own connection.
"""

import contextlib
import faulthandler
import logging
import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import ray

from tokenshard.api.errors import ConfigError
from tokenshard.executors.ray.cluster import connection_id
from tokenshard.utils import environment

_CONSTANTS = "ray._private.ray_constants"
_SET_SIGTERM_HANDLER = "ray._private.utils.set_sigterm_handler"
_PRINT_WORKER_LOGS = "ray._private.worker.print_worker_logs"
_TOKEN_LOADER = "ray._raylet.AuthenticationTokenLoader"
_NATIVE_CONFIG = "ray._raylet.Config"
# Every private name of Ray's that this file and `private_node.py` depend on.
INTERNALS = (
    f"{_CONSTANTS}.ENABLE_RAY_CLUSTER",
    f"{_CONSTANTS}.RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
    f"{_CONSTANTS}.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    _SET_SIGTERM_HANDLER,
    _PRINT_WORKER_LOGS,
    f"{_TOKEN_LOADER}.reset_cache",
    f"{_NATIVE_CONFIG}.initialize",
    "ray._private.node.Node.start_api_server",
    "ray._private.parameter.RayParams",
)


def check_internals() -> None:
    """Any release of Ray may drop one. To go on without it could open Ray to the network."""
    for name in INTERNALS:
        try:
            resolve_name(name)
        except (ImportError, AttributeError):
            raise ConfigError(
                f"Ray {ray.__version__} has no {name}, which Tokenshard needs to open a connection "
                "of its own. Call ray.init() before you create the Driver, or install a release "
                "of Ray from 2.55 to 2.61."
            ) from None


@contextlib.contextmanager
def connected(address: str, private_token: str | None = None) -> Iterator[None]:
    """Stay connected to the cluster at `address`. Leaving disconnects, and stops no cluster."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_messages_to_stderr())
        with _host_left_alone(), contextlib.ExitStack() as during_init:
            if private_token is not None:
                # Ray reads these once and keeps them, so the variables need not stay.
                variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": private_token}
                during_init.enter_context(environment(variables))
                _reload_authentication()
                stack.callback(_reload_authentication)
                # Under `uv run`, Ray would upload the current folder and build a new venv.
                during_init.enter_context(_constants(RAY_ENABLE_UV_RUN_RUNTIME_ENV=False))
            try:
                ray.init(address, logging_level=logging.ERROR)
            except BaseException:
                ray.shutdown()
                raise
        ours = connection_id()
        try:
            yield
        finally:
            if connection_id() == ours:  # the host may have replaced it with one of its own
                ray.shutdown()


def _reload_authentication() -> None:
    """Make Ray read its authentication mode and its token from the environment again."""
    resolve_name(_TOKEN_LOADER).instance().reset_cache()
    resolve_name(_NATIVE_CONFIG).initialize("")


@contextlib.contextmanager
def _host_left_alone() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch(_SET_SIGTERM_HANDLER))
        stack.enter_context(mock.patch.object(faulthandler, "enable"))
        stack.enter_context(_constants(RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True))
        # Else Ray swaps a loopback address for the one by which it can reach a public DNS server.
        stack.enter_context(_constants(ENABLE_RAY_CLUSTER=False))
        stack.enter_context(environment({"PYTHONBREAKPOINT": "0"}))  # Ray sets it to its own
        logger = logging.getLogger("ray")
        stack.callback(logger.setLevel, logger.level)
        for handler in logger.handlers:
            stack.callback(handler.setFormatter, handler.formatter)
        yield


def _messages_to_stderr() -> contextlib.AbstractContextManager[Any]:
    """Ray prints notices such as a worker's death to standard output, where results go."""
    print_logs = resolve_name(_PRINT_WORKER_LOGS)

    def to_stderr(data: Any, _file: Any, ignore_prefix: bool = False) -> None:
        print_logs(data, sys.stderr, ignore_prefix)

    return mock.patch(_PRINT_WORKER_LOGS, to_stderr)


def _constants(**values: Any) -> contextlib.AbstractContextManager[Any]:
    """Settings that Ray read from the environment when it was imported."""
    return mock.patch.multiple(_CONSTANTS, **values)
