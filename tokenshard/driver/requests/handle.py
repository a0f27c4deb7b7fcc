"""The caller's end of a submitted request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from tokenshard.api.outputs import RequestOutput
from tokenshard.api.params import RequestOutputKind
from tokenshard.driver.requests.reader import Reader
from tokenshard.driver.requests.request import Request

# Detokenising or copying more than this would hold up an event loop.
_INLINE_ROWS, _INLINE_BYTES = 256, 2**20


class RequestHandle:
    """Wait with `result()` or `await`, or stream with `for` or `async for`.

    Items of a stream follow the request's `output_kind`. A reader that is slower than the engine
    gets fewer and larger items. Leaving a stream early does not abort the request.
    """

    def __init__(self, request: Request, abort: Callable[[str], object]) -> None:
        self._request, self._abort = request, abort
        self._kind = request.params.output_kind

    @property
    def request_id(self) -> str:
        return self._request.id

    def done(self) -> bool:
        return self._request.done

    def result(self, timeout: float | None = None) -> RequestOutput:
        """The whole output, once the request has ended. Raises TimeoutError after `timeout` s."""
        if not self.done():
            self._request.ending().result(timeout)
        return Reader(self._request).read()

    def abort(self) -> None:
        """End the request. What it has generated stays in its result."""
        if not self.done():
            self._abort(self.request_id)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from asyncio.wrap_future(self._request.ending()).__await__()
        return (yield from _read_async(Reader(self._request)).__await__())

    def __iter__(self) -> Iterator[RequestOutput]:
        reader = Reader(self._request, self._kind is RequestOutputKind.CUMULATIVE)
        while True:
            while pending := self._pending(reader):
                pending.result()
            yield (output := reader.read())
            if output.finished:
                return

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        reader = Reader(self._request, self._kind is RequestOutputKind.CUMULATIVE)
        while True:
            while pending := self._pending(reader):
                await asyncio.wrap_future(pending)
            yield (output := await _read_async(reader))
            if output.finished:
                return

    def _pending(self, reader: Reader) -> Future[None] | None:
        if self._request.is_streamed and not self._request.finished:
            return self._request.next_change(reader.changes)
        # The last item waits until the engine has let go of the request, and its id is free again.
        return None if self.done() else self._request.ending()


async def _read_async(reader: Reader) -> RequestOutput:
    rows, size = reader.unread()
    if rows <= _INLINE_ROWS and size <= _INLINE_BYTES:
        return reader.read()
    return await asyncio.to_thread(reader.read)
