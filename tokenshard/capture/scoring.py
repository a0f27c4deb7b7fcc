"""Runs windows through the engine, in order, with only a few steps' worth of them in memory."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from tokenshard.api.errors import CaptureError, EngineError
from tokenshard.api.outputs import FinishReason
from tokenshard.capture.windows import Window
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.choice import Choice
from tokenshard.driver.requests.logs import Columns
from tokenshard.driver.requests.request import Request
from tokenshard.driver.startup import settings as engine_settings
from tokenshard.driver.submission import Job, submit_ahead
from tokenshard.protocol.probes import ProbeSpec

logger = logging.getLogger(__name__)

Progress = Callable[[int, int], None]
"""A callback that takes the number of finished windows and the total."""

# Every position must be computed, so a prefix cache would only fill memory as the text goes by.
_SETTINGS = {"enable_prefix_caching": False, "max_logprobs": -1}
_PARAMS = {
    "detokenize": False,
    "logprobs_mode": "raw_logprobs",
    "return_sampling_mask": False,
    "return_routed_experts": False,
}
_GENERATION_ONLY = "logits_processors", "sampler", "num_speculative_tokens", "speculative_config"
_STEPS_AHEAD = 3


def prepare(settings: Mapping[str, Any], generates: bool = False) -> engine_settings.ServedModel:
    model = engine_settings.prepare({**_SETTINGS, **settings})
    if model.setup.diffusion:
        raise CaptureError(
            f"{model.name} is a diffusion model, and captures hold next-token distributions, "
            "which it does not generate from"
        )
    for name in () if generates else _GENERATION_ONLY:
        if name in settings:
            logger.warning("%s changes nothing here: windows are scored by raw logits", name)
    return model


def with_probe(model: engine_settings.ServedModel, probe: ProbeSpec) -> engine_settings.ServedModel:
    return dataclasses.replace(model, setup=msgspec.structs.replace(model.setup, probe=probe))


def with_length(
    model: engine_settings.ServedModel, tokens: int, remedy: str
) -> engine_settings.ServedModel:
    """Limits the model's length to `tokens`, so that its cache need not hold anything longer."""
    if tokens > model.setup.max_model_len:
        raise CaptureError(
            f"a window has up to {tokens} tokens, but max_model_len is "
            f"{model.setup.max_model_len}; {remedy}"
        )
    setup = msgspec.structs.replace(model.setup, max_model_len=tokens)
    return dataclasses.replace(model, setup=setup)


def score(
    engine: Engine,
    windows: Iterable[Window],
    top_k: int = 0,
    first: int = 1,
    extra_args: Callable[[Window], dict[str, Any] | None] = lambda _: None,
) -> Iterator[tuple[Window, Columns]]:
    """Runs each window's tokens from `first` on as a trace, and yields it with their outputs."""

    def admit(window: Window) -> Request:
        ids = window.token_ids.tolist()
        params = {"trace_decode_token_ids": ids[first:], "max_tokens": len(ids) - first}
        params |= {"temperature": 0, "logprobs": top_k or None, "extra_args": extra_args(window)}
        return engine.admission.admit(ids[:first], _PARAMS | params, streamed=False)

    room = _STEPS_AHEAD * engine.config.max_num_batched_tokens
    for window, choice in _run(engine, windows, admit, lambda w: w.positions, room):
        yield window, choice.log.columns()


def extend(
    engine: Engine, windows: Iterable[Window], tokens: int, sampling: Mapping[str, Any]
) -> Iterator[Window]:
    """Yields each window, extended by up to `tokens` generated tokens."""

    def admit(window: Window) -> Request:
        own = {"max_tokens": tokens, "seed": sampling["seed"] + window.index}
        params = {**_PARAMS, **sampling, **own}
        return engine.admission.admit(window.token_ids.tolist(), params, streamed=False)

    room = _STEPS_AHEAD * engine.config.max_num_seqs
    for window, choice in _run(engine, windows, admit, lambda _: 1, room):
        ids = np.concatenate([window.token_ids, choice.tokens], dtype=np.int32)
        yield dataclasses.replace(window, token_ids=ids)


def _run(
    engine: Engine,
    windows: Iterable[Window],
    admit: Callable[[Window], Request],
    size: Callable[[Window], int],
    room: int,
) -> Iterator[tuple[Window, Choice]]:
    """Keeps windows running on each replica until their `size`s add up to `room`."""
    # However large a window is, one more may queue behind it, so that the engine never waits.
    replicas = engine.config.data_parallel_size
    requests = ((window, admit(window)) for window in windows)
    jobs = (Job((w, r), [r], min(size(w) / room, 0.5) / replicas) for w, r in requests)
    for (window, request), _ in submit_ahead(engine, jobs):
        yield _finish(window, request)


def _finish(window: Window, request: Request) -> tuple[Window, Choice]:
    request.wait()
    (choice,) = request.choices
    if choice.finish_reason in (FinishReason.ERROR, FinishReason.ABORT):
        raise EngineError(f"window {window.index} failed: {choice.error or 'it was aborted'}")
    return window, choice
