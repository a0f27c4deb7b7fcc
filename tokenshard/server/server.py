"""The listening socket, and uvicorn on a thread of its own. It touches no signal handler."""

import asyncio
import ipaddress
import logging
import socket
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenshard.api.errors import ConfigError
from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import HttpError
from tokenshard.server.security import check_access

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Clients and proxies keep idle connections for less, so they close first.
_CLOSING_SECONDS = 2.0  # At closing, the replies of aborted requests get this long to go out.


class Server:
    """Listens from the start. Until `serve` is called, health is 503 and other requests wait."""

    def __init__(self, config: ServerConfig) -> None:
        self._config, self._socket = config, _listen(config)
        host, port = self._socket.getsockname()[:2]
        self.port: int = port
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._app: Future[ASGIApp] = Future()
        # A client that gives up must not cancel the future for the others.
        self._app.set_running_or_notify_cancel()
        options = uvicorn.Config(
            self._dispatch,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(options)
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="tokenshard-http", daemon=True).start()

    def serve(self, engine: "Engine") -> None:
        # This import loads torch, so it waits until the port is known to be free.
        from tokenshard.server.app import build_app

        self._app.set_result(build_app(engine, self._config))

    def wait(self, timeout: float) -> bool:
        """Whether the server has stopped within `timeout` seconds."""
        return self._stopped.wait(timeout)

    def drain(self, timeout: float) -> bool:
        """Take no more connections. Whether all replies were sent within `timeout` seconds."""
        self._uvicorn.should_exit = True
        return self.wait(timeout)

    def close(self) -> None:
        if not self._app.done():
            self._app.set_result(HttpError(503, "the engine did not start"))
        if not self.drain(_CLOSING_SECONDS):
            self._uvicorn.force_exit = True
            self.wait(_CLOSING_SECONDS)

    def _run(self) -> None:
        try:
            with self._socket:
                self._uvicorn.run([self._socket])
        finally:
            self._stopped.set()

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp
        if self._app.done():
            app = self._app.result()
        elif scope["path"] == "/health":
            app = HttpError(503, "the engine is starting")
        else:
            app = await asyncio.wrap_future(self._app)
        await app(scope, receive, send)


def _listen(config: ServerConfig) -> socket.socket:
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        on_loopback = ipaddress.ip_address(address[0]).is_loopback
        check_access(config, on_loopback)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {config.host}, port {config.port}: {cause}") from error
    # Connections inherit this. Without it, a token could wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not on_loopback and config.api_key is None:
        logger.warning("there is no API key: anyone who can reach %s can use it", config.host)
    return listener
