"""The ASGI application: the routes, behind the API key and the metrics."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenshard.api.errors import ConfigError
from tokenshard.api.validation import check_fields
from tokenshard.driver.driver import Driver
from tokenshard.driver.engine import Engine
from tokenshard.server import errors
from tokenshard.server.access_log import logged
from tokenshard.server.calls import ServerState
from tokenshard.server.config import ServerConfig
from tokenshard.server.routes import (
    absent,
    admin,
    chat,
    completions,
    discovery,
    generate,
    rl,
    status,
    tokens,
)
from tokenshard.server.security import check_key, guarded

_SETTINGS_OF_THE_HOST = "host", "port", "drain_timeout", "log_stats_interval"


def create_app(driver: Driver, **settings: Any) -> ASGIApp:
    """The routes of `tokenshard serve` on `driver`, for any ASGI server and under any prefix.

    `settings` are the server's flags, such as `api_key` and `enable_admin_routes`. The caller
    still owns the driver, and may go on using it.
    """
    if not isinstance(driver, Driver):
        raise ConfigError(f"expected a Driver, got a {type(driver).__name__}")
    good, bad = check_fields(ServerConfig, settings, "setting")
    problems = [problem.message for problem in bad] + [
        f"{name} is a setting of the server that runs the app, and has no effect here"
        for name in _SETTINGS_OF_THE_HOST
        if name in good
    ]
    config = ServerConfig(**good)
    if config.enable_admin_routes and config.api_key is None:
        problems.append("enable_admin_routes needs an api_key, since the app may be on any address")
    if problems:
        raise ConfigError.listing(problems)
    check_key(config.api_key)
    return _Embedded(driver, build_app(driver.engine, config))


def build_app(engine: Engine, config: ServerConfig, log_requests: bool = True) -> ASGIApp:
    modules = [generate, completions, chat, tokens, status, discovery]
    if config.enable_admin_routes:
        modules += [admin, rl]
    routes = [route for module in modules for route in module.ROUTES]
    handlers: dict[Any, Any] = errors.HANDLERS | {HTTPException: absent.answer}
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False  # a redirect would repeat the client's Host header
    app.state.server = server = ServerState(engine, config)
    counted = server.metrics.counting(
        guarded(app, config.api_key), {route.path for route in routes}
    )
    return logged(counted, every_request=config.access_log) if log_requests else counted


class _Embedded:
    """Meets what other servers do and ours does not: lifespan events, websockets and prefixes."""

    def __init__(self, driver: Driver, app: ASGIApp) -> None:
        self._driver = driver  # a driver that nothing refers to closes itself
        self._app, self._no_routes = app, Starlette()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._no_routes(scope, receive, send)
            return
        # The guard and the metrics compare paths, so they must not see the prefix.
        path, prefix = scope["path"], scope.get("root_path", "").rstrip("/")
        if path.startswith(f"{prefix}/"):
            path = path.removeprefix(prefix)
        await self._app({**scope, "path": path, "root_path": ""}, receive, send)
