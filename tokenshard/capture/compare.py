"""Measures a candidate against a capture: a model on the workers, or logits from a file."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np
import torch

from tokenshard.api.config import Numerics
from tokenshard.api.errors import CaptureError
from tokenshard.capture import identity, scoring
from tokenshard.capture.corpus import leaves_indexer_unused
from tokenshard.capture.divergence import compare
from tokenshard.capture.logits import Replay
from tokenshard.capture.probes import Divergence
from tokenshard.capture.reader import Capture
from tokenshard.capture.report import Candidate, Columns
from tokenshard.capture.saved_logits import SavedLogits
from tokenshard.capture.windows import Window
from tokenshard.driver.engine import Engine
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.models import model_names
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.weights import on_load
from tokenshard.weights.checkpoint import open_checkpoint

logger = logging.getLogger(__name__)

Compared = Iterator[tuple[Window, Columns]]
"""Yields each window that has tokens from position `first` on, with those tokens' figures."""


def check_tokenizer(capture: Capture, tokenizer: Tokenizer | None, name: str) -> None:
    expected, source = capture.manifest.tokenizer, capture.manifest.model.name
    if expected is None:
        logger.warning("the capture has no tokenizer, so that of %s cannot be checked", name)
    elif tokenizer is None:
        raise CaptureError(
            f"{name} has no tokenizer to check against the capture; give --tokenizer"
        )
    elif identity.of_tokenizer(tokenizer) != expected:
        raise CaptureError(
            f"{name} has a different tokenizer than the capture of {source}: "
            "the same ids stand for other tokens, so the two cannot be compared"
        )


@contextlib.contextmanager
def candidate_engine(model: ServedModel, capture: Capture) -> Iterator[Engine]:
    """Starts an engine for `model`, whose workers also hold the capture's head."""
    check_tokenizer(capture, model.tokenizer, model.name)
    model = scoring.with_length(model, capture.manifest.longest, "capture with a shorter --context")
    head = capture.head(_shared_ids(capture, model.setup.spec.vocab_size))
    with contextlib.closing(Engine(scoring.with_probe(model, Divergence.spec(head)))) as engine:
        numerics = identity.of_numerics(engine)
        if not numerics.matches(capture.numerics):
            logger.warning(
                "the capture's numerics are %s, and this run's are %s: KL includes their rounding",
                capture.numerics,
                numerics,
            )
        elif numerics.mode != Numerics.EXACT:
            logger.warning("KL includes rounding, since the numerics are %s", numerics.mode)
        yield engine


def describe(engine: Engine, capture: Capture, name: str) -> Candidate:
    model, numerics = engine.model, identity.of_numerics(engine)
    assert model.setup.checkpoint is not None
    with open_checkpoint(model.setup.checkpoint, model.setup.revision) as checkpoint:
        size = sum(path.stat().st_size for path in checkpoint.paths)
    if model.setup.quantization:
        size -= on_load.bytes_saved(checkpoint.paths, model_names(model.setup.spec))
    rounds = not numerics.matches(capture.numerics) or numerics.mode != Numerics.EXACT
    is_unused = leaves_indexer_unused(model.setup.spec, capture.manifest.longest)
    unused = ("the indexer",) if is_unused else ()
    return Candidate(
        name,
        "weights",
        size,
        model.left_out,
        rounds,
        unused,
        kv_cache=numerics.kv_cache,
        reference_kv_cache=capture.numerics.kv_cache,
        rounds_activations=numerics.rounds_activations,
        reference_rounds_activations=capture.numerics.rounds_activations,
        quantization=model.setup.quantization,
        reference_quantization=capture.manifest.model.quantization,
    )


def with_model(engine: Engine, capture: Capture, first: int) -> Compared:
    def reference(window: Window) -> dict[str, bytes]:
        return Divergence.extra_args(window.rows["hidden_states"][first - 1 :])

    windows = (window for window in capture if window.positions >= first)
    return scoring.score(engine, windows, first=first, extra_args=reference)


def with_logits(saved: SavedLogits, capture: Capture, first: int) -> Compared:
    width = _shared_ids(capture, saved.vocab_size)
    replay, offset = Replay(capture, width), 0
    for window in capture:
        if (highest := window.token_ids.max()) >= width:
            raise CaptureError(f"window {window.index} holds id {highest}, which has no logit")
        tiles = []
        for rows, reference in replay(window, first - 1):
            candidate = saved.read(window, offset, rows, width)
            targets = torch.tensor(window.token_ids[1:][rows])
            tiles.append(compare(reference, candidate, targets))
        offset += window.positions
        if tiles:
            yield window, {name: np.concatenate([t[name] for t in tiles]) for name in tiles[0]}


def _shared_ids(capture: Capture, candidate: int) -> int:
    """Counts the ids that both heads have. Even one family pads its heads to different sizes."""
    reference, tokenizer = capture.manifest.model.vocab_size, capture.manifest.tokenizer
    shared = min(reference, candidate)
    if candidate != reference:
        sizes = f"the reference has {reference} logits a position and the candidate has {candidate}"
        if tokenizer is None or shared < tokenizer.size:
            raise CaptureError(f"{sizes}; KL needs the same, whole vocabulary from both")
        logger.warning("%s; the extra ids are no tokens, and are left out", sizes)
    return shared
