"""Answers the lines of an OpenAI batch file by calling the server's routes, with no socket."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

import msgspec
from starlette.types import Message

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import checked
from tokenshard.driver.engine import Engine
from tokenshard.formats.input_files import ExtraColumns
from tokenshard.formats.requests import parse_json
from tokenshard.server.app import build_app
from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import as_http_error

logger = logging.getLogger(__name__)

_URLS = "/v1/chat/completions", "/v1/completions"
_RETRY_SECONDS = 0.1


class _Line(msgspec.Struct, frozen=True):
    custom_id: Any = None
    method: str = "POST"
    url: str | None = None
    body: dict[str, Any] | None = None


class Answer(NamedTuple):
    line: bytes  # The line to write to the output file.
    problem: str | None


class BatchRunner:
    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._engine, self._app = engine, build_app(engine, config, log_requests=False)
        self._columns = ExtraColumns(_Line.__struct_fields__)

    async def answers(self, lines: Iterable[tuple[int, str]]) -> AsyncIterator[Answer]:
        """One for each numbered line, in order, while the lines after it are already running."""
        window: deque[asyncio.Task[Answer]] = deque()
        config = self._engine.config
        for number, line in lines:
            window.append(asyncio.create_task(self._answer(number, line)))
            if len(window) >= 4 * config.max_num_seqs * config.data_parallel_size:
                yield await window.popleft()
        while window:
            yield await window.popleft()

    async def _answer(self, number: int, line: str) -> Answer:
        custom_id, request_id = None, f"line-{number}"
        try:
            row = parse_json(line.encode(errors="surrogateescape"))
            custom_id = row.get("custom_id")
            fields = self._columns.drop(row, f"line {number}")
            url, request = self._request(checked(_Line, fields, "field"))
            while (reply := await self._post(url, request))[0] == 429:  # Earlier lines will end.
                await asyncio.sleep(_RETRY_SECONDS)
            status, body = reply
        except InvalidRequestError as error:
            status, body = 400, bytes(as_http_error(error).response().body)
        failure = None if status == 200 else msgspec.json.decode(body)["error"]
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        answer = {"id": f"batch-{request_id}", "custom_id": custom_id, "response": response}
        encoded = msgspec.json.encode(answer | {"error": failure}) + b"\n"
        return Answer(encoded, failure and f"line {number}: {failure['message']}")

    def _request(self, line: _Line) -> tuple[str, bytes]:
        if line.custom_id is None or line.body is None:
            raise InvalidRequestError("a line needs custom_id, url and body")
        if line.method.upper() != "POST" or line.url is None or line.url not in _URLS:
            raise InvalidRequestError(f"a line must POST to {' or '.join(_URLS)}", "url")
        if line.body.get("stream"):
            raise InvalidRequestError("stream does not apply to a file", "stream")
        # Threads admit the lines in no fixed order, so the engine's seed is applied here.
        if self._engine.config.seed is not None and line.body.get("seed") is None:
            line.body["seed"] = self._engine.admission.draw_seed()
        # Unlike msgspec, which writes null, this keeps a NaN for the route to refuse.
        return line.url, json.dumps(line.body, ensure_ascii=False).encode()

    async def _post(self, url: str, body: bytes) -> tuple[int, bytes]:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": []}
        try:
            await self._app(scope, incoming.get, send)
        except Exception:  # As under a server, a fault in one request must not end the others.
            logger.exception("a request failed")
            failed = as_http_error(Exception()).response()
            return failed.status_code, bytes(failed.body)
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)
