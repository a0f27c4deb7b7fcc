"""Who may call what."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenshard.api.errors import ConfigError
from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import HttpError

_OPEN_PATH = "/health"


def check_key(key: str | None) -> None:
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise ConfigError("the API key must be one or more ASCII characters, with no spaces")


def check_access(config: ServerConfig, on_loopback: bool) -> None:
    check_key(config.api_key)
    if config.enable_admin_routes and config.api_key is None and not on_loopback:
        raise ConfigError(
            f"--enable-admin-routes needs --api-key, since host {config.host!r} is not loopback"
        )


def is_authorised(scope: Scope, key: str | None) -> bool:
    if key is None:
        return True
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Anthropic's clients send the second header.
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in given)


def guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    """Checks the key in front of the router, so that no route can be left unguarded."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == _OPEN_PATH or is_authorised(scope, key):
            await app(scope, receive, send)
        else:
            ways = "'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            message = f"the API key is missing or wrong; send it as {ways}"
            await HttpError(401, message)(scope, receive, send)

    return guard
