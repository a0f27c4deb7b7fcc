"""Reads slices of a checkpoint's weights, by the names that the model gives them."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tokenshard.api.errors import ConfigError
from tokenshard.kernels.quantised import Weight, as_floats
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights import cache_scales
from tokenshard.weights.dummy import DUMMY, dummy_slice
from tokenshard.weights.folder import (
    download_weights,
    read_json,
    read_schemes,
    refuse_adapter,
    weight_files,
)
from tokenshard.weights.formats import (
    SUFFIXES,
    VALUES,
    Format,
    format_of,
    has_unpacked_values,
    values_of,
)
from tokenshard.weights.input_scales import InputScales
from tokenshard.weights.mapper import PLAIN, Location, WeightsMapper
from tokenshard.weights.names import layer_names
from tokenshard.weights.parameters import TensorSlice, Value, pair, unpair
from tokenshard.weights.quantised import Tensors
from tokenshard.weights.stored import Entry, StoredTensor, open_tensors, transposed

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """An open checkpoint, single-file or indexed."""

    def __init__(self, folder: Path, mapper: WeightsMapper = PLAIN) -> None:
        refuse_adapter(folder)
        self._mapper = mapper
        self._folder, config_path = folder, folder / "config.json"
        config = read_json(config_path) if config_path.exists() else {}
        self._schemes = read_schemes(folder, config)
        self._has_text_config = bool(config.get("text_config"))
        self.paths = weight_files(folder, config)
        with contextlib.ExitStack() as stack:
            stored = open_tensors(self.paths, stack)
            self._tensors = self._by_model_name(stored)
            self._input_scales = InputScales(stored, mapper)
            self._stack = stack.pop_all()
        self._unread = set(self._tensors)
        self._parts_read: dict[str, list[TensorSlice]] = {}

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
        return unpair(self.read_slice(TensorSlice.of(name, shape, *part), False))[0]

    def read_slice(self, part: TensorSlice, with_rounding: bool, copy: bool = True) -> Value:
        """Like `read_stored`, perhaps with how the weight's layer rounds its inputs.

        Without `copy`, floats may be a view of the file. Such a view must not be kept: it keeps the
        file mapped, and changes when someone overwrites the file.
        """
        if part not in (parts := self._parts_read.setdefault(part.name, [])):
            parts.append(part)
        # A tied pair may be saved under the head's name alone. `check_all_read` confirms the tie.
        if part.name.endswith(_EMBEDDING) and not self._has(part.name) and self._has(_HEAD):
            part, with_rounding = part._replace(name=_HEAD), False
        location, stored = self._locate(part)
        values = values_of(stored)
        # Experts are read in order, so a stack with more than the model has stays unread.
        if location.expert is None or location.expert == sum(values.shape[:1]) - 1:
            self._unread.difference_update([location.name + suffix for suffix in stored])
        layer = layer_names(values.name, self._has_text_config) if self._schemes else ()
        try:
            if cache_scales.is_one_of(part.name):
                return cache_scales.for_each_head(stored[""][()], *part.shape)[part.slices]
            tensors = _as_matrix(stored, location)
            weight = _read(format_of(layer, tensors, location.shape, self._schemes), location)
        except ValueError as error:
            raise ConfigError(f"in {self._folder}, {location.name} {error}") from error
        if isinstance(weight, Tensor) and (copy or not weight.is_contiguous()):
            weight = weight.clone(memory_format=torch.contiguous_format)
        return pair(weight, self._input_rounding(part, tensors, layer) if with_rounding else None)

    def input_rounding(self, name: str, shape: tuple[int, ...]) -> Rounding | None:
        """How the layer of this weight rounds its inputs."""
        if self._schemes is None or (name.endswith(_EMBEDDING) and not self._has(name)):
            return None
        location, stored = self._locate(whole := TensorSlice.of(name, shape))
        layer = layer_names(values_of(stored).name, self._has_text_config)
        return self._input_rounding(whole, _as_matrix(stored, location), layer)

    def check_all_read(self, aliases: Mapping[str, str]) -> None:
        """Refuse tensors that nothing has read.

        `aliases` maps the second name of a tied tensor to its first. It may be stored under
        either name, or under both if they agree.
        """
        for name in self._parts_read:
            if name.endswith(_EMBEDDING) and not self._has(name) and aliases.get(_HEAD) != name:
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

    def _by_model_name(self, stored: list[StoredTensor]) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for tensor in stored:
            try:
                name = self._mapper(tensor.name)
            except ValueError as error:
                raise ConfigError(f"in {tensor.path}, {error}") from error
            first = tensors.setdefault(name, tensor) if name else tensor
            if first is not tensor and not first.equals(tensor):
                raise ConfigError(
                    f"{self._folder} holds two different values of {name}: {first.name} in "
                    f"{first.path.name}, and {tensor.name} in {tensor.path.name}"
                )
        return tensors

    def _locate(self, part: TensorSlice) -> tuple[Location, Tensors]:
        present = None
        for option in self._mapper.locations(part):
            stored = {
                s: self._tensors[n] for s in SUFFIXES if (n := option.name + s) in self._tensors
            }
            if stored.keys().isdisjoint(VALUES):
                continue
            if self._mapper.stored_shape(option) == values_of(stored).shape:
                return option, stored
            present = present or (option, stored)
        if not present:
            raise self._missing(next(self._mapper.locations(part)).name)
        return present  # The values are packed or wrong, which their format will find out.

    def _input_rounding(
        self, part: TensorSlice, tensors: Tensors, layer: Collection[str]
    ) -> Rounding | None:
        """A layer without weight scales does not round its inputs."""
        scales = tensors.get("_scale") or tensors.get("_scale_inv")
        if self._schemes is None or scales is None:
            return None
        try:
            scheme = self._schemes.of_inputs(layer, scales.shape)
            return scheme and self._input_scales.complete(part, scheme)
        except ValueError as error:
            remedy = "--no-quantize-activations runs the weights alone"
            raise ConfigError(f"in {self._folder}, {part.name} {error}; {remedy}") from error

    def _check_tie(self, alias: str, name: str) -> None:
        """Each rank compares the slices that it has read, so together they compare everything."""
        for part in self._parts_read.get(name, []):
            value = self.read(name, part.shape, part.slices)
            if not torch.equal(self.read(alias, part.shape, part.slices).to(value.dtype), value):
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


def _as_matrix(tensors: Tensors, location: Location) -> Tensors:
    """The tensors of the one matrix that holds a location, with its outputs first."""
    if (expert := location.expert) is not None:
        counts = {tensor.shape[:1] for tensor in tensors.values()}
        found = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors.values())
        if len(counts) > 1:
            raise ValueError(f"is a stack whose scales are not stacked by expert too: {found}")
        if counts.pop() <= (expert,):
            raise ValueError(f"is a stack without expert {expert}: {found}")
        tensors = {suffix: Entry(tensor, expert) for suffix, tensor in tensors.items()}
    if location.transposed and has_unpacked_values(tensors):
        return {s: transposed(t) if len(t.shape) == 2 else t for s, t in tensors.items()}
    return tensors


def _read(matrix: Format, location: Location) -> Weight:
    """Rows that are not adjacent are picked from the span that holds them all."""
    rows = location.rows
    if isinstance(rows, range) and rows.step == 1:
        return matrix.read((slice(rows.start, rows.stop), *location.columns))
    first, last = min(rows, default=0), max(rows, default=-1)
    span = matrix.read((slice(first, last + 1), *location.columns))
    picked = torch.tensor(rows, dtype=torch.int64) - first
    return span[picked] if isinstance(span, Tensor) else span.map(lambda tensor: tensor[picked])


class DummyCheckpoint(Checkpoint):
    """It has no files, and holds whatever tensor is asked for."""

    is_empty = is_quantised = False

    def __init__(self) -> None:
        self.paths, self._stack, self._schemes = [], contextlib.ExitStack(), None

    def read_stored(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Weight:
        if cache_scales.is_one_of(name):
            return torch.ones(shape)[part]
        return dummy_slice(name, shape, part)

    def read_slice(self, part: TensorSlice, with_rounding: bool, copy: bool = True) -> Value:
        """Random weights are floats, whose layers do not round."""
        return self.read_stored(part.name, part.shape, part.slices)

    def check_all_read(self, aliases: Mapping[str, str]) -> None:
        """There are no stored tensors, so none can be left unread."""


def open_checkpoint(name: str, revision: str | None, mapper: WeightsMapper = PLAIN) -> Checkpoint:
    """A folder, or with a revision, a hub model."""
    if not revision:
        return DummyCheckpoint() if name == DUMMY else Checkpoint(Path(name), mapper)
    from huggingface_hub import try_to_load_from_cache

    # A commit never changes, so a node that has all of it need not ask the hub.
    if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
        with contextlib.suppress(ConfigError):
            return Checkpoint(Path(config).parent, mapper)
    return Checkpoint(download_weights(name, revision), mapper)
