"""Routes that act on other clients' requests or on the engine: --enable-admin-routes.

A handler here needs only `@_admin`. It reads its body with `call.fields` and its query from
`call.request.query_params`, and waits for the engine in `asyncio.to_thread`.
"""

import functools
from collections.abc import Callable

import msgspec
from starlette.routing import Route

from tokenshard.schema.errors import InvalidRequestError
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import Handler, route
from tokenshard.server.errors import HttpError

ROUTES: list[Route] = []


def _admin(method: str, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(call: Call) -> Reply | Stream:
            # Any web page can make its visitor's browser post to loopback, but not without Origin.
            if call.backend.config.api_key is None and "origin" in call.request.headers:
                raise HttpError(403, "admin routes take calls from browsers only with an API key")
            return await handler(call)

        ROUTES.append(route(method, path, guarded))
        return handler

    return register


class AbortBody(msgspec.Struct, frozen=True):
    request_ids: list[str] | None = None


@_admin("POST", "/abort_requests")
async def abort_some_or_all(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    aborted = call.service.abort(call.backend.pending.request_ids(names) if names else None)
    return Reply.json({"status": "aborted", "aborted": aborted})


@_admin("POST", "/inference/v1/abort_requests")
async def abort_named(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    if names is None:
        raise InvalidRequestError("request_ids is missing", "request_ids")
    call.service.abort(call.backend.pending.request_ids(names))
    return Reply(media_type="text/plain")
