"""Opens a capture. Nothing is handed out before its checksum has been verified."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
import safetensors.numpy

from tokenshard.api.errors import CaptureError
from tokenshard.capture import files, windows
from tokenshard.capture.manifest import (
    FORMAT,
    FORMAT_VERSION,
    HEAD,
    MANIFEST,
    Manifest,
    ReferenceHead,
    Stored,
    checksum,
    shard_name,
)

_REPAIR = "run the same `tokenshard capture` again to"


class _Header(msgspec.Struct):
    format: str
    format_version: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CaptureError(f"{folder} is not a capture: {reason}")
    try:
        fields = json.loads(path.read_bytes())
        header = msgspec.convert(fields, _Header)
        if (header.format, header.format_version) == (FORMAT, FORMAT_VERSION):
            if fields.pop("sha256", None) != checksum(fields):
                raise ValueError("it does not match its checksum")
            return msgspec.convert(fields, Manifest)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise CaptureError(f"{path} is damaged, or is not a capture's: {error}") from error
    raise CaptureError(
        f"{path} is {header.format} version {header.format_version}; "
        f"this release reads {FORMAT} version {FORMAT_VERSION}"
    )


def is_intact(path: Path, stored: Stored) -> bool:
    return path.is_file() and files.sha256(path) == stored.sha256


class Capture:
    """A finished capture."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = manifest = read_manifest(folder)
        if manifest.windows != manifest.text.windows or manifest.numerics is None:
            raise CaptureError(
                f"the capture in {folder} is unfinished: it has {manifest.windows} of "
                f"{manifest.text.windows} windows; {_REPAIR} resume it"
            )
        self.numerics = manifest.numerics
        # Only the sizes are checked here. A shard's checksum is verified when the shard is read.
        for index, shard in enumerate(manifest.shards):
            path = folder / shard_name(index)
            if not path.is_file() or path.stat().st_size != shard.bytes:
                raise _damaged(path)

    def __iter__(self) -> Iterator[windows.Window]:
        first = 0
        for index, shard in enumerate(self.manifest.shards):
            yield from windows.split(safetensors.numpy.load(self._read(index)), first)
            first += shard.windows

    def head(self, vocab_size: int) -> ReferenceHead:
        """Verifies the output head, and describes its first `vocab_size` rows."""
        if self.manifest.head is None:
            raise CaptureError(
                f"the capture in {self.folder} was made with --no-hidden-states, "
                "so it holds teacher scores but no logits"
            )
        if not is_intact(self.folder / HEAD, self.manifest.head):
            raise _damaged(self.folder / HEAD)
        return ReferenceHead(
            path=str((self.folder / HEAD).resolve()),
            vocab_size=vocab_size,
            hidden_size=self.manifest.model.hidden_size,
            dtype=self.numerics.dtype,
            logit_cap=self.manifest.model.logit_cap,
        )

    def _read(self, index: int) -> bytes:
        path = self.folder / shard_name(index)
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != self.manifest.shards[index].sha256:
            raise _damaged(path)
        return data


def _damaged(path: Path) -> CaptureError:
    problem = "does not match its checksum" if path.exists() else "is missing"
    return CaptureError(f"the capture is damaged: {path} {problem}; {_REPAIR} repair it")
