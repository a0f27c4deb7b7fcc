"""A rank's slots for LoRA adapters, and which of them each sequence of a step has.

The scheduler chooses the slots. A slot is filled in place when a sequence is given an adapter
that it does not hold, so recordings stay valid, and steps in flight have read it by then.
"""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tokenshard.api.config import DType, EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.kernels.interface import Kernels, Routes
from tokenshard.kernels.lora import AdapterGroups, LowRank, Product
from tokenshard.kernels.transfer import upload_into
from tokenshard.layers.adapters import Site, adaptable
from tokenshard.layers.transformer import HEAD, SCORE
from tokenshard.protocol.plan import StepPlan
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.peft import Adapter, Shapes, locations

WARMUP = ""  # The digest of an adapter that has no weights, yet runs every site's kernels.
# vLLM's names for the layers that it fuses, which `lora_target_modules` may use.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class AdapterSlots:
    """The `layers.adapters.Adapters` of an engine."""

    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels,
        mapper: WeightsMapper,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        name = str(dtype).removeprefix("torch.")
        if config.enable_lora and config.lora_dtype not in (DType.AUTO, name):
            raise ConfigError(f"lora_dtype={config.lora_dtype}: adapters have the model's, {name}")
        self._config, self._kernels, self._mapper = config, kernels, mapper
        self._dtype, self._device = dtype, device
        self._sites: list[Site] = []
        self._low_ranks: dict[Site, LowRank] = {}
        self._held: dict[int, str] = {}  # the digest of what each slot holds
        self._with_head: set[int] = set()  # the slots whose adapters add to the head
        self._by_sequence: dict[int, int] = {}  # for each sequence with an adapter, its slot
        # The same for kernels, with -1 for none. The last entry serves the rows that pad a graph.
        self._table = torch.full((config.max_num_seqs + 1,), -1, dtype=torch.int32, device=device)
        self._sequences: Tensor | None = None  # of the rows, while adapters are applied
        self._groups: dict[int, AdapterGroups] = {}  # by the number of matrices
        self._routed: tuple[Routes, AdapterGroups] | None = None

    # What layers call

    def attach(self, site: Site) -> None:
        self._sites.append(site)

    def select(self, sequences: Tensor) -> None:
        if self._sequences is not None:
            self._set_rows(sequences)

    def adapts(self, site: Site) -> bool:
        return self._sequences is not None and site in self._low_ranks

    def add(self, site: Site, y: Tensor, x: Tensor, routes: Routes | None) -> Tensor:
        matrices = site.shape.matrices
        if routes is None:
            if matrices not in self._groups:
                self._groups[matrices] = self._group(matrices, None)
            return self._low_ranks[site](y, x, self._groups[matrices])
        if self._routed is None or self._routed[0] is not routes:
            self._routed = routes, self._group(matrices, routes)
        return self._low_ranks[site](y, x, self._routed[1])

    # A step

    def begin_step(self, plan: StepPlan, adapters: Mapping[str, Adapter]) -> tuple[bool, bool]:
        """Whether the step's forward pass needs adapters, and whether its head does."""
        may_change = plan.left or plan.joins or plan.lora_swaps
        before = dict(self._by_sequence) if may_change else self._by_sequence
        for sequence in *plan.left, *(join.slot for join in plan.joins):
            self._by_sequence.pop(sequence, None)
        joined = {join.slot: join.lora for join in plan.joins if join.lora}
        for sequence, (slot, digest) in (plan.lora_swaps | joined).items():
            self._by_sequence[sequence] = slot
            if self._held.get(slot) != digest:
                self._fill(slot, digest, {} if digest == WARMUP else adapters[digest])
        if before != self._by_sequence:
            table = np.full(len(self._table), -1, np.int32)
            table[list(self._by_sequence)] = list(self._by_sequence.values())
            upload_into(self._table, table)
        if not self._by_sequence:
            return False, False
        slots = {self._by_sequence.get(chunk.slot) for chunk in plan.chunks} - {None}
        return bool(slots), not self._with_head.isdisjoint(slots)

    @contextlib.contextmanager
    def applied(self, sequences: Tensor) -> Iterator[None]:
        """Layers add the adapters of rows with these `Batch.slots`. Drafters run outside this."""
        self._set_rows(sequences)
        try:
            yield
        finally:
            self._set_rows(None)

    # Between steps

    @property
    def shapes(self) -> Shapes:
        return adaptable(self._sites)

    def check_fits(self, adapter: Adapter) -> None:
        """Raises ValueError if the adapter has a weight that the slots have no room for."""
        for site in self._sites:
            for name in filter(adapter.__contains__, site.weights):
                (setting, limit), rank = self._rank_limit(site), adapter[name].a.shape[1]
                if not self._is_target(site):
                    raise ValueError(
                        f"the adapter has {name}, which lora_target_modules leaves out"
                    )
                if rank > limit:
                    raise ValueError(f"{name} has rank {rank}, but {setting} allows {limit}")

    def allocate(self) -> None:
        """Make the slots, empty, if they are missing."""
        for target in self._config.lora_target_modules:
            if not any(self._is_named(site, target) for site in self._sites):
                raise ConfigError(f"lora_target_modules: the model has no layer {target!r}")
        room = self._config.max_loras
        self._low_ranks = self._low_ranks or {
            site: self._kernels.prepare_low_rank(
                site.shape, room, self._rank_limit(site)[1], self._dtype, self._device
            )
            for site in filter(self._is_target, self._sites)
        }

    def release(self) -> None:
        self._low_ranks, self._held = {}, {}

    def _fill(self, slot: int, digest: str, adapter: Adapter) -> None:
        for site, low_rank in self._low_ranks.items():
            low_rank.fill(slot, site.factors(adapter))
        self._held[slot] = digest
        self._with_head.discard(slot)
        if HEAD in adapter or SCORE in adapter or digest == WARMUP:
            self._with_head.add(slot)

    def _set_rows(self, sequences: Tensor | None) -> None:
        self._sequences, self._groups, self._routed = sequences, {}, None

    def _group(self, matrices: int, routes: Routes | None) -> AdapterGroups:
        assert self._sequences is not None
        room = self._config.max_loras
        return self._kernels.group_by_adapter(self._sequences, self._table, room, matrices, routes)

    def _rank_limit(self, site: Site) -> tuple[str, int]:
        """The setting that bounds a site's rank, and that bound."""
        is_routed = site.shape.product in (Product.EXPERTS_UP, Product.EXPERTS_DOWN)
        has_own = is_routed and self._config.max_expert_lora_rank
        setting = "max_expert_lora_rank" if has_own else "max_lora_rank"
        # PEFT gives the experts' joined gate and up one A, of twice the rank.
        factor = len(site.shape.widths) if is_routed else 1
        return setting, factor * getattr(self._config, setting)

    def _is_target(self, site: Site) -> bool:
        targets = self._config.lora_target_modules
        return not targets or any(self._is_named(site, target) for target in targets)

    def _is_named(self, site: Site, target: str) -> bool:
        """Whether one of a site's layers has this name, here or in the checkpoint."""
        places = [
            place for each in site.weights.items() for place in locations(self._mapper, *each)
        ]
        paths = [f".{name}." for name in (*site.weights, *(place.name for place in places))]
        return any(
            f".{name}." in path for name in (target, *_FUSED.get(target, ())) for path in paths
        )
