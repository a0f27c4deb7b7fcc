"""Cuts the input into windows. The input is read once and checked, before any worker starts."""

import contextlib
import hashlib
import itertools
import logging
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenshard.api.errors import CaptureError
from tokenshard.capture import files, texts
from tokenshard.capture.manifest import Manifest, Recipe, Text
from tokenshard.capture.windows import Window
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.model import ModelSpec

logger = logging.getLogger(__name__)

_WORD = np.dtype("<i4")
_DEFAULT_CONTEXT = 512


class Corpus(contextlib.AbstractContextManager["Corpus"]):
    """Keeps the windows in a temporary file, so the input may be a pipe or larger than memory."""

    def __init__(
        self,
        path: Path,
        jsonl: bool,
        model: ServedModel,
        asked: Recipe,
        ignored_columns: Collection[str] = (),
        opens_turns: bool = False,
    ) -> None:
        """If `asked` has no `context`, `self.recipe` gets the default for this input and model."""
        context = asked.context or _default_context(jsonl, model, asked)
        self.recipe = recipe = msgspec.structs.replace(asked, context=context)
        tokenizer, setup = model.tokenizer, model.setup
        documents: Iterable[texts.Document]
        if jsonl:
            documents = texts.line_documents(
                path, tokenizer, recipe, setup.max_model_len, ignored_columns, opens_turns
            )
        else:
            documents = [texts.Document(str(path), texts.text_tokens(path, tokenizer))]
        bos = texts.special_ids(tokenizer)[0] if tokenizer and recipe.windowing > 1 else []
        self.longest = count = tokens = 0
        digest = hashlib.sha256()
        with contextlib.ExitStack() as stack:
            self._spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            for ids in _windows(documents, recipe, bos, setup.spec.vocab_size):
                record = np.array([len(ids), *ids], _WORD).tobytes()
                self._write(record)
                digest.update(record)
                count, tokens = count + 1, tokens + len(ids)
                self.longest = max(self.longest, len(ids))
            if not count:
                raise CaptureError(f"{path} is empty, or too short: scoring takes two tokens")
            if not asked.context and recipe.hidden_states and recipe.windowing > 1:
                _check_indexer_is_used(model, self.longest + recipe.generate)
            self._stack = stack.pop_all()
        if recipe.context and self.longest > recipe.context:
            logger.info("Chats are not cut to --context. The longest has %d tokens", self.longest)
        self.text = Text(fingerprint=digest.hexdigest(), windows=count, tokens=tokens)

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Window]:
        self._spool.seek(0)
        for index in range(self.text.windows):
            length = int(self._read(1)[0])
            yield Window(index, self._read(length), length)

    def _write(self, record: bytes) -> None:
        """The file has no buffer, whose flush would fail a second time as the file is closed."""
        remedy = "make room there, or set TMPDIR, and run the same command again"
        with files.reporting(f"a temporary file in {tempfile.gettempdir()}", remedy):
            while record:
                record = record[self._spool.write(record) :]

    def _read(self, count: int) -> np.ndarray:
        return np.frombuffer(self._spool.read(count * _WORD.itemsize), _WORD)


@contextlib.contextmanager
def open_corpus(
    path: Path,
    jsonl: bool,
    model: ServedModel,
    asked: Recipe,
    ignored_columns: Collection[str],
    begun: Manifest | None,
) -> Iterator[Corpus]:
    """The windows of a new capture, or of one that is `begun`, under the rules that began it."""
    if begun and begun.recipe.windowing < asked.windowing:
        asked = msgspec.structs.replace(asked, windowing=begun.recipe.windowing)
        logger.warning(
            "this capture is from an earlier release, and keeps its windows: chats are cut, BOS "
            "comes once and extra columns are left out; capture to a new folder to mend that"
        )
    with Corpus(path, jsonl, model, asked, ignored_columns) as corpus:
        differs = begun is not None and corpus.text != begun.text
        if not (differs and asked.windowing == 1 and jsonl and path.is_file()):
            yield corpus
            return
    # The first commit of release 0.1.0 opened a turn after every chat, and only its text shows so.
    with Corpus(path, jsonl, model, asked, ignored_columns, opens_turns=True) as corpus:
        yield corpus


def leaves_indexer_unused(spec: ModelSpec, window_length: int) -> bool:
    """A window's last token is only predicted, so it is not one of the positions."""
    return spec.index_topk is not None and window_length - 1 <= spec.index_topk


def _default_context(jsonl: bool, model: ServedModel, recipe: Recipe) -> int:
    if recipe.windowing == 1:
        return _DEFAULT_CONTEXT
    if jsonl:
        return 0
    # An indexer then chooses for half of each window's positions.
    indexed = 2 * (model.setup.spec.index_topk or 0)
    return max(_DEFAULT_CONTEXT, min(indexed, model.setup.max_model_len - recipe.generate))


def _check_indexer_is_used(model: ServedModel, longest: int) -> None:
    spec, possible = model.setup.spec, model.setup.max_model_len
    if leaves_indexer_unused(spec, longest) and not leaves_indexer_unused(spec, possible):
        raise CaptureError(
            f"the longest window has {longest} tokens, and this model's indexer has no effect on "
            f"the first {spec.index_topk} (index_topk), so kld could not measure it; give a longer "
            "text, --context to choose short windows, or --no-hidden-states for teacher scores"
        )


def _windows(
    documents: Iterable[texts.Document], recipe: Recipe, bos: list[int], vocab: int
) -> Iterator[list[int]]:
    skipped, first_skipped = 0, ""
    for place, token_ids, is_one_window in documents:
        scored = False
        for ids in [list(token_ids)] if is_one_window else _cut(token_ids, recipe.context, bos):
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < vocab:
                    raise CaptureError(
                        f"{place} holds id {token}, outside the vocabulary (0 to {vocab - 1})"
                    )
            if len(ids) > 1 or (ids and recipe.generate):  # One token leaves nothing to predict.
                scored = True
                yield ids
        if not scored:
            skipped, first_skipped = skipped + 1, first_skipped or place
    if skipped:
        more = f" and {skipped - 1} more" if skipped > 1 else ""
        logger.warning("too short to score: %s%s", first_skipped, more)


def _cut(token_ids: Iterable[int], context: int, bos: list[int]) -> Iterator[list[int]]:
    """If the first window begins with `bos`, as the model's inputs do in use, so do the others."""
    if 0 < context <= len(bos):
        raise CaptureError(f"--context {context} leaves no room after the tokenizer's first ids")
    remaining = iter(token_ids)
    yield (first := list(itertools.islice(remaining, context)))
    start = bos if first[: len(bos)] == bos else []
    while ids := list(itertools.islice(remaining, context - len(start))):
        yield start + ids
