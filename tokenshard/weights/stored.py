"""The tensors of a safetensors file, which are read a slice at a time."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenshard.api.errors import ConfigError


class StoredTensor:
    """A tensor on disk. Only indexing reads any of it."""

    def __init__(self, file: Any, path: Path, name: str) -> None:
        self._file, self.path, self.name = file, path, name
        self.shape: tuple[int, ...] = tuple(file.get_slice(name).get_shape())

    @property
    def dtype(self) -> torch.dtype:
        return self[(slice(0, 0),) * len(self.shape)].dtype

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        """The result may be a view of the mapped file."""
        if not part:
            return self._file.get_tensor(self.name)
        return self._file.get_slice(self.name)[part]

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

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        return self._stack[slice(self._index, self._index + 1), *part][0]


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
            file = stack.enter_context(safe_open(path, framework="pt"))
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{path} is missing or damaged: {error}") from error
        names = file.keys()
        tensors += [StoredTensor(file, path, name) for name in names]
    return tensors
