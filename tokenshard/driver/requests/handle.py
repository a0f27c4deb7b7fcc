"""The caller's end of a submitted request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator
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
        self._request.wait(timeout=timeout)
        return Reader(self._request).read()

    def abort(self) -> None:
        """End the request. What it has generated stays in its result."""
        if not self.done():
            self._abort(self.request_id)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self._request.wait_async().__await__()
        return (yield from _read_async(Reader(self._request)).__await__())

    def __iter__(self) -> Iterator[RequestOutput]:
        reader = Reader(self._request, self._kind is RequestOutputKind.CUMULATIVE)
        while True:
            self._request.wait(self._changes_seen(reader))
            yield (output := reader.read())
            if output.finished:
                return

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        reader = Reader(self._request, self._kind is RequestOutputKind.CUMULATIVE)
        while True:
            await self._request.wait_async(self._changes_seen(reader))
            yield (output := await _read_async(reader))
            if output.finished:
                return

    def _changes_seen(self, reader: Reader) -> int | None:
        """A request that is not streamed has one item, at its end."""
        return reader.changes if self._request.is_streamed else None


async def _read_async(reader: Reader) -> RequestOutput:
    rows, size = reader.unread()
    if rows <= _INLINE_ROWS and size <= _INLINE_BYTES:
        return reader.read()
    return await asyncio.to_thread(reader.read)
