"""The ASGI application: the routes, behind the API key and the metrics."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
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
    admin,
    chat,
    completions,
    discovery,
    generate,
    messages,
    pooling,
    responses,
    skyrl,
    status,
    tokens,
)
from tokenshard.server.security import check_key, guarded

_SETTINGS_OF_THE_HOST = "host", "port", "drain_timeout", "log_stats_interval"
# Trainers ask for these paths, so the refusal says what to do.
_ADVICE = {
    **dict.fromkeys(
        [route.path for route in admin.ROUTES],
        (404, "start the server with --enable-admin-routes"),
    ),
    # The status is 400, because trainers retry a 404.
    **dict.fromkeys(
        [route.path for route in admin.ROUTES if route.path.endswith("/load_lora_adapter")],
        (400, "start the server with --enable-lora and --enable-admin-routes"),
    ),
    tokens.INFO_ROUTE.path: (404, "start the server with --enable-tokenizer-info-endpoint"),
    "/collective_rpc": (404, "no route runs a method by its name, so use WeightSender or a folder"),
    "/init_broadcaster": (404, "set prime-rl's weight_broadcast.type to filesystem"),
}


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
    modules = [generate, skyrl, completions, chat, responses, messages, pooling]
    modules += [tokens, status, discovery]
    if config.enable_admin_routes:
        modules.append(admin)
    routes = [route for module in modules for route in module.ROUTES]
    if config.enable_tokenizer_info_endpoint:
        routes.append(tokens.INFO_ROUTE)
    handlers: dict[Any, Any] = errors.HANDLERS | {HTTPException: _no_such_route}
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False  # A redirect would repeat the client's Host header.
    app.state.server = server = ServerState(engine, config)
    counted = server.metrics.counting(
        guarded(app, config.api_key), {route.path for route in routes}
    )
    return logged(counted, every_request=config.access_log) if log_requests else counted


async def _no_such_route(request: Request, error: Exception) -> errors.HttpError:
    assert isinstance(error, HTTPException)
    status, path = error.status_code, request.scope["path"]
    message = f"there is no route {request.method} {path!r}"
    if status == 404 and path in _ADVICE:
        status, advice = _ADVICE[path]
        message = f"there is no route {path}; {advice}"
    refusal = errors.HttpError(status, message)
    refusal.headers |= error.headers or {}
    return refusal


class _Embedded:
    """Handles lifespan events, websockets and path prefixes, which only other servers send."""

    def __init__(self, driver: Driver, app: ASGIApp) -> None:
        self._driver = driver  # A driver that nothing refers to would close itself.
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
