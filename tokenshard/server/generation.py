"""Runs a call's requests and answers with their results, for all three generating routes.

A result is a list of parts, each of one choice. A stream has one part in each message, and a whole
reply has them all. The same code formats both, so they cannot differ.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Self

import msgspec

from tokenshard.api.errors import InvalidRequestError, TokenshardError
from tokenshard.api.outputs import CompletionOutput, RequestOutput
from tokenshard.api.params import RequestOutputKind, SamplingParams
from tokenshard.api.validation import checked
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.driver.requests.open_requests import Watcher
from tokenshard.driver.requests.reader import empty_output
from tokenshard.driver.requests.request import Request
from tokenshard.formats.piecewise import Piece, json_pieces
from tokenshard.formats.replies import CompletionTokensDetails, Failure, PromptTokensDetails, Usage
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.errors import FAILURE, HttpError, as_http_error
from tokenshard.utils import without_nulls

# Streams read deltas. A whole result does not depend on the kind, so every request asks for them.
DELTAS = {"output_kind": RequestOutputKind.DELTA}
_MASKS_OVERFLOW = "the server is full: masks exceed max_pending_bytes"
_LONGEST_ID = 512  # The id is limited because every message of a stream repeats it.


@dataclass(frozen=True)
class ChoicePart:
    """One choice, or its next tokens."""

    index: int  # The choice's index among those of all the call's prompts.
    choice: CompletionOutput
    prompt: RequestOutput  # The request's first output, which has the prompt's fields.
    params: SamplingParams
    opens_choice: bool  # True for a choice's first part.
    opens_prompt: bool  # True for the first part of all that belong to one prompt.


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # OpenAI pads events for this, but no client reads that.

    @property
    def always_includes_usage(self) -> bool:
        return self.include_usage and self.continuous_usage_stats

    @classmethod
    def parse(cls, stream: bool, options: Mapping[str, Any] | None) -> Self | None:
        """Returns None if the reply is not streamed."""
        options = without_nulls(options or {})
        if not stream and any(options.values()):
            raise InvalidRequestError("stream_options needs stream", "stream_options")
        return checked(cls, options, "stream option") if stream else None


class ReplyEncoding:
    """Encodes a reply as JSON, and a stream's messages as server-sent events."""

    media_type, stream_media_type = "application/json", "text/event-stream"
    end: Sequence[Piece] = (b"data: [DONE]\n\n",)

    def whole(self, document: Any) -> Iterable[Piece]:
        return json_pieces(document)

    def message(self, document: Any) -> Iterable[Piece]:
        yield b"data: "
        yield from json_pieces(document)
        yield b"\n\n"

    def failure(self, failure: Failure) -> Iterable[Piece]:
        return self.message({"error": failure})


@dataclass(frozen=True)
class ReplyFormat:
    """How a route answers."""

    names: Sequence[str]  # A client can abort the call by any of these ids.
    document: Callable[[list[ChoicePart], Usage | None], Any]
    stream: StreamOptions | None
    encoding: ReplyEncoding
    # Gives what to report in place of each choice.
    edit: Callable[[CompletionOutput], CompletionOutput] = lambda choice: choice
    # If true, a stream begins with an empty part for each choice, in order.
    announces_choices: bool = False
    # Gives the reasoning tokens that a part adds, or None if the reply can hold no reasoning.
    count_reasoning: Callable[[ChoicePart], int | None] = lambda part: None


class Generation(NamedTuple):
    """What a route has read from a call: the arguments of `respond`."""

    prompts: Sequence[Any]
    admit: Callable[[Any], Request]
    reply_format: ReplyFormat


def client_id(call: Call, given: str | None) -> str:
    chosen = call.request.headers.get("x-request-id") or given
    if chosen and len(chosen) > _LONGEST_ID:
        raise InvalidRequestError(f"request_id has over {_LONGEST_ID} characters", "request_id")
    return uuid.uuid4().hex if chosen is None else chosen


async def respond(
    call: Call, prompts: Sequence[Any], admit: Callable[[Any], Request], reply_format: ReplyFormat
) -> Reply | Stream:
    requests, size = await call.run_in_thread(admit_all, call, prompts, admit)
    handles = _start(call, requests, size, reply_format.names)
    if reply_format.stream:
        results = _Results(call, requests, reply_format)
        return Stream(
            _messages(call, handles, results, reply_format, reply_format.stream),
            reply_format.encoding.stream_media_type,
        )
    outputs = []
    for handle in handles:
        outputs.append(output := await handle)
        _check_succeeded(call.engine, output)  # The other prompts need not finish first.
        if call.quota.has_overflowed:
            raise HttpError(500, _MASKS_OVERFLOW)
    call.quota.request_ids = ()  # They have all ended, so there is nothing left to abort.
    return whole_reply(call, requests, outputs, reply_format)


def whole_reply(
    call: Call, requests: list[Request], outputs: Iterable[RequestOutput], reply_format: ReplyFormat
) -> Reply:
    results, encoding = _Results(call, requests, reply_format), reply_format.encoding
    parts = [part for number, output in enumerate(outputs) for part in results.add(number, output)]
    return Reply(encoding.whole(reply_format.document(parts, results.usage)), encoding.media_type)


def admit_all(
    call: Call, prompts: Sequence[Any], admit: Callable[[Any], Request]
) -> tuple[list[Request], int]:
    """Refuses a call that could never fit this server, at the first prompt that shows it."""
    config, requests, size = call.server.config, [], 0
    byte_limits = {
        "max_output_bytes": call.engine.config.max_output_bytes,
        "max_pending_bytes": config.max_pending_bytes - len(call.body),
    }
    for number, prompt in enumerate(prompts):
        try:
            requests.append(request := admit(prompt))
        except InvalidRequestError as error:
            raise error.at(f"prompt {number}") if len(prompts) > 1 else error from None
        if (count := len(prompts) * request.params.n) > config.max_pending_sequences:
            limit = f"max_pending_sequences is {config.max_pending_sequences:,}"
            raise InvalidRequestError(f"this asks for {count:,} choices, but {limit}", "n")
        size += request.output_bytes.total
        for name, room in byte_limits.items():
            if size > room:
                message = f"could take {size:,} bytes, but {name} leaves {room:,}"
                raise InvalidRequestError(f"this request's outputs {message}")
    return requests, size


def _start(
    call: Call, requests: list[Request], size: int, names: Sequence[str]
) -> list[RequestHandle]:
    more = sum(request.params.n for request in requests) - call.quota.sequences
    call.server.pending.grow(call.quota, more, size)
    call.quota.names, call.quota.request_ids = names, [request.id for request in requests]
    return call.engine.submit(requests, {each: _watcher(call, each) for each in requests})


def _watcher(call: Call, request: Request) -> Watcher:
    """Runs on the engine's thread. Masks beyond those reserved count as pending when they come."""
    record_metrics = call.server.metrics.watcher(request, call.arrived)
    pending, quota, counted = call.server.pending, call.quota, request.output_bytes.masks

    def watch() -> None:
        nonlocal counted
        record_metrics()
        if (more := request.progress.growing_bytes - counted) > 0:
            counted += more
            if not pending.add_masks(quota, more):
                quota.has_overflowed = True
                call.engine.fail(request, _MASKS_OVERFLOW)

    return watch


def _check_succeeded(engine: Engine, output: RequestOutput) -> None:
    if failure := Failure.of(output):
        # If the engine is what failed, the status is 503, so that the client tries elsewhere.
        engine.check_alive()
        raise HttpError(failure.code, failure.message)


class _Results:
    """Cuts outputs into parts, and counts their tokens."""

    def __init__(self, call: Call, requests: list[Request], reply_format: ReplyFormat) -> None:
        self._engine, self._requests, self._edit = call.engine, requests, reply_format.edit
        self._announces_choices = reply_format.announces_choices and reply_format.stream is not None
        self._prompt_tokens, self._tokens = sum(len(request.prompt) for request in requests), 0
        self._prompts: dict[int, RequestOutput] = {}
        self._opened: set[int] = set()
        # The count would tell one client what another has sent, so the operator must ask for it.
        self._reports_cached_tokens = call.server.config.enable_prompt_tokens_details
        self._cached = [0] * len(requests)  # Each request's part of `_cached_tokens`.
        self._cached_tokens = 0
        self._count_reasoning = reply_format.count_reasoning
        self._reasoning: CompletionTokensDetails | None = None

    @property
    def usage(self) -> Usage:
        details = PromptTokensDetails(self._cached_tokens) if self._reports_cached_tokens else None
        total = self._prompt_tokens + self._tokens
        return Usage(self._prompt_tokens, self._tokens, total, details, self._reasoning)

    def add(self, number: int, output: RequestOutput) -> Iterator[ChoicePart]:
        _check_succeeded(self._engine, output)
        request = self._requests[number]
        params = request.params
        self._cached_tokens += output.num_cached_tokens - self._cached[number]
        self._cached[number] = output.num_cached_tokens
        choices: Iterable[CompletionOutput] = output.outputs
        if self._announces_choices and number not in self._prompts:
            choices = chain(map(empty_output, request.choices), choices)
        for choice in map(self._edit, choices):
            index = number * params.n + choice.index
            opens = index not in self._opened, number not in self._prompts
            self._opened.add(index)
            self._tokens += len(choice.token_ids)
            prompt = self._prompts.setdefault(number, output)
            part = ChoicePart(index, choice, prompt, params, *opens)
            if (more := self._count_reasoning(part)) is not None:
                earlier = self._reasoning.reasoning_tokens if self._reasoning else 0
                self._reasoning = CompletionTokensDetails(earlier + more)
            yield part


async def _messages(
    call: Call,
    handles: list[RequestHandle],
    results: _Results,
    reply_format: ReplyFormat,
    options: StreamOptions,
) -> AsyncGenerator[Iterable[Piece], None]:
    encoding = reply_format.encoding
    try:
        async with contextlib.aclosing(_merged(handles)) as deltas:
            async for number, delta in deltas:
                for part in results.add(number, delta):
                    usage = results.usage if options.always_includes_usage else None
                    yield encoding.message(reply_format.document([part], usage))
        if options.include_usage:
            yield encoding.message(reply_format.document([], results.usage))
    except (HttpError, TokenshardError) as error:
        call.request.scope[FAILURE] = failure = as_http_error(error).failure
        yield encoding.failure(failure)
    yield encoding.end


async def _merged(handles: list[RequestHandle]) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """All the handles' deltas as they come, each with its handle's number.

    A handle is read again only once its last delta has been taken, so none piles up.
    """
    streams = [aiter(handle) for handle in handles]
    reads: dict[int, asyncio.Future[RequestOutput]] = {}
    ready: asyncio.Queue[int] = asyncio.Queue()

    def read(number: int) -> None:
        reads[number] = asyncio.ensure_future(anext(streams[number]))
        reads[number].add_done_callback(lambda _: ready.put_nowait(number))

    try:
        for number in range(len(streams)):
            read(number)
        while reads:
            delta = reads.pop(number := await ready.get()).result()
            yield number, delta
            if not delta.finished:
                read(number)
    finally:
        for unfinished in reads.values():
            unfinished.cancel()
