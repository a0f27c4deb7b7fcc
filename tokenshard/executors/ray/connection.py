"""This process's connection to Ray: the host's if it has one, else one that executors share."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import ray

from tokenshard.api.errors import ConfigError
from tokenshard.executors.placement import cluster_address, is_listening
from tokenshard.executors.ray.cluster import Cluster, connection_id
from tokenshard.executors.ray.private import PrivateRay

NO_CLIENT = "Ray Client (ray://) is not supported: run on the cluster with `ray job submit`"


class _SharedConnection:
    """Ray allows a process one connection, so the first executor opens it and the last closes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._private_id: str | None = None
        self._opened = contextlib.ExitStack()  # what we started; empty on the host's connection

    @contextlib.contextmanager
    def __call__(self) -> Iterator[Cluster]:
        with self._lock:
            if _uses_ray_client():
                raise ConfigError(NO_CLIENT)
            if not ray.is_initialized():
                self._opened.close()  # if we had a connection, the host has shut it down
                self._open()
            current = connection_id()
            self._users += 1
        try:
            yield Cluster(is_private=current == self._private_id, connection_id=current)
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._opened.close()

    def _open(self) -> None:
        # A host that has its own connection must not depend on anything in this module.
        from tokenshard.executors.ray import guest

        guest.check_internals()
        with contextlib.ExitStack() as stack:
            if (address := cluster_address()) is not None:
                with _joining(address):
                    stack.enter_context(guest.connected(address))
            else:
                private = PrivateRay()
                stack.callback(private.stop)
                stack.enter_context(guest.connected(private.address, private.token))
                self._private_id = connection_id()
            self._opened = stack.pop_all()


def _uses_ray_client() -> bool:
    client = sys.modules.get("ray.util.client")  # which a later Ray may no longer have
    return client is not None and client.ray.is_connected()


@contextlib.contextmanager
def _joining(address: str) -> Iterator[None]:
    if "://" in address:
        raise ConfigError(NO_CLIENT)
    try:
        if address != "auto" and not is_listening(address):  # Ray would keep trying for minutes
            raise ConnectionError("nothing answers there")
        yield
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Set RAY_ADDRESS=local to run on a private Ray instead."
        ) from error


connect = _SharedConnection()
