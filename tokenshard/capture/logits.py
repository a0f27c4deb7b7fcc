"""Computes a capture's logits from its hidden states in this process, and exports them."""

import json
import logging
import struct
from collections.abc import Iterator
from typing import BinaryIO

import msgspec
import numpy as np
import torch
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.capture.manifest import ARITHMETIC_REVISIONS
from tokenshard.capture.probes import ReferenceLogits
from tokenshard.capture.reader import Capture
from tokenshard.capture.scoring import Progress
from tokenshard.capture.windows import Window
from tokenshard.collectives.group import SoloGroup
from tokenshard.workers.devices import platform_name
from tokenshard.workers.readouts import TILE_ROWS

logger = logging.getLogger(__name__)


class Replay:
    """Computes logits on the kind of device that made the capture, if this machine has one."""

    def __init__(self, capture: Capture, vocab_size: int) -> None:
        made_on, dtype = capture.numerics.platform, getattr(torch, capture.numerics.dtype)
        devices = map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
        device = max(devices, key=lambda device: platform_name(device, dtype) == made_on)
        here, revision = platform_name(device, dtype), ARITHMETIC_REVISIONS[device.type]
        is_exact = capture.numerics.mode == Numerics.EXACT
        if here != made_on or not is_exact or capture.numerics.revision != revision:
            logger.warning(
                "the capture's numerics are %s, and these are exact on %s, revision %d: "
                "its logits may differ in their last bits",
                capture.numerics,
                here,
                revision,
            )
        head = capture.head(vocab_size)
        self._reference = ReferenceLogits(head, SoloGroup(), device)

    def __call__(self, window: Window, first_row: int = 0) -> Iterator[tuple[slice, Tensor]]:
        """Yields each tile of the window's positions, with its float32 logits on the host."""
        for start in range(first_row, window.positions, TILE_ROWS):
            rows = slice(start, min(start + TILE_ROWS, window.positions))
            yield rows, self._reference(window.rows["hidden_states"][rows]).cpu()


def export_logits(capture: Capture, file: BinaryIO, suffix: str, progress: Progress) -> None:
    """Writes one float32 [positions, vocab] array, in pieces, which neither library can do."""
    manifest = capture.manifest
    shape = manifest.positions, manifest.model.vocab_size
    replay = Replay(capture, shape[1])
    (_npy_header if suffix.lower() == ".npy" else _safetensors_header)(file, shape)
    for window in capture:
        for _, logits in replay(window):
            file.write(logits.numpy().data)
        progress(window.index + 1, manifest.text.windows)


def export_token_ids(capture: Capture, file: BinaryIO) -> None:
    for window in capture:
        file.write(msgspec.json.encode({"token_ids": window.token_ids.tolist()}) + b"\n")


def _npy_header(file: BinaryIO, shape: tuple[int, int]) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


def _safetensors_header(file: BinaryIO, shape: tuple[int, int]) -> None:
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * shape[0] * shape[1]]}
    header = json.dumps({"logits": entry}).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
