"""What the driver does to a rank between steps: updating its weights, and freeing its memory."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

import torch

from tokenshard.api.errors import ConfigError, WeightUpdateError
from tokenshard.collectives import broadcast
from tokenshard.protocol.grammars import GrammarUpdate
from tokenshard.protocol.weight_transfer import HostBuffer, WeightBroadcast, lay_out
from tokenshard.weights.adapters import AdapterWeights
from tokenshard.weights.buffers import Buffer, from_array
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.staging import Exported
from tokenshard.weights.store import Weights
from tokenshard.workers import devices
from tokenshard.workers.adapters import AdapterSlots
from tokenshard.workers.drafting import Drafting
from tokenshard.workers.forward import Forward
from tokenshard.workers.grammars import CompiledGrammars
from tokenshard.workers.sampling_graphs import SamplingGraphs
from tokenshard.workers.sampling_table import SamplingTable
from tokenshard.workers.states import States

DRAFTER = "draft:"  # This precedes the names of a drafter's tensors in backups.

P = ParamSpec("P")


def _refusable(method: Callable[P, None]) -> Callable[P, str | None]:
    """Make a method return why it refuses. An exception would count as a failure of the rank."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> str | None:
        try:
            method(*args, **kwargs)
        except (WeightUpdateError, ConfigError) as error:
            return str(error)
        return None

    return call


class Maintenance:
    """The driver calls these methods on every rank, through `Executor.call`."""

    def __init__(
        self,
        weights: Weights,
        adapters: AdapterWeights,
        adapter_slots: AdapterSlots,
        states: States,
        forward: Forward,
        drafting: Drafting,
        grammars: CompiledGrammars,
        sampling: SamplingGraphs | SamplingTable,
        rank: int,
        device: torch.device,
        timeout: float,
        unclaimed_bytes: Callable[[bool], int],
    ) -> None:
        self._weights, self._states, self._draft_weights = weights, states, drafting.weights
        self._adapters, self._adapter_slots, self._grammars = adapters, adapter_slots, grammars
        forwards = [forward, drafting.forward] if drafting.forward else [forward]
        self._recorded: list[Forward | SamplingGraphs | SamplingTable] = [*forwards, sampling]
        self.rank, self._device, self._timeout = rank, device, timeout
        self._unclaimed_bytes = unclaimed_bytes

    def begin_adapter(self, config: Mapping[str, Any]) -> None:
        """Until it is committed or discarded, what is staged is a LoRA adapter with this config."""
        self._adapters.begin(config)

    def staged_digest(self) -> str:
        return self._adapters.staged_digest() if self.rank == 0 else ""

    def commit_adapters(self, staged: str | None, kept: Collection[str]) -> None:
        """Hold the staged adapter under this digest, if one is given, and only those `kept`."""
        if staged:
            self._adapters.commit(staged)
        self._adapters.keep_only(kept)

    @_refusable
    def stage_checkpoint(self, name: str, revision: str | None) -> None:
        with open_checkpoint(name, revision, self._weights.mapper) as checkpoint:
            self._weights.stage_checkpoint(checkpoint)

    @_refusable
    def stage_tensors(self, buffer: HostBuffer) -> None:
        self._stage_buffers([Buffer(buffer.layout, from_array(buffer.data))])

    @_refusable
    def stage_broadcast(self, source: WeightBroadcast) -> None:
        if self._device.type == "cuda" and not self._adapters.is_staging:
            # The buffer that arrives takes room, and so does the copy of this rank's slices of it.
            largest = max((layout.nbytes for layout in lay_out(source.update_info)), default=0)
            room = self._unclaimed_bytes(self._states.num_blocks > 0)
            self._weights.offer_gpu_memory(room - 2 * largest)
        arriving = broadcast.receive(
            source.init_info, source.update_info, self._device, self._timeout
        )
        self._stage_buffers(Buffer(layout, data) for layout, data in arriving)

    @_refusable
    def stage_exported(self, backups: Iterable[tuple[Exported, Collection[str]]]) -> None:
        """Each backup comes with the names of those of its tensors that are still current."""
        for slices, names in backups:
            for part, value in slices.items():
                if part.name in names:
                    weights, name = self._holder_of(part.name)
                    weights.stage_exported(part._replace(name=name), value)

    def stage_current(self) -> None:
        self._weights.stage_current()

    def stage_current_drafter(self) -> None:
        if self._draft_weights:
            self._draft_weights.stage_current()

    def export_staged(self, names: Sequence[str]) -> Exported:
        """This rank's slices of these tensors, which are all the model's or all the drafter's."""
        weights = self._holder_of(names[0])[0]
        given = {self._holder_of(name)[1]: name for name in names}
        slices = weights.export_staged(given)
        return {part._replace(name=given[part.name]): value for part, value in slices.items()}

    def changes_cache_scales(self) -> bool:
        return self._weights.changes_cache_scales()

    def tensor_names(self) -> list[str]:
        return self._weights.names()

    def staged_bytes(self) -> dict[str, int]:
        drafted = self._draft_weights.staged_bytes() if self._draft_weights else {}
        return {**self._target.staged_bytes(), **{DRAFTER + n: b for n, b in drafted.items()}}

    @_refusable
    def check_staged(self) -> None:
        self._target.check_staged()
        self._weights.check_room(devices.free_bytes(self._device))

    def discard_staged(self) -> None:
        self._weights.discard_staged()
        self._adapters.discard_staged()
        if self._draft_weights:
            self._draft_weights.discard_staged()
        self._return_staging_memory()

    def update_grammars(self, update: GrammarUpdate, wait: float) -> list[str]:
        """Unlike the other calls, this one may come while a step is in flight."""
        return self._grammars.update(update, wait)

    def commit_staged(self) -> bool:
        """Apply the update. True if a weight moved, and then all ranks must drop recordings."""
        in_place = self._weights.commit()
        if self._draft_weights:
            in_place &= self._draft_weights.commit()
        self._return_staging_memory()
        return not in_place

    def sleep(self, keep_weights: bool) -> None:
        self.drop_recordings()
        self._states.resize(0)
        self._weights.park(keep_weights)
        self._adapter_slots.release()  # The host keeps every adapter.
        if self._draft_weights:
            self._draft_weights.park(keep=True)  # No update carries a drafter's weights.
        devices.return_free_memory(self._device)

    def wake_weights(self) -> str | None:
        """Like `wake_cache`, returns a refusal if the device has no room."""
        try:
            if self._draft_weights:
                self._draft_weights.unpark()
            self._weights.unpark()
            self._adapter_slots.allocate()
        except (RuntimeError, MemoryError):
            return f"{self._device} has no memory for the weights"
        return None

    def wake_cache(self, num_blocks: int) -> str | None:
        self.drop_recordings()
        self._weights.move_staged_to_host()  # An open update may be using the cache's memory.
        try:
            self._states.resize(num_blocks)
        except (RuntimeError, MemoryError):
            size = f"{num_blocks} blocks ({self._states.bytes_for(num_blocks) / 2**30:.1f} GiB)"
            return f"{self._device} has no memory for a KV cache of {size}"
        return None

    def record(self) -> None:
        """Record the step if it can run, and has not been. All ranks call this together."""
        if self._weights.on_device and self._states.num_blocks:
            for part in self._recorded:
                part.record()

    def drop_recordings(self) -> None:
        for part in self._recorded:
            part.drop_recordings()

    @property
    def _target(self) -> Weights | AdapterWeights:
        return self._adapters if self._adapters.is_staging else self._weights

    def _stage_buffers(self, buffers: Iterable[Buffer]) -> None:
        """Takes every buffer even after a refusal, or the other receivers would wait."""
        refusal = None
        for buffer in buffers:
            try:
                self._target.stage_tensors(() if refusal else buffer.tensors())
            except WeightUpdateError as error:
                refusal = error
        if refusal:
            raise refusal

    def _holder_of(self, name: str) -> tuple[Weights | AdapterWeights, str]:
        """The weights being updated or the drafter's, and what they call this tensor."""
        if self._draft_weights and name.startswith(DRAFTER):
            return self._draft_weights, name.removeprefix(DRAFTER)
        return self._target, name

    def _return_staging_memory(self) -> None:
        """Free what torch has cached, which other processes and the next update may need."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
