"""Makes a capture, or resumes an unfinished one."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from tokenshard.api.config import DType
from tokenshard.api.errors import CaptureError
from tokenshard.capture import identity, scoring
from tokenshard.capture.corpus import Corpus
from tokenshard.capture.manifest import Manifest, Recipe
from tokenshard.capture.probes import HiddenStates
from tokenshard.capture.windows import Window
from tokenshard.capture.writer import Writer
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.logs import Columns
from tokenshard.driver.startup.loras import read_files
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.models import model_names
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.weights.checkpoint import open_checkpoint

logger = logging.getLogger(__name__)


def record(
    model: ServedModel,
    corpus: Corpus,
    folder: Path,
    shard_tokens: int,
    progress: scoring.Progress,
) -> Manifest:
    recipe = corpus.recipe
    longest = corpus.longest + recipe.generate
    model = scoring.with_length(model, longest, "lower --context or --generate")
    if recipe.teacher_top_k > (vocab := model.setup.spec.vocab_size):
        raise CaptureError(
            f"--teacher-top-k is {recipe.teacher_top_k}, but the model has {vocab} ids"
        )
    if recipe.hidden_states:
        _check_head_is_unadapted(model.setup)
    if recipe.generate:
        config = model.setup.config
        extensions = list(filter(None, [*config.logits_processors, config.sampler]))
        recipe = msgspec.structs.replace(recipe, extensions=extensions)
    wanted = Manifest(
        model=identity.of_model(model),
        tokenizer=identity.of_tokenizer(model.tokenizer) if model.tokenizer else None,
        text=corpus.text,
        recipe=recipe,
    )
    with Writer(folder, wanted) as writer:
        done, total = writer.manifest.windows, corpus.text.windows
        if done:
            logger.info("%s already holds %d of the %d windows", folder, done, total)
        if writer.finished:
            return writer.manifest
        if recipe.hidden_states:
            model = scoring.with_probe(model, HiddenStates.spec(model.setup.spec.hidden_size))
        with contextlib.closing(Engine(model)) as engine:
            numerics = identity.of_numerics(engine)
            writer.begin(numerics)
            if writer.needs_head:
                writer.add_head(_head(model.setup, numerics.dtype))
            progress(done, total)
            shard, positions = [], 0
            for window in _scored(engine, itertools.islice(corpus, done, None), recipe):
                shard.append(window)
                positions += window.positions
                if positions >= shard_tokens or window.index == total - 1:
                    writer.add_shard(shard)
                    shard, positions = [], 0
                progress(window.index + 1, total)
        return writer.manifest


def _scored(engine: Engine, windows: Iterable[Window], recipe: Recipe) -> Iterator[Window]:
    if recipe.generate:
        windows = scoring.extend(engine, windows, recipe.generate, recipe.sampling)
    for window, columns in scoring.score(engine, windows, recipe.teacher_top_k):
        rows = {"hidden_states": columns["hidden"]} if recipe.hidden_states else {}
        if recipe.teacher_top_k:
            rows |= _teacher_scores(columns)
        yield dataclasses.replace(window, rows=rows)


def _teacher_scores(columns: Columns) -> dict[str, np.ndarray]:
    listed = np.exp(columns["top_scores"], dtype=np.float64).sum(axis=1)
    return {
        "logprobs": columns["score"],
        "top_token_ids": columns["top_ids"],
        "top_logprobs": columns["top_scores"],
        "leftover_mass": (1 - listed).clip(min=0).astype(np.float32),
    }


def _check_head_is_unadapted(setup: WorkerSetup) -> None:
    lora = setup.config.lora
    if lora and any(".lm_head." in f".{name}" for name in read_files(lora, setup.config).tensors):
        raise CaptureError(
            f"{lora} adapts the head, so hidden states would not give its logits; capture it with "
            "--no-hidden-states and --teacher-top-k, or use it as a candidate"
        )


def _head(setup: WorkerSetup, dtype: DType) -> Tensor:
    """Reads the head, rounded as the workers round it. Widening to float32 is left to readers."""
    spec = setup.spec
    assert setup.checkpoint is not None
    with open_checkpoint(setup.checkpoint, setup.revision, model_names(spec)) as checkpoint:
        shape = spec.vocab_size, spec.hidden_size
        if setup.config.quantize_activations and checkpoint.input_rounding(spec.head_weight, shape):
            raise CaptureError(
                "this model's head rounds its inputs, so hidden states would not give its logits; "
                "capture it with --no-quantize-activations, or use it as a candidate"
            )
        weight = checkpoint.read(spec.head_weight, shape, (slice(None),) * 2)
    return weight if dtype is DType.FLOAT32 else weight.to(getattr(torch, dtype))
