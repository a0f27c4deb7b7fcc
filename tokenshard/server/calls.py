"""What a route's handler gets, and what it returns."""

import asyncio
import itertools
import re
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec
from starlette.requests import Request

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import checked
from tokenshard.driver.engine import Engine
from tokenshard.formats.piecewise import Piece, json_pieces
from tokenshard.formats.requests import parse_json
from tokenshard.protocol.weight_transfer import TransferInit
from tokenshard.server.config import ServerConfig
from tokenshard.server.errors import HttpError
from tokenshard.server.metrics import Metrics
from tokenshard.server.pending import Pending, Quota
from tokenshard.server.token_names import TokenNames

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

MAX_NESTING = 32
MAX_OBJECTS = 2**19  # A body's strings, arrays and objects, each of which takes about 100 bytes.
_OBJECT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]', re.DOTALL)
MAX_NUMBERS = 3 * 2**19  # in one array, which is more than any field takes
_LONG_ARRAY = re.compile(rb'\[[^][{}"]{%d,}+' % (2 * MAX_NUMBERS))
_TINY_BODY = 4 * 1024  # Reading so few bytes takes less time than handing them to a thread.
_LARGE_BODY = 256 * 1024


@dataclass(frozen=True)
class Reply:
    pieces: Iterable[Piece] = ()
    media_type: str = "application/json"

    @classmethod
    def json(cls, document: Any) -> Self:
        return cls(json_pieces(document))


@dataclass(frozen=True)
class Stream:
    messages: AsyncGenerator[Iterable[Piece], None]
    media_type: str


class ServerState:
    """What all calls share."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self.engine, self.config = engine, config
        self.started = int(time.time())
        self.pending = Pending(config)
        self.metrics = Metrics(engine, self.pending)
        # The address at which the trainer's WeightSender waits.
        self.transfer: TransferInit | None = None
        self.token_names = TokenNames(engine.model.tokenizer, config.return_tokens_as_token_ids)
        # Tokenising megabytes takes seconds and much memory, so large bodies queue on their own.
        self.small_bodies = ThreadPoolExecutor(4, "tokenshard-admit")
        self.large_bodies = ThreadPoolExecutor(1, "tokenshard-admit-large")
        # So do requests with a grammar. Few new ones are tried at once, and their threads only
        # wait, so there are enough that a grammar which is known finds one free.
        self.grammars = ThreadPoolExecutor(128, "tokenshard-admit-grammar")


class Call:
    def __init__(self, server: ServerState, request: Request, body: bytes, quota: Quota) -> None:
        self.server, self.engine = server, server.engine
        self.request, self.body, self.quota = request, body, quota
        self.arrived = time.monotonic()
        self._threads = server.large_bodies if len(body) > _LARGE_BODY else server.small_bodies

    async def run_in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Do work that may take long whatever the body's size, such as admission."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def read_body(self, work: Callable[..., T], *args: Any) -> T:
        """Do work that the body's size bounds. Only a tiny body is read on the event loop."""
        if len(self.body) <= _TINY_BODY:
            return work(*args)
        return await self.run_in_thread(work, *args)

    def expect_grammar(self) -> None:
        """Do the rest of this call's work where it cannot hold up calls without a grammar."""
        if self._threads is self.server.small_bodies:
            self._threads = self.server.grammars

    async def parse(self, read: Callable[[dict[str, Any]], T]) -> T:
        """What `read` makes of the JSON body. No body counts as an empty object."""
        return await self.read_body(lambda: read(_shallow(parse_json(_sparse(self.body) or b"{}"))))

    async def fields(self, struct: type[S]) -> S:
        """The body as `struct`, whose fields all have defaults. Any other is refused by name."""
        return await self.parse(lambda body: checked(struct, body, "field"))

    def model_name(self, name: str | None) -> str:
        """What a reply calls the model that a request has named."""
        return self.engine.model.name if name is None or name in self.engine.model.names else name

    def check_model(self, name: str | None) -> None:
        """A name may be the model's or a LoRA adapter's."""
        if name not in (None, *self.engine.model.names) and name not in self.engine.loras.loaded:
            served = " or ".join(map(repr, [*self.engine.model.names, *self.engine.loras.loaded]))
            raise HttpError(404, f"this server has the model {served}, not {name!r}", "model")


def _sparse(body: bytes) -> bytes:
    """Parsing holds the GIL, and may take twenty times the body's memory, so this comes first."""
    if sum(map(body.count, (b"[", b"{"))) + body.count(b'"') // 2 > MAX_OBJECTS:
        # That count includes brackets and quotes within strings, and this slower one does not.
        past_the_limit = itertools.islice(_OBJECT.finditer(body), MAX_OBJECTS, None)
        if next(past_the_limit, None):
            message = (
                f"the body has too many strings, arrays and objects: the limit is {MAX_OBJECTS:,}"
            )
            raise InvalidRequestError(message)
    if any(body.count(b",", *array.span()) >= MAX_NUMBERS for array in _LONG_ARRAY.finditer(body)):
        raise InvalidRequestError(f"an array has too many numbers: the limit is {MAX_NUMBERS:,}")
    return body


def _shallow(body: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        members = (value.values() if type(value) is dict else value for value in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
        if not level:
            return body
    raise InvalidRequestError(f"the body nests deeper than {MAX_NESTING} levels")
