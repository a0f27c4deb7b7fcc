"""The LoRA adapters that a rank holds on its host, and the one that an update is staging.

Every rank keeps an adapter's tensors whole, as they came: it needs all of each A anyway. Its slices
are cut when the adapter takes a slot on the device.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tokenshard.api.errors import WeightUpdateError
from tokenshard.weights import peft
from tokenshard.weights.parameters import TensorSlice, unpair
from tokenshard.weights.staging import Arrival, Exported, Staging
from tokenshard.weights.store import Weights


class AdapterWeights:
    """Between `begin` and `commit`, this takes an update's calls in the place of `Weights`."""

    def __init__(
        self,
        base: Weights,
        dtype: torch.dtype,
        shapes: peft.Shapes,
        check_fits: Callable[[peft.Adapter], None],
    ) -> None:
        """`check_fits` raises ValueError for an adapter that the slots could not hold."""
        self._base, self._shapes, self._check_fits = base, shapes, check_fits
        self._staging = Staging(dtype, tied=())
        self._config: Mapping[str, Any] | None = None
        self.loaded: dict[str, peft.Adapter] = {}  # by digest

    @property
    def is_staging(self) -> bool:
        return self._config is not None

    def begin(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def stage_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        arrivals = []
        for name, tensor in tensors:
            if not peft.is_base_weight(name):
                arrivals.append(Arrival(name, TensorSlice.of(name, tuple(tensor.shape)), tensor))
            elif not self._base.holds(name, tensor):
                raise WeightUpdateError(
                    f"{name} differs from the model's weight, as it does if the vocabulary has "
                    f"grown or the base is another model; {peft.MERGE}"
                )
        self._staging.add(arrivals, copy=True)

    def check_staged(self) -> None:
        try:
            self._check_fits(self._read())
        except ValueError as error:
            raise WeightUpdateError(str(error)) from error

    def staged_digest(self) -> str:
        return peft.digest(self._config, self._tensors())

    def staged_bytes(self) -> dict[str, int]:
        return {name: tensor.nbytes for name, tensor in self._tensors().items()}

    def export_staged(self, names: Collection[str]) -> Exported:
        return self._staging.export(part for part in self._staging.values if part.name in names)

    def stage_exported(self, part: TensorSlice, value: Any) -> None:
        self._staging.restore(part, value)

    def discard_staged(self) -> None:
        self._staging.take()
        self._config = None

    def commit(self, digest: str) -> None:
        self.loaded[digest] = self._read()
        self.discard_staged()

    def keep_only(self, digests: Collection[str]) -> None:
        for digest in self.loaded.keys() - digests:
            del self.loaded[digest]

    def _tensors(self) -> dict[str, Tensor]:
        weights = {part.name: unpair(value)[0] for part, value in self._staging.values.items()}
        return {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}

    def _read(self) -> peft.Adapter:
        return peft.read_adapter(self._config, self._tensors(), self._base.mapper, self._shapes)
