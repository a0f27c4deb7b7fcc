"""Encodes a document in small pieces, each made only when its file or client is ready for it.

As Python objects, masks and scores are tens to hundreds of times the size of their arrays. An
encoder also holds the GIL, so encoding a large reply at once would stall the engine's thread.
"""

import base64
import io
import itertools
import secrets
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tokenshard.api.errors import InvalidRequestError

CHUNK_BYTES = 64 * 1024
FRAME_LENGTH = struct.Struct(">I")  # A bin 32 value states its length in the same way.
_BASE64_BYTES = CHUNK_BYTES // 4 * 3  # With a multiple of 3, the pieces need no padding.
_GAP = b"\0"  # Marks a deferred value's place, which is safe because JSON never holds a bare NUL.
_BIN32 = b"\xc6"

Piece = bytes | memoryview


class Deferred:
    """A JSON value that is encoded only when the output reaches it. It can be written once."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


@dataclass(frozen=True)
class SizedPieces:
    size: int  # The total in bytes, which a frame must state before its pieces are made.
    pieces: Iterable[Piece]

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.pieces)


def array(items: Iterable[Any]) -> Deferred:
    def pieces() -> Iterator[bytes]:
        yield b"["
        for index, item in enumerate(items):
            yield b"," if index else b""
            yield from json_pieces(item)
        yield b"]"

    return Deferred(pieces())


def array_of_blocks(blocks: Iterable[list[Any]]) -> Deferred:
    """The items of all blocks. Each block is encoded in one call, so it may defer nothing."""

    def pieces() -> Iterator[bytes]:
        yield b"["
        for index, block in enumerate(filter(None, blocks)):
            yield b"," if index else b""
            yield msgspec.json.encode(block)[1:-1]
        yield b"]"

    return Deferred(pieces())


def npy(values: np.ndarray | None) -> Deferred | None:
    """Defers `values` as a string that holds a .npy file in base64."""

    def pieces(values: np.ndarray) -> Iterator[bytes]:
        description = np.lib.format.header_data_from_array_1_0(values)
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
        yield from _base64(header.getvalue(), _raw(values))

    return None if values is None else Deferred(pieces(np.ascontiguousarray(values)))


def raw_array(values: np.ndarray) -> dict[str, Any]:
    """An array as RL clients read it. They search the reply for `data`, which must come first."""
    data = Deferred(_base64(b"", _raw(values)))
    return {"data": data, "shape": values.shape, "dtype": values.dtype.name}


def json_pieces(document: Any) -> Iterator[bytes]:
    held: list[Deferred] = []

    def leave_gap(value: Deferred) -> msgspec.Raw:
        held.append(value)
        return msgspec.Raw(_GAP)

    *parts, last = msgspec.json.encode(document, enc_hook=leave_gap).split(_GAP)
    for part, value in zip(parts, held, strict=True):
        yield part
        yield from value.pieces
    yield last


def msgpack_pieces(document: Any) -> SizedPieces:
    """Gives the bytes of `codec.encode`, with views of the large arrays in place of copies."""
    held: list[SizedPieces] = []
    gap = secrets.token_bytes(16)

    def leave_gap(values: np.ndarray) -> Any:
        data: Any = _raw(values)
        if values.nbytes >= 2**16:  # From this size on, MessagePack writes the bytes as bin 32.
            held.append(SizedPieces(values.nbytes, _slices(data, CHUNK_BYTES)))
            data = msgspec.Raw(_BIN32 + _length(values.nbytes) + gap)
        return {"dtype": values.dtype.str, "shape": values.shape, "data": data}

    first, *parts = msgspec.msgpack.encode(document, enc_hook=leave_gap).split(gap)
    size = len(first) + sum(map(len, parts)) + sum(data.size for data in held)
    rest = (itertools.chain(data, [part]) for data, part in zip(held, parts, strict=True))
    return SizedPieces(size, itertools.chain([first], *rest))


def framed(pieces: SizedPieces) -> Iterable[Piece]:
    return itertools.chain([_length(pieces.size)], pieces)


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Joins pieces into chunks, of which only the last is smaller than `CHUNK_BYTES`."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _base64(header: bytes, data: memoryview) -> Iterator[bytes]:
    start = -len(header) % 3
    yield b'"' + base64.b64encode(header + data[:start])
    yield from map(base64.b64encode, _slices(data[start:], _BASE64_BYTES))
    yield b'"'


def _raw(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _slices(data: memoryview, size: int) -> Iterator[memoryview]:
    return (data[start : start + size] for start in range(0, len(data), size))


def _length(size: int) -> bytes:
    if size >= 2**32:
        raise InvalidRequestError("the reply exceeds the 4 GiB of a MessagePack value")
    return FRAME_LENGTH.pack(size)
