"""The writer of every file of results. Its lock and its refusals keep what is already stored."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from tokenshard.api.errors import ConfigError
from tokenshard.capture import files
from tokenshard.cli.values import STANDARD
from tokenshard.formats import piecewise

logger = logging.getLogger(__name__)

OVERWRITE = "give --overwrite to replace it, or choose another name"


class ResultFile:
    """An output, locked against other runs from before the model loads until the command ends.

    Its content is unchanged until the first write, and a run that writes nothing leaves no file.
    """

    def __init__(self, path: Path, refusal: str | None, remedy: str) -> None:
        """A file that holds anything is refused with the advice in `refusal`, unless that is None.

        The error of a failed write ends with `remedy`.
        """
        self.path, self._remedy = path, remedy
        # Standard output, pipes and devices such as /dev/null are neither locked nor read back.
        self.is_regular = path != STANDARD and (path.is_file() or not path.exists())
        self._is_placeholder = self.is_regular and not path.exists()
        self._file = sys.stdout.buffer if path == STANDARD else self._open()
        if refusal and self.has_content:
            self._file.close()
            raise ConfigError(f"{path} already exists and is not empty; {refusal}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_placeholder and not self.has_content:
            self.path.resolve().unlink(missing_ok=True)
        if self.path != STANDARD:
            with self._reporting():
                self._file.close()

    @property
    def has_content(self) -> bool:
        return self.is_regular and os.fstat(self._file.fileno()).st_size > 0

    def truncate(self, size: int) -> None:
        """Keep the first `size` bytes, after which `append` writes."""
        self._is_placeholder = False
        if self.is_regular:
            with self._reporting():
                self._file.truncate(size)

    def append(self, pieces: Iterable[piecewise.Piece]) -> None:
        with self._reporting():
            self._file.writelines(piecewise.chunks(pieces))
            self._file.flush()

    @contextlib.contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Opens a file whose bytes replace the content, once they are all written."""
        with self._reporting():
            if not self.is_regular:
                yield self._file
                self._file.flush()
                return
            with files.replacing(self.path) as file:
                yield file
        self._is_placeholder = False
        with self._file:  # The lock is on the file that has just been replaced.
            self._file = self._open()

    def keep_copy(self) -> None:
        """Copies the content to the first free name of the form `report.1.json`."""
        path = self.path
        names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
        free = next(name for name in names if not os.path.lexists(name))
        with self._reporting(), files.replacing(free) as file:
            file.write(path.read_bytes())
        logger.info("The earlier %s is kept as %s", path, free)

    def _open(self) -> BinaryIO:
        file = self.path.open("ab")
        # A run that held the lock a moment ago may have removed or replaced the file.
        if self.is_regular and not (
            files.try_lock(file.fileno()) and os.fstat(file.fileno()).st_nlink
        ):
            file.close()
            raise ConfigError(f"another run is writing to {self.path}")
        return file

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        name = "standard output" if self.path == STANDARD else self.path
        remedy = self._remedy if self.is_regular else "run the command again with a file as output"
        with files.reporting(name, remedy):
            yield
