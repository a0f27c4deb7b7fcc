"""MessagePack for every struct. An array is a map of its dtype, its shape and its raw bytes."""

import functools
from typing import Any, TypeVar

import msgspec
import numpy as np

T = TypeVar("T")


def encode(value: Any) -> bytes:
    """Encodes `value` as MessagePack."""
    return _ENCODER.encode(value)


def decode(data: bytes | memoryview, type: type[T]) -> T:
    """Decodes the output of `encode` as an instance of `type`."""
    return _decoder(type).decode(data)  # type: ignore[arg-type]


def _pack_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot encode a {type(value).__name__}")
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {"dtype": value.dtype.str, "shape": value.shape, "data": data}


def _unpack_array(_: type, packed: Any) -> np.ndarray:
    return np.frombuffer(bytearray(packed["data"]), packed["dtype"]).reshape(packed["shape"])


@functools.cache
def _decoder(type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(type, dec_hook=_unpack_array)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_pack_array)
