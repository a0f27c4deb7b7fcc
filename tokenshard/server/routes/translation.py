"""What it takes to serve another protocol as a translation of the chat route.

A route turns its body into the fields of a chat, and a `Writer` turns that chat's reply into its
events. A whole reply is what those events have built, so it cannot differ from a stream.
"""

import abc
import contextlib
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import CompletionOutput, RequestOutput
from tokenshard.api.validation import checked, field_types
from tokenshard.formats.piecewise import Piece, json_pieces
from tokenshard.formats.replies import Failure, Usage
from tokenshard.server.agents import is_cut_off
from tokenshard.server.calls import Call
from tokenshard.server.generation import (
    ChoicePart,
    Generation,
    ReplyEncoding,
    ReplyFormat,
    StreamOptions,
)
from tokenshard.server.routes import chat, openai
from tokenshard.utils import shown, without_nulls

S = TypeVar("S", bound=msgspec.Struct)
Event = dict[str, Any]

_WITH_USAGE = StreamOptions(include_usage=True, continuous_usage_stats=True)
_PROTOCOLS_OWN = "index", "finish_reason", "stop_reason"  # Each protocol says these in its own way.


class Part(enum.Enum):
    """What a reply holds before its calls. The values are the keys of a chat's message."""

    REASONING = "reasoning"
    TEXT = "content"


class Ending(NamedTuple):
    choice: CompletionOutput
    is_cut_off: bool
    has_calls: bool
    usage: Usage
    outputs: dict[str, Any]  # What the request asked for beyond the protocol, such as `token_ids`.


def split(struct: type[S], fields: Mapping[str, Any]) -> tuple[S, dict[str, Any]]:
    """The protocol's own fields, and the others, which the chat route will read or refuse."""
    given = without_nulls(fields)
    own = {name: given.pop(name) for name in field_types(struct) if name in given}
    return checked(struct, own, "field"), given


def as_chat(translated: dict[str, Any], others: dict[str, Any]) -> chat.Parsed:
    fields = without_nulls(translated)
    for name, value in others.items():
        if fields.setdefault(name, value) != value:
            raise InvalidRequestError(f"{name} disagrees with this route's own fields", name)
    if fields.get("n", 1) != 1:
        raise InvalidRequestError("this route gives one reply; for n, use chat completions", "n")
    return chat.ChatBody.parse(fields)


def unsupported(place: str, value: Any, expected: str) -> InvalidRequestError:
    """Refuses a part of a request. `place` is its path, such as `input[2]`."""
    has_type = isinstance(value, dict) and "type" in value
    found = f"of type {shown(value['type'])}" if has_type else f"{shown(value)}"
    field = place.partition("[")[0].partition(".")[0]
    return InvalidRequestError(f"{place} ({found}) must be {expected}", field)


@contextlib.contextmanager
def blaming(own_names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal's `param` the field that the client sent, and not the chat's."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = own_names.get(error.param or "", error.param)
        raise


class Writer(ReplyEncoding, abc.ABC):
    """Writes one reply in a protocol whose events are named by their `type`."""

    id_prefix: ClassVar[str]
    end = ()

    def __init__(self, call: Call, body: chat.ChatBody) -> None:
        self.call, self.body = call, body
        self.heading, self._names = openai.heading(call, body, self.id_prefix, "")
        self._parts: list[ChoicePart] = []
        self._open: Part | None = None
        self._text: list[str] = []  # of the open part
        self._calls: list[dict[str, Any]] = []

    @abc.abstractmethod
    def begin(self, usage: Usage) -> Iterable[Event]: ...

    @abc.abstractmethod
    def open(self, part: Part) -> Iterable[Event]: ...

    @abc.abstractmethod
    def extend(self, part: Part, text: str) -> Iterable[Event]: ...

    @abc.abstractmethod
    def close(self, part: Part, text: str) -> Iterable[Event]:
        """`text` is all that the part was extended by."""

    @abc.abstractmethod
    def tool_call(self, call_id: str, name: str, arguments: str) -> Iterable[Event]: ...

    @abc.abstractmethod
    def finish(self, ending: Ending) -> Iterable[Event]: ...

    @abc.abstractmethod
    def failed(self, failure: Failure) -> Event: ...

    @abc.abstractmethod
    def reply(self) -> dict[str, Any]:
        """All that has been written so far."""

    def score(self, part: ChoicePart) -> None:
        """Takes the logprobs of the next tokens, before their text comes."""

    async def generation(self, given: dict[str, Any]) -> Generation:
        params, turn = await chat.prepare(self.call, self.body, given)

        def document(parts: list[ChoicePart], usage: Usage | None) -> Any:
            assert usage is not None
            events = [event for part in parts for event in self._read(part, turn, usage)]
            if self.body.stream and parts:
                return events
            events += self._end(usage)  # A stream's last message has only the usage.
            return events if self.body.stream else self.reply()

        stream = _WITH_USAGE if self.body.stream else None
        reply_format = ReplyFormat(
            self._names, document, stream, self, count_reasoning=turn.count_reasoning
        )
        return Generation([params], turn.admit, reply_format)

    def message(self, document: Any) -> Iterable[Piece]:
        for event in document:
            yield b"event: %b\ndata: " % event["type"].encode()
            yield from json_pieces(event)
            yield b"\n\n"

    def failure(self, failure: Failure) -> Iterable[Piece]:
        return self.message([self.failed(failure)])

    def _read(self, part: ChoicePart, turn: chat.Turn, usage: Usage) -> Iterator[Event]:
        if not self._parts:
            yield from self.begin(usage)
        self._parts.append(part)
        self.score(part)
        message, _ = turn.read(part)
        for kind in Part:
            if text := message.get(kind.value):
                yield from self._turn_to(kind)
                self._text.append(text)
                yield from self.extend(kind, text)
        # Calls come last, as in a chat's message, even if the model writes more text after one.
        self._calls += message.get("tool_calls", ())

    def _turn_to(self, part: Part | None) -> Iterator[Event]:
        if part is self._open:
            return
        if self._open:
            yield from self.close(self._open, "".join(self._text))
        self._open, self._text = part, []
        if part:
            yield from self.open(part)

    def _end(self, usage: Usage) -> Iterator[Event]:
        is_empty = not (self._open or self._calls)
        if is_empty or self.body.logprobs:  # Logprobs need a text to stand beside.
            yield from self._turn_to(Part.TEXT)
        yield from self._turn_to(None)
        for call in self._calls:
            function = call["function"]
            yield from self.tool_call(call["id"], function["name"], function["arguments"])

        whole = self._whole_part()
        outputs = openai.choice_fields(whole, self.body)
        outputs |= openai.prompt_fields(whole, self.body, due=True)
        outputs = {k: v for k, v in without_nulls(outputs).items() if k not in _PROTOCOLS_OWN}
        cut_off = is_cut_off(whole.choice, self.call.engine.model.eos_token_ids)
        yield from self.finish(Ending(whole.choice, cut_off, bool(self._calls), usage, outputs))

    def _whole_part(self) -> ChoicePart:
        first = self._parts[0]
        deltas = [
            RequestOutput(request_id="", outputs=[p.choice], finished=False) for p in self._parts
        ]
        (choice,) = RequestOutput.join(deltas).outputs
        return ChoicePart(0, choice, first.prompt, first.params, True, True)
