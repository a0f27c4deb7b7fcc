"""Writes a capture shard by shard. The manifest lists only files that are whole on disk."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from tokenshard.api.errors import CaptureError
from tokenshard.capture import files, windows
from tokenshard.capture.manifest import (
    HEAD,
    MANIFEST,
    Arithmetic,
    Manifest,
    Recipe,
    Shard,
    Stored,
    shard_name,
)
from tokenshard.capture.reader import is_intact, read_manifest

logger = logging.getLogger(__name__)


def check_folder(folder: Path) -> Manifest | None:
    """Returns the capture that has been begun in a folder, and refuses any other content."""
    if (folder / MANIFEST).exists():
        return read_manifest(folder)
    if folder.exists():
        others = {*folder.iterdir()} - {files.partial_path(folder / MANIFEST)}
        if others:
            raise CaptureError(
                f"{folder} holds {min(others).name} and no capture; choose a new or empty folder"
            )
    return None


class Writer(contextlib.AbstractContextManager["Writer"]):
    def __init__(self, folder: Path, wanted: Manifest) -> None:
        """Locks `folder`, and keeps whatever the folder already holds of the `wanted` capture."""
        self._folder, self.manifest = folder, wanted
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CaptureError(f"cannot make the folder {folder}: {error.strerror}") from error
        with contextlib.ExitStack() as stack:
            stack.enter_context(_locked(folder))
            if found := check_folder(folder):
                self._resume(found)
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def needs_head(self) -> bool:
        return self.manifest.recipe.hidden_states and self.manifest.head is None

    @property
    def finished(self) -> bool:
        return self.manifest.windows == self.manifest.text.windows and not self.needs_head

    def begin(self, numerics: Arithmetic) -> None:
        stored = self.manifest.numerics
        if stored and not stored.matches(numerics):
            raise self._refusal(f"its numerics are {stored}, not {numerics}")
        if stored and stored.kv_cache != numerics.kv_cache:
            old, new = (each.kv_cache or "unquantized" for each in (stored, numerics))
            raise self._refusal(f"its kv_cache_dtype is {old}, not {new}")
        if stored and stored.rounds_activations != numerics.rounds_activations:
            how = "with" if numerics.rounds_activations else "without"
            raise self._refusal(f"it was made as {how} --no-quantize-activations")
        self.manifest.numerics = stored or numerics
        self._save()

    def add_head(self, weight: Tensor) -> None:
        self.manifest.head = self._write(HEAD, safetensors.torch.save({"weight": weight}))
        self._save()

    def add_shard(self, scored: Sequence[windows.Window]) -> None:
        shards, positions = self.manifest.shards, [window.positions for window in scored]
        file = self._write(shard_name(len(shards)), safetensors.numpy.save(windows.join(scored)))
        shard = Shard(
            bytes=file.bytes,
            sha256=file.sha256,
            windows=len(scored),
            positions=sum(positions),
            longest=max(positions) + 1,
        )
        shards.append(shard)
        self._save()

    def _resume(self, found: Manifest) -> None:
        if differences := list(_differences(found, self.manifest)):
            raise self._refusal("; ".join(differences))
        if found.head and not self._check_intact(HEAD, found.head):
            found.head = None
        for index, shard in enumerate(found.shards):
            if not self._check_intact(shard_name(index), shard):
                found.shards = found.shards[:index]
                break
        self.manifest = found

    def _check_intact(self, name: str, stored: Stored) -> bool:
        if not (intact := is_intact(self._folder / name, stored)):
            logger.warning("%s is missing or damaged, and will be made again", self._folder / name)
        return intact

    def _refusal(self, reason: str) -> CaptureError:
        return CaptureError(
            f"{self._folder} holds a different capture ({reason}); choose a new or empty folder"
        )

    def _save(self) -> None:
        self._write(MANIFEST, self.manifest.to_json().encode())

    def _write(self, name: str, data: bytes) -> Stored:
        path, remedy = self._folder / name, "finished shards are kept, and the same command resumes"
        with files.reporting(path, remedy), files.replacing(path) as file:
            file.write(data)
        return Stored(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def _differences(found: Manifest, wanted: Manifest) -> Iterator[str]:
    if found.model.fingerprint != wanted.model.fingerprint:
        yield f"it is of other weights, from {found.model.name}"
    if found.model.quantization != wanted.model.quantization:
        old, new = (each.model.quantization or "unset" for each in (found, wanted))
        yield f"its quantization is {old}, not {new}"
    if found.model.lora != wanted.model.lora:
        yield f"it is of {'another' if found.model.lora else 'no'} adapter"
    if found.tokenizer != wanted.tokenizer:
        yield "it has another tokenizer"
    for name in Recipe.__struct_fields__:
        if (was := getattr(found.recipe, name)) != (now := getattr(wanted.recipe, name)):
            was, now = (v or "unset" if name == "context" else v for v in (was, now))
            yield f"its {name.replace('_', '-')} is {was}, not {now}"
    if found.text != wanted.text and found.recipe == wanted.recipe:
        yield "it is of another text"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not files.try_lock(descriptor):
            raise CaptureError(f"another capture is writing to {folder}")
        yield
    finally:
        os.close(descriptor)
