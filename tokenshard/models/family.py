"""What a model family provides."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from tokenshard.layers.context import Context
from tokenshard.layers.transformer import MTPLayer, Transformer
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import View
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

    overflows_float16: bool = False
    """Whether the activations of its trained models pass float16's largest value."""

    renames: Renames = ()
    """From the tensor names in the family's files to those that `build` asks for."""

    views: Callable[[ModelSpec], Sequence[View]] = lambda spec: ()
    """The layers that `build` asks for, but that are fused, reordered or transposed outside."""

    unused: Callable[[ModelSpec], tuple[str, ...]] = lambda spec: ()
    """The prefixes, after renaming, of tensors that cannot change the result."""

    parse_long: Callable[[Any], ModelSpec] | None = None
    """Takes the place of `parse` if `max_model_len` is more than the spec from `parse` allows."""


def with_wrapper(decoder: Family, *architectures: str) -> Family:
    """The family of these classes, which also take images and keep a decoder in `text_config`.

    Only the decoder runs. A decoder that was saved without the wrapper parses too.
    """

    def standardise(raw: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(text := raw.get("text_config"), dict):
            return decoder.standardise(raw)
        # The wrapper holds the head, so it says whether that is tied, unless only the decoder does.
        tied = {key: value for key, value in text.items() if key == "tie_word_embeddings"}
        return tied | raw | {"text_config": decoder.standardise(text)}

    def parse(wrapper: Any) -> ModelSpec:
        text = copy.copy(wrapper.get_text_config())
        text.tie_word_embeddings = wrapper.tie_word_embeddings
        text.dtype = wrapper.dtype or text.dtype
        return msgspec.structs.replace(decoder.parse(text), family=wrapper.model_type)

    return replace(
        decoder,
        architectures=architectures,
        standardise=standardise,
        parse=parse,
    )
