"""What a model family provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tokenshard.kernels.interface import Batch, Layer
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import LMHead
from tokenshard.protocol.model import ModelSpec


class Model(Protocol):
    head: LMHead
    aliases: Mapping[str, str]  # the second name of each tied tensor, to its first

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Final hidden states [rows, hidden], from token ids [rows].

        It may return just the rows that `Kernels.keep_read_rows` has kept.
        This is recorded, so it calls layers and does no arithmetic of its own.
        """


class DiffusionModel(Model, Protocol):
    """Its forward pass also takes each row's soft embedding from the last denoising step."""

    soft_embedding: Layer  # from probabilities [rows, vocab] to float32 [rows, hidden]


MTPLayer = Callable[[Tensor, Batch, Tensor], Tensor]
"""Like a `Model`, from the next tokens and the model's own final hidden states."""


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]

    parse: Callable[[Any], ModelSpec]
    """Runs in the driver, on transformers' config. Raises ValueError for what it cannot honour."""

    build: Callable[[Context, ModelSpec], Model]
    """Runs on every rank."""

    build_mtp: Callable[[Context, ModelSpec, Any], MTPLayer] | None = None
    """The draft layer of the model that `build` gave. It has the model's kinds of paged state."""
