"""A line for each request that fails, or for every request. No body, query or header is logged."""

import logging
import re
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenshard.formats.replies import Failure
from tokenshard.server.errors import FAILURE

logger = logging.getLogger(__name__)

_LONGEST_PATH = 200
_ABOUT_THE_SERVER = 401, 408, 413, 429, 503  # These statuses have messages that quote no request.
# Any other message brings in a request's own text, or a library's, with one of these marks.
_QUOTATION = re.compile(r"""[:="`({\[<\n]|(?<![a-z]{2})'""")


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
            # A probe asks again and again, and the engine has logged why it is unwell.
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
    """The message up to where it begins to quote anything. The client gets all of it."""
    if failure.code in _ABOUT_THE_SERVER:
        return failure.message
    message = re.sub(r"^prompt \d+: ", "", failure.message)
    message = re.sub(r"\b(message|tool)s\[(\d+)\]", r"\1 \2", message)
    if not (mark := _QUOTATION.search(message)):
        return message
    head = message[: mark.start()].rstrip()
    return f"bad value for {head}" if mark[0] in "=:" and " " not in head else f"{head} ..."
