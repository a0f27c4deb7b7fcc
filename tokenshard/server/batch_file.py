"""Admits and answers the lines of an OpenAI batch file with the routes' own code, and no HTTP."""

import asyncio
import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import starlette.requests

from tokenshard.api.errors import EngineError, InvalidRequestError
from tokenshard.api.outputs import RequestOutput
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import checked
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.request import Request
from tokenshard.formats import piecewise
from tokenshard.formats.input_files import ExtraColumns, without_columns
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import parse_json
from tokenshard.server import generation
from tokenshard.server.calls import Call, ServerState
from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import HttpError, as_http_error
from tokenshard.server.pending import Quota
from tokenshard.server.routes import chat, completions, messages, pooling, responses

logger = logging.getLogger(__name__)

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_SCORING = {"/classify": pooling.read_classify, "/pooling": pooling.read_pooling}
_ROUTES = {
    _CHAT: chat.read_call,
    _COMPLETIONS: completions.read_call,
    "/v1/responses": responses.read_call,
    "/v1/messages": messages.read_call,
    **_SCORING,
}
_LENGTHS = "max_tokens", "max_completion_tokens", "max_output_tokens"


class _Fields(msgspec.Struct, frozen=True):
    custom_id: Any = None
    method: str = "POST"
    url: str | None = None
    body: dict[str, Any] | None = None


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: Any
    post: tuple[str, bytes] | InvalidRequestError  # The URL and the body.
    has_max_tokens: bool = False


class Response(NamedTuple):
    body: Iterable[bytes]  # JSON, which is encoded as it is read.
    failure: Failure | None = None


Respond = Callable[[Sequence[RequestOutput]], Response]


class BatchRoutes(contextlib.AbstractContextManager["BatchRoutes"]):
    def __init__(self, engine: Engine, config: ServerConfig, ignored: Collection[str]) -> None:
        self._engine, self._server = engine, ServerState(engine, config)
        self._loop, self._ignored = asyncio.Runner(), ignored
        # A column that names a sampling parameter is kept, so that validation refuses it.
        self._columns = ExtraColumns(
            {*_Fields.__struct_fields__, *SamplingParams.__struct_fields__}
        )

    def __exit__(self, *_: object) -> None:
        self._loop.close()

    def read(self, number: int, text: str) -> Line:
        """Read every line in order, even one that is not run, so that each draws its own seed."""
        custom_id = None
        try:
            row = parse_json(text.encode(errors="surrogateescape"))
            custom_id = row.get("custom_id")
            row = self._columns.drop(without_columns(row, self._ignored), f"line {number}")
            url, body = _checked_post(checked(_Fields, row, "field"))
        except InvalidRequestError as error:
            return Line(number, custom_id, error)
        draws = url not in _SCORING
        if draws and self._engine.config.seed is not None and body.get("seed") in (None, -1):
            body["seed"] = self._engine.admission.draw_seed()
        bounded = url == _COMPLETIONS or not draws or any(map(body.get, _LENGTHS))
        # Unlike msgspec, which writes null, this keeps a NaN for the route to refuse.
        encoded = json.dumps(body, ensure_ascii=False).encode()
        return Line(number, custom_id, (url, encoded), bounded)

    def admit(self, line: Line) -> tuple[list[Request], Respond]:
        """The line's requests, and a function that makes its response from their outputs."""
        try:
            if isinstance(line.post, InvalidRequestError):
                raise line.post
            url, body = line.post
            if len(body) > (limit := self._server.config.max_body_bytes):
                raise HttpError(413, f"the body is larger than max_body_bytes ({limit:,})")
            headers = starlette.requests.Request({"type": "http", "headers": []})
            call = Call(self._server, headers, body, Quota())
            prompts, admit, reply_format = self._loop.run(_ROUTES[url](call))
            requests, _ = generation.admit_all(call, prompts, admit)
        except Exception as error:
            refusal = _failed(error)
            return [], lambda _: refusal

        def respond(outputs: Sequence[RequestOutput]) -> Response:
            try:
                reply = generation.whole_reply(call, requests, outputs, reply_format)
                rest = piecewise.chunks(reply.pieces)
                return Response(itertools.chain([next(rest)], rest))
            except Exception as error:
                return _failed(error)

        return requests, respond


def encode(line: Line, response: Response, fingerprint: str) -> Iterable[bytes]:
    """The line of the output file that answers `line`."""
    request_id, failure = f"line-{line.number}", response.failure
    answer = {
        "id": f"batch-{request_id}",
        "custom_id": line.custom_id,
        "fingerprint": fingerprint,
        "response": {
            "status_code": failure.code if failure else 200,
            "request_id": request_id,
            "body": piecewise.Deferred(iter(response.body)),
        },
        "error": failure,
    }
    return itertools.chain(piecewise.json_pieces(answer), [b"\n"])


def _checked_post(fields: _Fields) -> tuple[str, dict[str, Any]]:
    if fields.custom_id is None or fields.body is None:
        raise InvalidRequestError("a line needs custom_id, url and body")
    if fields.method.upper() != "POST" or fields.url is None or fields.url not in _ROUTES:
        raise InvalidRequestError(f"a line must POST to one of {', '.join(_ROUTES)}", "url")
    if fields.body.get("stream"):
        raise InvalidRequestError("stream does not apply to a file", "stream")
    return fields.url, fields.body


def _failed(error: Exception) -> Response:
    """As under a server, a fault in one request does not end the others."""
    if isinstance(error, EngineError):
        raise error  # The line is left unanswered, so that a resumed run tries it again.
    failure = (http_error := as_http_error(error)).failure
    if failure.code == 500 and not isinstance(error, HttpError):
        logger.error("a request failed", exc_info=error)
    return Response([msgspec.json.encode(http_error.body(_CHAT))], failure)
