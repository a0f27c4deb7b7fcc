"""What guards every route of --enable-admin-routes, and the routes that abort requests."""

import functools
from collections.abc import Callable

import msgspec
from starlette.routing import Route

from tokenshard.api.errors import InvalidRequestError
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import Handler, route
from tokenshard.server.errors import HttpError

ROUTES: list[Route] = []


def admin_route(routes: list[Route], method: str, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(call: Call) -> Reply | Stream:
            # Any web page can make its visitor's browser post to loopback, but not without Origin.
            if call.server.config.api_key is None and "origin" in call.request.headers:
                raise HttpError(403, "admin routes take calls from browsers only with an API key")
            return await handler(call)

        routes.append(route(method, path, guarded))
        return handler

    return register


class AbortBody(msgspec.Struct, frozen=True):
    request_ids: list[str] | None = None


@admin_route(ROUTES, "POST", "/abort_requests")
async def abort_some_or_all(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    aborted = call.engine.abort(call.server.pending.request_ids(names) if names else None)
    return Reply.json({"status": "aborted", "aborted": aborted})


@admin_route(ROUTES, "POST", "/inference/v1/abort_requests")
async def abort_named(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    if names is None:
        raise InvalidRequestError("request_ids is missing", "request_ids")
    call.engine.abort(call.server.pending.request_ids(names))
    return Reply(media_type="text/plain")
