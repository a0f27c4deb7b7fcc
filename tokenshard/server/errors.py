"""Every failure, in the JSON shape that a route's clients expect."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenshard.api.errors import (
    ContextLengthError,
    EngineError,
    InvalidRequestError,
    TokenshardError,
)
from tokenshard.formats.replies import Failure

FAILURE = "tokenshard.failure"  # The key of the ASGI scope where the access log finds the cause.
ANTHROPIC_PATH = "/v1/messages"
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
_ANTHROPIC_TYPES = {  # Any other status under 500 is an invalid_request_error.
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class HttpError(Exception):
    """It is also the ASGI app that answers with it, in the shape of the route that was called."""

    def __init__(self, code: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.headers = dict(_HEADERS.get(code, {}))
        self.failure = Failure(_shorten(message), _TYPES[code], param and _shorten(param), code)

    def body(self, path: str) -> dict[str, Any]:
        return for_anthropic(self.failure) if _is_anthropics(path) else {"error": self.failure}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE], body = self.failure, msgspec.json.encode(self.body(scope["path"]))
        response = Response(body, self.failure.code, self.headers, "application/json")
        await response(scope, receive, send)


class _PromptTooLong(HttpError):
    """Has the words by which Anthropic's clients know this error, or the code that OpenAI's do."""

    def body(self, path: str) -> dict[str, Any]:
        failure = self.failure
        if _is_anthropics(path):
            message = f"prompt is too long: {failure.message}"
            return for_anthropic(msgspec.structs.replace(failure, message=message))
        if path.startswith("/v1/"):
            return {"error": msgspec.structs.asdict(failure) | {"code": "context_length_exceeded"}}
        return super().body(path)


def for_anthropic(failure: Failure) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(failure.code, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


def as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case InvalidRequestError():
            kind = _PromptTooLong if isinstance(error, ContextLengthError) else HttpError
            return kind(400, Failure.refused(error).message, error.param)
        case EngineError():
            return HttpError(503, str(error))
        case TokenshardError():
            return HttpError(400, str(error))
    return HttpError(500, "the server failed on this request; its log has the cause")


async def _answer(_: Request, error: Exception) -> HttpError:
    return as_http_error(error)


HANDLERS = {
    **dict.fromkeys([HttpError, TokenshardError], _answer),
    Exception: _answer,  # Starlette raises such an error again afterwards, so it is logged.
}


def _is_anthropics(path: str) -> bool:
    return f"{path}/".startswith(f"{ANTHROPIC_PATH}/")


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
