"""Reads the logits that another engine saved for a capture's windows, a few rows at a time."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenshard.api.errors import CaptureError
from tokenshard.capture.reader import Capture
from tokenshard.capture.windows import Window
from tokenshard.utils import cdiv

SUFFIXES = ".safetensors", ".npy"


class SavedLogits:
    """A file, or a folder of them in name order, with a row for each position or for each token.

    With a row for each token, a window's last row predicts nothing in the window, and is skipped.
    """

    def __init__(self, path: Path, capture: Capture) -> None:
        paths = [path]
        if path.is_dir():
            paths = sorted((p for p in path.iterdir() if p.suffix.lower() in SUFFIXES), key=_order)
        if not paths or paths[0].suffix.lower() not in SUFFIXES:
            raise CaptureError(f"{path} is no .safetensors or .npy file, nor a folder of them")
        self._files = [_File(path) for path in paths]
        self._starts = list(itertools.accumulate((f.rows for f in self._files), initial=0))

        self.vocab_size = self._files[0].width
        for file in self._files:
            if file.width != self.vocab_size:
                widths = f"{file.width} logits a row, but {paths[0]} has {self.vocab_size}"
                raise CaptureError(f"{file.path} has {widths}")
        positions, windows = capture.manifest.positions, capture.manifest.windows
        if self._starts[-1] not in (positions, positions + windows):
            raise CaptureError(
                f"{path} has {self._starts[-1]} rows of logits, but the capture needs {positions} "
                f"(one a position) or {positions + windows} (one a token)"
            )
        self._skipped_per_window = int(self._starts[-1] > positions)

    def read(self, window: Window, offset: int, rows: slice, width: int) -> Tensor:
        """Reads float32 [rows, width] of a window, which follows `offset` earlier positions."""
        origin = offset + self._skipped_per_window * window.index
        start, stop, parts = origin + rows.start, origin + rows.stop, []
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            parts.append(self._files[index].read(start - first, end - first, width))
            start = end
        return torch.cat(parts)


class _File:
    """A file of logits [rows, vocab] or [batch, rows, vocab], mapped only while it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._shape = self._open()[1]
        if len(self._shape) not in (2, 3):
            raise CaptureError(f"{path} has shape {list(self._shape)}, not [rows, vocabulary]")
        self.rows, self.width = math.prod(self._shape[:-1]), self._shape[-1]

    def read(self, start: int, stop: int, width: int) -> Tensor:
        array = self._open()[0]
        logits = torch.cat([self._floats(array[index]) for index in self._indices(start, stop)])
        logits = logits[:, :width]
        if not (finite := logits.isfinite().all(dim=1)).all():
            raise CaptureError(
                f"row {start + int(finite.int().argmin())} of {self.path} holds NaN or infinity; "
                "KL needs raw logits or logprobs, with no token masked"
            )
        return logits

    def _indices(self, start: int, stop: int) -> Iterator[Any]:
        if len(self._shape) == 2:
            yield slice(start, stop)
            return
        length = self._shape[1]
        for batch in range(start // length, cdiv(stop, length)):
            yield batch, slice(max(start - batch * length, 0), min(stop - batch * length, length))

    def _floats(self, rows: np.ndarray | Tensor) -> Tensor:
        if isinstance(rows, Tensor) and rows.is_floating_point():
            return rows.float()
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "f":
            return torch.from_numpy(np.array(rows, np.float32))
        raise CaptureError(f"{self.path} holds {rows.dtype} values, not floats")

    def _open(self) -> tuple[Any, tuple[int, ...]]:
        try:
            if self.path.suffix.lower() == ".npy":
                array = np.lib.format.open_memmap(self.path, "r")
                return array, array.shape
            file = safe_open(self.path, framework="pt")
            names = file.keys()
            if "logits" not in names and len(names) != 1:
                raise ValueError(f"it has {len(names)} tensors, and none is named 'logits'")
            tensor = file.get_slice("logits" if "logits" in names else names[0])
            return tensor, tuple(tensor.get_shape())
        except (SafetensorError, ValueError, OSError) as error:
            raise CaptureError(f"cannot read logits from {self.path}: {error}") from error


def _order(path: Path) -> list[Any]:
    """A sort key that puts 2.npy before 10.npy."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
