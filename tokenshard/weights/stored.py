"""The tensors of a safetensors file, which are read a slice at a time.

safetensors checks each file, but takes 50 microseconds to give a slice or even a dtype, and a
mixture of experts may have 200,000 tensors. So slices are views of the mapped file, by its header.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenshard.api.errors import ConfigError

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_INTEGERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}  # by their bytes


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _File(contextlib.AbstractContextManager["_File"]):
    def __init__(self, path: Path) -> None:
        with safe_open(path, framework="numpy"):
            whole = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8).numpy()
        start = 8 + int.from_bytes(whole[:8], "little")
        header = msgspec.json.decode(whole[8:start].data, type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Entry).decode
        self.entries = {name: decode(header[name]) for name in sorted(header)}
        self.data = whole[start:]

    def __exit__(self, *_: object) -> None:
        del self.data


class StoredTensor:
    """A tensor on disk. Only indexing reads any of it."""

    def __init__(self, file: _File, path: Path, name: str) -> None:
        self._file, self._entry, self.path, self.name = file, file.entries[name], path, name
        self.shape = self._entry.shape

    @property
    def dtype(self) -> torch.dtype:
        if (name := self._entry.dtype) not in _DTYPES:
            raise ConfigError(f"in {self.path}, {self.name} is {name}, which is not supported")
        return _DTYPES[name]

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        """The result may be a view of the mapped file."""
        dtype, offset = self.dtype, self._entry.data_offsets[0]
        whole: Any = np.ndarray(self.shape, _INTEGERS[dtype.itemsize], self._file.data, offset)
        return torch.from_numpy(whole[(*part, ...)]).view(dtype)

    def read_bytes(self) -> memoryview:
        return self[()].flatten().view(torch.uint8).numpy().data

    def equals(self, other: "StoredTensor") -> bool:
        """Whether both have the same bits. This reads both whole."""
        return (self.shape, self.dtype) == (other.shape, other.dtype) and torch.equal(
            self[()].flatten().view(torch.uint8), other[()].flatten().view(torch.uint8)
        )


class MatrixView(StoredTensor):
    """A stored tensor seen as a matrix of `shape`. `read` gets slices with explicit bounds."""

    def __init__(
        self, stored: StoredTensor, shape: tuple[int, ...], read: Callable[[slice, slice], Tensor]
    ) -> None:
        self.path, self.name, self.shape, self._read = stored.path, stored.name, shape, read

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return self[slice(0, 0), slice(0, 0)].dtype

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        padded = (*part, slice(None), slice(None))[:2]
        return self._read(
            *(slice(*i.indices(n)[:2]) for i, n in zip(padded, self.shape, strict=True))
        )


class Entry(StoredTensor):
    """One expert's entry in a stack."""

    def __init__(self, stack: StoredTensor, index: int) -> None:
        self._stack, self._index = stack, index
        self.path, self.name, self.shape = stack.path, stack.name, stack.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self._stack.dtype

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        return self._stack[slice(self._index, self._index + 1), *part][0]


class Blank(StoredTensor):
    """A tensor of which only the dtype and the shape are known."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.path, self.name, self.shape, self._dtype = Path(), "", shape, dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        return torch.zeros((), dtype=self._dtype).expand(self.shape)[part]


def transposed(
    stored: StoredTensor, change: Callable[[Tensor], Tensor] = Tensor.detach
) -> MatrixView:
    """A stored matrix with its axes swapped. `change` applies to what is read, before the swap."""
    return MatrixView(
        stored, stored.shape[::-1], lambda rows, columns: change(stored[columns, rows]).T
    )


def open_tensors(paths: list[Path], stack: contextlib.ExitStack) -> list[StoredTensor]:
    """The tensors in these files, which stay open until `stack` closes."""
    tensors = []
    for path in paths:
        try:
            file = stack.enter_context(_File(path))
        except (SafetensorError, OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"{path} is missing or damaged: {error}") from error
        tensors += [StoredTensor(file, path, name) for name in file.entries]
    return tensors
