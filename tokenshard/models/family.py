"""What a model family provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenshard.layers.context import Context
from tokenshard.layers.transformer import MTPLayer, Transformer
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.names import Renames


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]

    parse: Callable[[Any], ModelSpec]
    """Runs in the driver, on transformers' config. Raises ValueError for what it cannot honour."""

    build: Callable[[Context, ModelSpec], Transformer]
    """Runs on every rank. The forward pass is recorded, so blocks do no torch arithmetic."""

    build_mtp: Callable[[Context, ModelSpec, Transformer], MTPLayer] | None = None
    """The draft layer of the model that `build` gave. It has the model's kinds of paged state."""

    config_keys: Mapping[str, str] = field(default_factory=dict)
    """The keys of config.json behind each of `ModelSpec.details` that has another name there."""

    standardise: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Rewrites config.json so that every supported release of transformers reads it alike."""

    unlisted_keys: tuple[str, ...] = ()
    """The keys of config.json that the family reads, and that transformers' defaults may lack."""

    published_code: tuple[str, ...] = ()
    """The classes that its publisher names in `auto_map`, whose maths the family has."""

    oldest_transformers: tuple[int, ...] = ()
    """The first release that reads its config, if that is later than the package requires."""

    renames: Renames = ()
    """From the tensor names in the family's files to those that `build` asks for."""

    unused: tuple[str, ...] = ()
    """The prefixes, after renaming, of tensors that cannot change the result."""
