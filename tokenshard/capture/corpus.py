"""Cuts the input into windows. The input is read once and checked, before any worker starts."""

import contextlib
import hashlib
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenshard.api.errors import CaptureError
from tokenshard.capture import texts
from tokenshard.capture.manifest import Recipe, Text
from tokenshard.capture.windows import Window
from tokenshard.driver.startup.settings import ServedModel

logger = logging.getLogger(__name__)

_WORD = np.dtype("<i4")


class Corpus(contextlib.AbstractContextManager["Corpus"]):
    """Keeps the windows in a temporary file, so the input may be a pipe or larger than memory."""

    def __init__(self, path: Path, jsonl: bool, model: ServedModel, recipe: Recipe) -> None:
        documents: Iterable[tuple[str, Iterable[int]]]
        if jsonl:
            documents = texts.line_tokens(path, model.tokenizer)
        else:
            documents = [(str(path), texts.text_tokens(path, model.tokenizer))]
        self.longest = count = tokens = 0
        digest = hashlib.sha256()
        with contextlib.ExitStack() as stack:
            self._spool = stack.enter_context(tempfile.TemporaryFile())
            for ids in _cut(documents, recipe, model.setup.spec.vocab_size):
                record = np.array([len(ids), *ids], _WORD).tobytes()
                self._spool.write(record)
                digest.update(record)
                count, tokens = count + 1, tokens + len(ids)
                self.longest = max(self.longest, len(ids))
            if not count:
                raise CaptureError(f"{path} is empty, or too short: scoring takes two tokens")
            self._stack = stack.pop_all()
        self.text = Text(fingerprint=digest.hexdigest(), windows=count, tokens=tokens)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Window]:
        self._spool.seek(0)
        for index in range(self.text.windows):
            length = int(self._read(1)[0])
            yield Window(index, self._read(length), length)

    def _read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._spool.read(count * _WORD.itemsize), _WORD)


def _cut(
    documents: Iterable[tuple[str, Iterable[int]]], recipe: Recipe, vocab: int
) -> Iterator[list[int]]:
    skipped, first_skipped = 0, ""
    for place, document in documents:
        remaining, scored = iter(document), False
        while ids := list(itertools.islice(remaining, recipe.context)):
            for token in min(ids), max(ids):
                if not 0 <= token < vocab:
                    raise CaptureError(
                        f"{place} holds id {token}, outside the vocabulary (0 to {vocab - 1})"
                    )
            if len(ids) > 1 or recipe.generate:  # One token alone leaves nothing to predict.
                scored = True
                yield ids
        if not scored:
            skipped, first_skipped = skipped + 1, first_skipped or place
    if skipped:
        more = f" and {skipped - 1} more" if skipped > 1 else ""
        logger.warning("too short to score: %s%s", first_skipped, more)
