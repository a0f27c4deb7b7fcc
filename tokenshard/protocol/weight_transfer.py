"""What the driver and the workers exchange about weights."""

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np

from tokenshard.api.errors import WeightUpdateError
from tokenshard.utils import cdiv

T = TypeVar("T")

WEIGHT_DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2}  # and the bytes of an element
BUFFER_BYTES = 256 * 2**20
"""Weights are sent, checked and backed up so many at a time. A larger tensor goes alone."""

_ALIGNMENT = 16


class Memory(enum.StrEnum):
    """What a sleeping engine has released."""

    WEIGHTS = "weights"
    KV_CACHE = "kv_cache"


class BufferEntry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class BufferLayout(msgspec.Struct):
    """Where whole tensors lie in a flat buffer of bytes."""

    entries: list[BufferEntry] = []
    nbytes: int = 0

    def has_room(self, nbytes: int) -> bool:
        return not self.entries or self.nbytes + nbytes <= BUFFER_BYTES - _ALIGNMENT

    def add(self, name: str, dtype: str, shape: Sequence[int]) -> BufferEntry:
        offset = cdiv(self.nbytes, _ALIGNMENT) * _ALIGNMENT
        entry = BufferEntry(name, dtype, tuple(shape), offset, _nbytes(dtype, shape))
        self.entries.append(entry)
        self.nbytes = offset + entry.nbytes
        return entry


class HostBuffer(msgspec.Struct, frozen=True):
    """A buffer as NumPy holds it, which Ray passes between processes without a copy."""

    layout: BufferLayout
    data: np.ndarray  # uint8


class TransferInit(msgspec.Struct, frozen=True, kw_only=True):
    """Where a trainer's `WeightSender` waits. The trainer is rank 0 of `world_size`."""

    master_address: str
    master_port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    world_size: int
    rank_offset: int = 1  # vLLM's clients send it, but receivers are numbered as they come


class TransferContents(msgspec.Struct, frozen=True, kw_only=True):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class WeightBroadcast(msgspec.Struct, frozen=True, kw_only=True):
    """A broadcast under way: what `WeightSender.send` returns and `update_weights` takes."""

    init_info: TransferInit
    update_info: TransferContents


def check_dtype(name: str, dtype: object) -> str:
    """The name of a dtype of torch or NumPy, which must be one that weights can have."""
    if (dtype_name := str(dtype).removeprefix("torch.")) not in WEIGHT_DTYPES:
        raise WeightUpdateError(f"{name} is {dtype_name}; weights are {', '.join(WEIGHT_DTYPES)}")
    return dtype_name


def lay_out(contents: TransferContents) -> list[BufferLayout]:
    """The buffers that carry these tensors, in order."""
    if not len(contents.names) == len(contents.dtype_names) == len(contents.shapes):
        raise WeightUpdateError("names, dtype_names and shapes must have the same length")
    layouts: list[BufferLayout] = []
    for name, dtype, shape in zip(
        contents.names, contents.dtype_names, contents.shapes, strict=True
    ):
        nbytes = _nbytes(check_dtype(name, dtype), shape)
        if not (layouts and layouts[-1].has_room(nbytes)):
            layouts.append(BufferLayout())
        layouts[-1].add(name, dtype, shape)
    return layouts


def in_buffers(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of adjacent items that each fit in a buffer, or consist of one item that does not."""
    run: list[T] = []
    total = 0
    for item in items:
        size = nbytes(item)
        if run and total + size > BUFFER_BYTES:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def _nbytes(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * WEIGHT_DTYPES[dtype]
