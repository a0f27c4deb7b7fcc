"""Custom logits processors and samplers: their contract, loading them, and running them."""

import importlib
import inspect
import math
import operator
from typing import Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.params import SamplingParams
from tokenshard.sampling.rows import Rows
from tokenshard.sampling.settings import RequestSampling


class LogitsProcessor:
    """Changes a row's scores, after the built-in constraints and before temperature.

    It is built without arguments, in the driver and on every rank. It must be a pure function: a
    position may be asked for again, on another rank, or for a draft that is then thrown away.
    Subclassing is optional, and so are `applies_to` and `validate_params`.
    """

    def applies_to(self, params: SamplingParams) -> bool:
        """Whether a request uses this extension. One that does not pays nothing for it."""
        return True

    def validate_params(self, params: SamplingParams) -> None:
        """Raise ValueError to refuse a request that uses this extension."""

    def __call__(
        self, scores: Tensor, params: SamplingParams, history: Tensor, position: int
    ) -> Tensor | int:
        """New scores, from float32 `scores` [vocab], which may be changed in place.

        `history` is int64 [tokens]: the prompt, then the `position` tokens generated so far.
        """
        raise NotImplementedError


class Sampler(LogitsProcessor):
    """Takes the place of temperature and the filters: the engine draws from what it returns."""

    picks_token = False
    """Set this to return the token's id instead. Masks and processed scores are then refused."""


class Extensions:
    """An engine's extensions."""

    def __init__(self, config: EngineConfig) -> None:
        self.processors = [load(path) for path in config.logits_processors]
        self.sampler = load(config.sampler) if config.sampler else None
        self.picks_token = bool(getattr(self.sampler, "picks_token", False))

    def apply(self, scores: Tensor, rows: Rows, seeds: Tensor) -> dict[int, str]:
        """Run the extensions in place on the rows that use them. Returns their errors, by row.

        This reads the rows' lengths, so on a GPU it waits for the forward pass.
        """
        faults = {}
        slots, lengths = rows.history.slots.tolist(), rows.history.lengths.tolist()
        for row, ((segment, _), seed) in enumerate(zip(rows.each(), seeds.tolist(), strict=True)):
            if segment.request.extended:
                history = rows.history.tokens[slots[row], : lengths[row]]
                if fault := self._apply(scores[row], segment.request, seed, history):
                    faults[row] = fault
        return faults

    def _apply(
        self, scores: Tensor, request: RequestSampling, seed: int, history: Tensor
    ) -> str | None:
        chain = [self.processors[index] for index in request.settings.processors]
        chain += [self.sampler] if request.settings.custom_sampler else []
        position = len(history) - request.settings.prompt_length
        params = msgspec.structs.replace(request.params, seed=seed)
        for extension in chain:
            try:
                result = extension(scores.clone(), params, history.long(), position)
                picked = extension is self.sampler and self.picks_token
                scores.copy_(_only(result, scores) if picked else _checked(result, scores))
            except Exception as error:
                return describe(extension, error)
        return None


def load(path: str) -> Any:
    """An instance of `module:Class`."""
    module, _, name = path.partition(":")
    if not module or not name:
        raise ConfigError(f"extension {path!r} must be written as module:Class")
    try:
        extension = operator.attrgetter(name)(importlib.import_module(module))()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if module == "__main__":
            reason += "; Ray workers do not run your script, so move the class to a module"
        raise ConfigError(f"cannot load extension {path!r}: {reason}") from error
    try:
        if type(extension).__call__ is LogitsProcessor.__call__:
            raise TypeError("it does not define __call__")
        inspect.signature(extension).bind("scores", "params", "history", "position")
    except TypeError as error:
        wanted = "be callable with (scores, params, history, position)"
        raise ConfigError(f"extension {path!r} must {wanted}: {error}") from error
    return extension


def describe(extension: Any, error: Exception) -> str:
    text = f"{type(extension).__name__} failed with {type(error).__name__}: {error}"
    return text.encode(errors="replace").decode()


def _checked(result: Any, scores: Tensor) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"it returned a {type(result).__name__}, not a tensor of scores")
    if result.shape != scores.shape or not result.is_floating_point():
        got = f"{result.dtype} {list(result.shape)}"
        raise TypeError(f"it returned {got}, not {len(scores)} floating-point scores")
    return result


def _only(result: Any, scores: Tensor) -> Tensor:
    token = operator.index(result)
    if not 0 <= token < len(scores) or scores[token] == -math.inf:
        raise ValueError(f"it picked token {token}, which the request may not draw")
    only = torch.full_like(scores, -math.inf)
    only[token] = scores[token]
    return only
