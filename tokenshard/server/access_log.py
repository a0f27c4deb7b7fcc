"""A line for each request that fails, or for every request. No body, query or header is logged."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import LACKING
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import GenerateRequest
from tokenshard.server.errors import FAILURE

logger = logging.getLogger(__name__)

_LONGEST_PATH = 200
# The message of these statuses names the server's key or one of its limits, and quotes no request.
_ABOUT_THE_SERVER = 401, 408, 413, 429
# The `param` of an unknown field is the client's own text, so only these names are logged.
_FIELDS = {*GenerateRequest.__struct_fields__, *SamplingParams.__struct_fields__, *LACKING}


def logged(app: ASGIApp, every_request: bool) -> ASGIApp:
    async def log(scope: Scope, receive: Receive, send: Send) -> None:
        started, status, is_complete = time.monotonic(), "-", False

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            await send(message)
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                is_complete = not message.get("more_body")

        try:
            await app(scope, receive, watch)
        finally:
            failure = scope.get(FAILURE)
            # A health probe repeats endlessly, and the engine has already logged its own failure.
            is_refusal = failure is not None and scope["path"] != "/health"
            if is_refusal or every_request:
                unfinished = "" if is_complete else ": the client left before the reply's end"
                logger.log(
                    logging.WARNING if is_refusal else logging.INFO,
                    "%s %s %s %s in %.3f s%s",
                    (scope.get("client") or "-")[0],
                    quote(scope["method"]),
                    quote(scope["path"][:_LONGEST_PATH], errors="replace"),
                    status,
                    time.monotonic() - started,
                    f": {_cause(failure)}" if failure else unfinished,
                )

    return log


def _cause(failure: Failure) -> str:
    """Leaves out any message that may quote the request. Only the client gets that."""
    if failure.code in _ABOUT_THE_SERVER:
        return f"{failure.type}: {failure.message}"
    return f"{failure.type} in {failure.param}" if failure.param in _FIELDS else failure.type
