"""Files of replies: JSON Lines, or MessagePack frames that each begin with their length."""

import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.cli.batch import Result
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.request_files import Entry, GenerateEntry
from tokenshard.cli.result_files import OVERWRITE, ResultFile
from tokenshard.formats import piecewise, replies, reply_json
from tokenshard.formats.replies import Failure, GenerateReply
from tokenshard.formats.requests import GenerateRequest

logger = logging.getLogger(__name__)

_READ_BYTES = 2**20


class StoredReply(msgspec.Struct):
    """As much of a stored reply as resuming needs."""

    format_version: int
    request_id: str
    fingerprint: str | None = None
    error: Failure | None = None


class _StoredAnswer(msgspec.Struct):
    """The same, of a line that `run-batch` wrote."""

    id: str
    custom_id: Any
    fingerprint: str | None = None
    error: Failure | None = None


class Layout(NamedTuple):
    """How stored replies are read back."""

    split: Callable[[BinaryIO], Iterator[bytes]]  # A torn last reply is passed over.
    decode: Callable[[bytes], StoredReply]


class Kept(NamedTuple):
    replies: int = 0
    failures: int = 0


class ReplyFile(ResultFile):
    """A file with a reply for each entry of an input, in order."""

    def __init__(self, path: Path, resume: bool = False, overwrite: bool = False) -> None:
        refusal = None if resume or overwrite else f"{OVERWRITE}; --resume continues its replies"
        flag = "--resume in place of --overwrite" if overwrite else "--resume"
        remedy = f"its whole replies are kept, and the same command with {flag} runs the rest"
        super().__init__(path, refusal, remedy)
        self._resume = resume

    def start(
        self, entries: Iterator[Entry[Any]], fingerprints: Fingerprints, layout: Layout
    ) -> Kept:
        """Empty the file, or to resume, keep its whole replies and skip their `entries`."""
        done = failed = size = 0
        settings_checked = False
        for stored, end in self._stored(layout) if self._resume and self.is_regular else ():
            done, failed, size = done + 1, failed + bool(stored.error), end
            if problem := _mismatch(stored, done, next(entries, None), fingerprints):
                raise ConfigError(f"cannot resume {self.path}: {problem}")
            settings_checked |= fingerprints.covers_settings(stored.fingerprint)
        if done and not settings_checked:
            logger.warning(
                "%s is from a release that did not record the weights and the engine settings, "
                "so they are taken to be unchanged",
                self.path,
            )
        self.truncate(size)
        return Kept(done, failed)

    def _stored(self, layout: Layout) -> Iterator[tuple[StoredReply, int]]:
        """Each whole reply, and the offset where it ends."""
        with self.path.open("rb") as file:
            for number, payload in enumerate(layout.split(file), 1):
                try:
                    stored = layout.decode(payload)
                    if (version := stored.format_version) > replies.FORMAT_VERSION:
                        raise ValueError(f"format_version {version} is from a later release")
                except (ValueError, RecursionError) as error:
                    message = f"cannot resume {self.path}: entry {number} is no reply: {error}"
                    raise ConfigError(message) from error
                yield stored, file.tell()


def generate_layout(path: Path) -> Layout:
    if _is_framed(path):
        return Layout(_frames, msgspec.msgpack.Decoder(StoredReply).decode)
    lines = functools.partial(_lines, start=b'{"format_version":', results=b',"usage":')
    return Layout(lines, msgspec.json.Decoder(StoredReply).decode)


def batch_layout() -> Layout:
    def decode(payload: bytes) -> StoredReply:
        answer = msgspec.json.decode(payload, type=_StoredAnswer)
        request_id = batch_request_id(answer.custom_id)
        return StoredReply(replies.FORMAT_VERSION, request_id, answer.fingerprint, answer.error)

    start, results = b'{"id":"batch-line-', b',"response":{"status_code":'
    return Layout(functools.partial(_lines, start=start, results=results), decode)


def batch_request_id(custom_id: Any) -> str:
    return custom_id if isinstance(custom_id, str) else json.dumps(custom_id)


def write_reply(
    file: ResultFile, entry: GenerateEntry, result: Result | Failure, fingerprint: str
) -> Failure | None:
    """Appends the reply to a generate request. Returns the failure that it records, if any."""
    prompt = {}
    if isinstance(result, Failure):
        reply = replies.failed_reply(entry.request_id, result)
    else:
        echo = isinstance(entry.request, GenerateRequest) and entry.request.return_token_ids
        usage = replies.usage_of(result.output)
        reply = replies.reply(entry.request_id, result.output, usage, echo)
        prompt = reply_json.prompt_fields(result.output, result.params)
    reply.fingerprint = fingerprint
    try:
        pieces = encode(reply, prompt, _is_framed(file.path))
    except InvalidRequestError as error:
        return write_reply(file, entry, Failure.refused(error, f"{entry.place}: "), fingerprint)
    file.append(pieces)
    return reply.error


def encode(reply: GenerateReply, prompt: dict[str, Any], framed: bool) -> Iterable[piecewise.Piece]:
    """Raises InvalidRequestError, before the first piece, if the reply is too large for a frame."""
    if framed:
        return piecewise.framed(piecewise.msgpack_pieces(reply))
    document = reply_json.document(reply, prompt)
    return itertools.chain(piecewise.json_pieces(document), [b"\n"])


def _is_framed(path: Path) -> bool:
    return path.suffix.lower() == ".msgpack"


def _mismatch(
    stored: StoredReply, number: int, entry: Entry[Any] | None, fingerprints: Fingerprints
) -> str | None:
    """Why `stored` is not what this run would answer to `entry`."""
    found = f"its reply {number} is to {stored.request_id!r}"
    if entry is None:
        return f"{found}, but the input ends before it"
    changes = fingerprints.changes(entry, stored.fingerprint) if stored.fingerprint else []
    # An equal fingerprint proves the line the same, even where an earlier release did not read its
    # numeric id.
    if stored.fingerprint and not changes:
        return None
    if entry.request_id != stored.request_id:
        return f"{found}, but the input has {entry.request_id!r} there"
    if changes:
        return f"these have changed since its reply {number} was written: {'; '.join(changes)}"
    return None


def _lines(file: BinaryIO, start: bytes, results: bytes) -> Iterator[bytes]:
    """Each line, or of a long reply, only the fields from its `start` up to its `results`."""
    while line := file.readline(_READ_BYTES):
        last = line
        is_ours = start.startswith(line[: len(start)])
        header, has_results, _ = line.partition(results)
        if not line.endswith(b"\n"):
            if is_ours and has_results:
                line = header + b"}"
                while last and not last.endswith(b"\n"):
                    last = file.readline(_READ_BYTES)
            else:
                line = last = line + file.readline()
        # An unfinished line that does not begin as a reply does is yielded, so that the file is
        # refused and not cut.
        if last.endswith(b"\n") or not is_ours:
            yield line


def _frames(file: BinaryIO) -> Iterator[bytes]:
    start = msgspec.msgpack.encode("format_version")  # This key follows the map's first byte.
    while len(header := file.read(piecewise.FRAME_LENGTH.size)) == piecewise.FRAME_LENGTH.size:
        (length,) = piecewise.FRAME_LENGTH.unpack(header)
        payload = file.read(length)
        if len(payload) == length or not start.startswith(payload[1 : 1 + len(start)]):
            yield payload
