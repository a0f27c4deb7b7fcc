"""Reads slices of a checkpoint's weights, by the names that the model gives them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tokenshard.api.errors import ConfigError
from tokenshard.kernels.quantised import Weight, as_floats
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights import cache_scales
from tokenshard.weights.dummy import DUMMY, dummy_slice
from tokenshard.weights.experts import place_in_stack, unstack
from tokenshard.weights.folder import (
    download_weights,
    read_json,
    read_schemes,
    refuse_adapter,
    weight_files,
)
from tokenshard.weights.formats import SUFFIXES, VALUES, format_of, values_of
from tokenshard.weights.input_scales import InputScales
from tokenshard.weights.names import Rename, layer_names, model_name
from tokenshard.weights.stored import StoredTensor, open_tensors

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """An open checkpoint, single-file or indexed."""

    def __init__(self, folder: Path, rename: Rename = model_name) -> None:
        """`rename` gives a stored tensor's name in the model, or None to leave it out."""
        refuse_adapter(folder)
        self._folder, config_path = folder, folder / "config.json"
        config = read_json(config_path) if config_path.exists() else {}
        self._schemes = read_schemes(folder, config)
        self._has_text_config = bool(config.get("text_config"))
        self.paths = weight_files(folder, config)
        with contextlib.ExitStack() as stack:
            stored = open_tensors(self.paths, stack)
            self._tensors = self._by_model_name(stored, rename)
            self._input_scales = InputScales(stored, rename)
            self._stack = stack.pop_all()
        self._unread = set(self._tensors)
        self._parts_read: dict[str, list[tuple[tuple[int, ...], tuple[slice, ...]]]] = {}

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_empty(self) -> bool:
        return not self._tensors

    @property
    def is_quantised(self) -> bool:
        return bool(self._schemes and self._schemes.declared)

    def stored_names(self) -> dict[str, str]:
        """Each tensor's name in the files, by its name in the model."""
        return {name: tensor.name for name, tensor in self._tensors.items()}

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """Like `read_stored`, but a quantised matrix comes as float32."""
        return as_floats(self.read_stored(name, shape, part))

    def read_stored(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Weight:
        """A copy of `part` of a tensor, which must have `shape`."""
        parts = self._parts_read.setdefault(name, [])
        if (shape, part) not in parts:
            parts.append((shape, part))
        # A tied pair may be saved under the head's name alone. `check_all_read` confirms the tie.
        if name.endswith(_EMBEDDING) and not self._has(name) and self._has(_HEAD):
            name = _HEAD
        if not self._has(name):
            raise self._missing(name)
        tensors = {s: self._tensors[name + s] for s in SUFFIXES if name + s in self._tensors}
        self._unread -= {name + suffix for suffix in tensors}
        layer = layer_names(values_of(tensors).name, self._has_text_config)
        try:
            if cache_scales.is_one_of(name):
                return cache_scales.for_each_head(tensors[""][()], *shape)[part]
            shape, part = place_in_stack(tensors.values(), shape, part)
            return format_of(layer, tensors, shape, self._schemes).read(part)
        except ValueError as error:
            raise ConfigError(f"in {self._folder}, {name} {error}") from error

    def input_rounding(self, name: str) -> Rounding | None:
        """How the layer of this weight rounds its inputs. One without weight scales does not."""
        scales = self._tensors.get(f"{name}_scale") or self._tensors.get(f"{name}_scale_inv")
        if self._schemes is None or scales is None:
            return None
        stored = self._tensors.get(f"{name}_packed") or self._tensors[name]
        layer = layer_names(stored.name, self._has_text_config)
        try:
            scheme = self._schemes.of_inputs(layer, scales.shape)
            return scheme and self._input_scales.complete(name, scheme)
        except ValueError as error:
            remedy = "--no-quantize-activations runs the weights alone"
            raise ConfigError(f"in {self._folder}, {name} {error}; {remedy}") from error

    def check_all_read(self, aliases: Mapping[str, str]) -> None:
        """Refuse tensors that nothing has read.

        `aliases` maps the second name of a tied tensor to its first. It may be stored under
        either name, or under both if they agree.
        """
        for name in self._parts_read:
            if not self._has(name) and aliases.get(_HEAD) != name:
                raise self._missing(name)
        for alias, name in aliases.items():
            if self._has(alias) and self._has(name):
                self._check_tie(alias, name)
        if unread := [name for name in self._unread if not self._is_placeholder(name)]:
            example = self._tensors[min(unread)].name
            raise ConfigError(
                f"the checkpoint in {self._folder} holds {len(unread)} tensors that its "
                f"config.json does not account for, such as {example}"
            )

    def _by_model_name(self, stored: list[StoredTensor], rename: Rename) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for tensor in stored:
            try:
                name = rename(tensor.name)
            except ValueError as error:
                raise ConfigError(f"in {tensor.path}, {error}") from error
            for key, value in unstack(name, tensor).items() if name else ():
                first = tensors.setdefault(key, value)
                if first is not value and not first.equals(value):
                    raise ConfigError(
                        f"{self._folder} holds two different values of {key}: {first.name} in "
                        f"{first.path.name}, and {tensor.name} in {tensor.path.name}"
                    )
        return tensors

    def _check_tie(self, alias: str, name: str) -> None:
        """Each rank compares the slices that it has read, so together they compare everything."""
        for shape, part in self._parts_read.get(name, []):
            value = self.read(name, shape, part)
            if not torch.equal(self.read(alias, shape, part).to(value.dtype), value):
                raise ConfigError(
                    f"the checkpoint in {self._folder} ties {alias} to {name}, but they "
                    "differ; set tie_word_embeddings to false in config.json"
                )

    def _is_placeholder(self, name: str) -> bool:
        """AutoGPTQ writes a bias of zeros for each quantised layer that has none."""
        layer, _, kind = name.rpartition(".")
        is_gptq = f"{layer}.weight_qweight" in self._tensors
        return kind == "bias" and is_gptq and not self._tensors[name][()].any()

    def _has(self, name: str) -> bool:
        return any(name + suffix in self._tensors for suffix in VALUES)

    def _missing(self, name: str) -> ConfigError:
        message = f"the checkpoint in {self._folder} has no tensor {name}"
        if wrapped := [t.name for key, t in self._tensors.items() if key.endswith(f".{name}")]:
            message += f"; it has {wrapped[0]}, whose prefix is not known, so save it without that"
        elif name == _HEAD:
            message += "; if the head is the embedding, set tie_word_embeddings in config.json"
        return ConfigError(message)


class DummyCheckpoint(Checkpoint):
    """It has no files, and holds whatever tensor is asked for."""

    is_empty = is_quantised = False

    def __init__(self) -> None:
        self.paths, self._stack = [], contextlib.ExitStack()

    def read_stored(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Weight:
        if cache_scales.is_one_of(name):
            return torch.ones(shape)[part]
        return dummy_slice(name, shape, part)

    def input_rounding(self, name: str) -> None:
        """Random weights are floats."""

    def check_all_read(self, aliases: Mapping[str, str]) -> None:
        """There are no stored tensors, so none can be left unread."""


def open_checkpoint(name: str, revision: str | None, rename: Rename = model_name) -> Checkpoint:
    """A folder, or with a revision, a hub model."""
    if not revision:
        return DummyCheckpoint() if name == DUMMY else Checkpoint(Path(name), rename)
    from huggingface_hub import try_to_load_from_cache

    # A commit never changes, so a node that has all of it need not ask the hub.
    if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
        with contextlib.suppress(ConfigError):
            return Checkpoint(Path(config).parent, rename)
    return Checkpoint(download_weights(name, revision), rename)
