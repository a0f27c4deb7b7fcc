"""Builds a family's layers for one batch, on a trainer's tensors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenshard.api.config import Numerics
from tokenshard.collectives.group import SoloGroup
from tokenshard.kernels import activation_dtype, kernels_for
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Batch, Routes
from tokenshard.layers.context import Context
from tokenshard.layers.state import StatePool
from tokenshard.models import FAMILIES
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged, StateSpec
from tokenshard.training.exact.adapters import ActiveAdapter, LiveAdapters
from tokenshard.training.exact.autograd import as_sum
from tokenshard.training.exact.backend import Differentiable
from tokenshard.training.exact.tensors import TrainerTensors, join
from tokenshard.weights.parameters import HeadMatrices, Matrix, Parameter, Table, Vector

_BLOCK_SIZE = 16


class Layers:
    """Building takes far less time than a pass, and leaves nothing over that could go stale."""

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        tensors: TrainerTensors,
        adapter: ActiveAdapter | None,
        batch: Batch,
        rounds: bool,
    ) -> None:
        """If it `rounds`, small weights are rounded to `dtype`, as the kernels round matrices."""
        self.batch, self._tensors, self._dtype, self._rounds = batch, tensors, dtype, rounds
        self._vectors: dict[int, Vector] = {}
        device = batch.positions.device
        self.plain = kernels_for(device, dtype)
        self.kernels = Differentiable(self.plain, dtype, self._live_vector)
        adapters = (
            LiveAdapters(adapter, tensors, self.plain, dtype, self.kernels) if adapter else None
        )
        self.context = _TrainerContext(
            self.kernels,  # type: ignore[arg-type]  # It has what one rank's layers call.
            SoloGroup(),
            device,
            activation_dtype(device, dtype),
            dtype,
            Numerics.EXACT,
            batch.max_length,
            {name: _ScratchPool(state, batch) for name, state in spec.states.items()},
            adapters=adapters,
            stand_in=self._stand_in,
        )
        self.model = FAMILIES[spec.family].build(self.context, spec)
        tensors.check(self.context.parameters)
        if adapters:
            adapters.check()

    def _stand_in(self, parameter: Parameter) -> Any:
        match parameter:
            case Vector():
                self._vectors[parameter.tensor.untyped_storage().data_ptr()] = parameter
                return parameter
            case Table():
                return functools.partial(self._look_up, parameter)
            case Matrix():
                return _LiveMatrix(parameter, self._tensors, self.kernels)
            case HeadMatrices():
                return _LiveHeadMatrices(
                    parameter.dims, lambda: self._small(parameter), self.context
                )

    def _small(self, parameter: Parameter) -> Tensor:
        tensors, pieces = self._tensors.joined(parameter.parts)
        value = join(pieces, *tensors)
        if not self._rounds or self._tensors.is_buffer(pieces[0].name):
            return value
        # Unlike `to`, this leaves the gradient all its precision.
        return as_sum(value.detach().to(self._dtype).float(), (1, value))

    def _live_vector(self, tensor: Tensor) -> Tensor:
        """The present value of a view of a `Vector`'s tensor. Other tensors stay as they are."""
        if (vector := self._vectors.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        # It is always a copy, since FSDP cannot free memory that a kernel has seen through NumPy.
        value = self._small(vector).to(torch.float32, copy=True)
        stored = (value + vector.shift if vector.shift else value).movedim(0, -1).contiguous()
        return stored.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _look_up(self, table: Table, ids: Tensor) -> Tensor:
        tensors, pieces = self._tensors.joined(table.parts)
        module, _ = self._tensors.places[pieces[0].name]
        return F.embedding(ids, join(pieces, *tensors), getattr(module, "padding_idx", None))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainerContext(Context):
    stand_in: Callable[[Parameter], Any]

    def add(self, parameter: Any) -> Any:
        return self.stand_in(super().add(parameter))


@dataclasses.dataclass(frozen=True)
class _LiveMatrix:
    matrix: Matrix
    tensors: TrainerTensors
    kernels: Any

    def __call__(self, x: Tensor, *routes: Routes) -> Tensor:
        return self._prepared()(x, *routes)

    def silu_mul(self, x: Tensor) -> Tensor:
        """The two steps have the fused one's bits, and keep the gate for the backward pass."""
        return self.kernels.activate(self(x), Activation.SILU)

    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        return self._prepared().unfused(x, routes)

    def _prepared(self) -> Any:
        joined = self.tensors.joined(self.matrix.parts)
        return self.matrix.prepare(joined, self.matrix.roundings)


class _LiveHeadMatrices:
    round_inputs = None

    def __init__(self, dims: list[int], weight: Callable[[], Tensor], context: Context) -> None:
        self._dims, self._weight, self._dtype = dims, weight, context.dtype

    @property
    def keys(self) -> Tensor:
        return self._half(0).clone(memory_format=torch.contiguous_format)

    @property
    def values(self) -> Tensor:
        return self._half(1).mT.clone(memory_format=torch.contiguous_format)

    def _half(self, index: int) -> Tensor:
        by_head = self._weight().to(self._dtype).unflatten(0, (-1, sum(self._dims)))
        return by_head.split(self._dims, dim=1)[index]


class _ScratchPool(StatePool):
    """All layers use one layer's memory in turn, since each sequence runs whole from position 0."""

    def __init__(self, spec: StateSpec, batch: Batch) -> None:
        lengths = batch.row_starts.diff()
        super().__init__(spec, len(lengths), batch.max_length, _BLOCK_SIZE, lengths.device)
        blocks = -(-lengths // _BLOCK_SIZE) if isinstance(spec, Paged) else torch.ones_like(lengths)
        self._blocks = int(blocks.sum())
        columns = torch.arange(self.block_tables.shape[1], device=lengths.device)
        starts = blocks.cumsum(0) - blocks
        self.block_tables[:-1] = (starts[:, None] + columns).clamp(max=self._blocks)

    def add_layer(self, *fields: Any) -> int:
        if not self.fields:
            super().add_layer(*fields)
            self.resize(self._blocks)
        return 0
