"""Writes files whole or not at all, locks them, and takes their checksums."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` once all its bytes are on disk."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def reporting(name: object, remedy: str) -> Iterator[None]:
    """Gives the error of a failed write the file's name, and the way to go on."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has all that it wants.
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror or error}; {remedy}") from error


def try_lock(descriptor: int) -> bool:
    """Locks an open file or folder until it is closed. Returns False if it is already locked."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no such locks.
    return True


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
