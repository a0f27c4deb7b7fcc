"""Every failure, as the one JSON shape that all routes share."""

from collections.abc import Mapping

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenshard.api.errors import EngineError, InvalidRequestError, TokenshardError
from tokenshard.formats.replies import Failure

FAILURE = "tokenshard.failure"  # The key of the ASGI scope where the access log finds the cause.
_LONGEST_TEXT = 2000  # Messages are cut to this length, since one may quote megabytes of a body.
_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "RequestTooLargeError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class _FailureResponse(Response):
    def __init__(self, failure: Failure, headers: Mapping[str, str] | None) -> None:
        body = msgspec.json.encode({"error": failure})
        super().__init__(body, failure.code, headers, "application/json")
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE] = self._failure
        await super().__call__(scope, receive, send)


class HttpError(Exception):
    def __init__(self, code: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(_shorten(message), _TYPES[code], param and _shorten(param), code)

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return _FailureResponse(self.failure, headers or _HEADERS.get(self.failure.code))


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case InvalidRequestError():
            return HttpError(400, Failure.refused(error).message, error.param)
        case EngineError():
            return HttpError(503, str(error))
        case TokenshardError():
            return HttpError(400, str(error))
    return HttpError(500, "the server failed on this request; its log has the cause")


async def _answer(_: Request, error: Exception) -> Response:
    return as_http_error(error).response()


HANDLERS = {
    **dict.fromkeys([HttpError, TokenshardError], _answer),
    Exception: _answer,  # Starlette raises such an error again afterwards, so it is logged.
}


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
