"""Files of replies: JSON Lines, or MessagePack frames that each begin with their length."""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.capture import files
from tokenshard.cli.batch import Result
from tokenshard.cli.fingerprints import Fingerprints
from tokenshard.cli.request_files import Entry
from tokenshard.cli.values import STANDARD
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


class ReplyFile(contextlib.AbstractContextManager["ReplyFile"]):
    """An output file, locked against other runs. Its content is unchanged until `start`."""

    def __init__(self, path: Path) -> None:
        self._path, self._framed = path, path.suffix.lower() == ".msgpack"
        self._file: BinaryIO = sys.stdout.buffer if path == STANDARD else path.open("ab")
        # Standard output, pipes and devices such as /dev/null are neither locked nor read back.
        self._is_regular = path != STANDARD and path.is_file()
        if self._is_regular and not files.try_lock(self._file.fileno()):
            self._file.close()
            raise ConfigError(f"another run is writing to {path}")

    def __exit__(self, *_: object) -> None:
        if self._path != STANDARD:
            self._file.close()

    def start(
        self, entries: Iterator[Entry], fingerprints: Fingerprints, resume: bool
    ) -> tuple[int, int]:
        """Empty the file, or with `resume`, keep its whole replies and skip their `entries`.

        Returns how many replies are kept, and how many of those are errors.
        """
        done = failed = size = 0
        settings_checked = False
        for stored, end in self._stored() if resume and self._is_regular else ():
            done, failed, size = done + 1, failed + bool(stored.error), end
            if problem := _mismatch(stored, done, next(entries, None), fingerprints):
                raise ConfigError(f"cannot resume {self._path}: {problem}")
            settings_checked |= fingerprints.covers_settings(stored.fingerprint)
        if done and not settings_checked:
            logger.warning(
                "%s is from a release that did not record the weights and the engine settings, "
                "so they are taken to be unchanged",
                self._path,
            )
        if self._is_regular:
            self._file.truncate(size)
        return done, failed

    def write(self, entry: Entry, result: Result | Failure, fingerprint: str) -> Failure | None:
        """Returns the failure that was recorded, if one was."""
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
            pieces = encode(reply, prompt, self._framed)
        except InvalidRequestError as error:
            return self.write(entry, Failure.refused(error, f"{entry.place}: "), fingerprint)
        self._file.writelines(piecewise.chunks(pieces))
        self._file.flush()
        return reply.error

    def _stored(self) -> Iterator[tuple[StoredReply, int]]:
        """Each whole reply, and the offset where it ends. A torn last reply is passed over."""
        decode = msgspec.msgpack.decode if self._framed else msgspec.json.decode
        with self._path.open("rb") as file:
            for number, payload in enumerate(_frames(file) if self._framed else _lines(file), 1):
                try:
                    stored = decode(payload, type=StoredReply)
                    if (version := stored.format_version) > replies.FORMAT_VERSION:
                        raise ValueError(f"format_version {version} is from a later release")
                except (ValueError, RecursionError) as error:
                    message = f"cannot resume {self._path}: entry {number} is no reply: {error}"
                    raise ConfigError(message) from error
                yield stored, file.tell()


def encode(reply: GenerateReply, prompt: dict[str, Any], framed: bool) -> Iterable[piecewise.Piece]:
    """Raises InvalidRequestError, before the first piece, if the reply is too large for a frame."""
    if framed:
        return piecewise.framed(piecewise.msgpack_pieces(reply))
    document = reply_json.document(reply, prompt)
    return itertools.chain(piecewise.json_pieces(document), [b"\n"])


def _mismatch(
    stored: StoredReply, number: int, entry: Entry | None, fingerprints: Fingerprints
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


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Each line, or of a long reply, only the fields before its results."""
    start = b'{"format_version":'
    while line := file.readline(_READ_BYTES):
        last = line
        is_ours = start.startswith(line[: len(start)])
        header, results, _ = line.partition(b',"usage":')
        if not line.endswith(b"\n"):
            if is_ours and results:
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
