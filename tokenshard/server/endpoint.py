"""One HTTP exchange: read the body, run the handler, and send its reply at the client's pace."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain

from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tokenshard.formats.piecewise import CHUNK_BYTES, chunks
from tokenshard.server.calls import Call, Reply, ServerState, Stream
from tokenshard.server.errors import HttpError
from tokenshard.server.pending import Quota

logger = logging.getLogger(__name__)

Handler = Callable[[Call], Awaitable[Reply | Stream]]


def route(method: str, path: str, handler: Handler, queued: bool = False) -> Route:
    """A call to a `queued` route counts as pending, and gets 429 when the server is full."""
    return Route(path, _Endpoint(handler, queued), methods=[method], name=handler.__name__)


class _Endpoint:
    def __init__(self, handler: Handler, queued: bool) -> None:
        self._handler, self._queued = handler, queued

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        server: ServerState = request.app.state.server
        with contextlib.suppress(ClientDisconnect), server.pending.quota() as quota:
            call = Call(server, request, await self._read(request, server, quota), quota)
            answer = asyncio.create_task(self._answer(call, send))
            # After the body, the only message left to receive is that the client has gone.
            gone = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                answer.cancel()
                if quota.request_ids:
                    server.engine.abort(quota.request_ids)
            if not answer.done():
                await asyncio.wait([answer])
            if not answer.cancelled():
                answer.result()

    async def _read(self, request: Request, server: ServerState, quota: Quota) -> bytes:
        limit, timeout = server.config.max_body_bytes, server.config.client_timeout
        too_large = f"the body is larger than max_body_bytes ({limit:,})"
        if int(request.headers.get("content-length", 0)) > limit:
            raise HttpError(413, too_large)
        if self._queued:
            server.pending.grow(quota, sequences=1)
        body = bytearray()
        try:
            async with asyncio.timeout(timeout):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise HttpError(413, too_large)
                    if self._queued:
                        server.pending.grow(quota, size=len(piece))
        except TimeoutError:
            raise HttpError(408, f"the body took over client_timeout ({timeout:g} s)") from None
        return bytes(body)

    async def _answer(self, call: Call, send: Send) -> None:
        reply = await self._handler(call)
        sender = _Sender(send, call.server.config.client_timeout)
        if isinstance(reply, Stream):
            await sender.start(reply.media_type, (b"cache-control", b"no-cache"))
            async with contextlib.aclosing(reply.messages) as messages:
                async for pieces in messages:
                    await sender.write(chunks(pieces))
            await sender.end()
            return
        rest = chunks(reply.pieces)
        if len(first := next(rest)) < CHUNK_BYTES:  # Only the last chunk is so short.
            await sender.start(reply.media_type, (b"content-length", b"%d" % len(first)))
            await sender.end(first)
        else:
            await sender.start(reply.media_type)
            await sender.write(chain([first], rest))
            await sender.end()


class _Sender:
    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout

    async def start(self, media_type: str, *headers: tuple[bytes, bytes]) -> None:
        listed = [(b"content-type", media_type.encode()), *headers]
        await self._put({"type": "http.response.start", "status": 200, "headers": listed})

    async def write(self, body: Iterable[bytes]) -> None:
        for chunk in body:
            await self._put({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)  # While the client keeps up, sending lets no other call run.

    async def end(self, last: bytes = b"") -> None:
        await self._put({"type": "http.response.body", "body": last})

    async def _put(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._send(message)
        except TimeoutError:
            logger.warning("dropped a client that read nothing for %g s", self._timeout)
            raise ClientDisconnect from None
