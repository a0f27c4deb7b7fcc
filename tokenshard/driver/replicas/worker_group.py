"""The workers and what they hold: which weights, how much KV cache, and whether they sleep.

The methods that call the workers run as a replica's jobs, so no step is in flight meanwhile.
"""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from tokenshard.api.config import DType, EngineConfig, Numerics
from tokenshard.api.errors import ConfigError, EngineError, WeightUpdateError, WorkerError
from tokenshard.driver.replicas.saved_weights import CheckpointFiles, SavedAdapter, SavedWeights
from tokenshard.executors.base import Executor
from tokenshard.protocol.setup import WorkerInfo, WorkerSetup
from tokenshard.protocol.weight_transfer import Memory, in_buffers
from tokenshard.utils import cdiv
from tokenshard.workers.maintenance import DRAFTER, Maintenance

logger = logging.getLogger(__name__)


class WorkerGroup:
    def __init__(self, setup: WorkerSetup, start: Callable[[WorkerSetup], Executor]) -> None:
        assert setup.checkpoint is not None
        self._setup = setup
        files, draft = CheckpointFiles.of(setup.checkpoint, setup.revision), setup.draft
        self.saved = SavedWeights(files)
        self._draft_files = None
        if draft and draft.checkpoint:
            self._draft_files = CheckpointFiles.of(draft.checkpoint, draft.revision)
        self.asleep: frozenset[Memory] = frozenset()
        self.has_weights = True  # on the device or, while asleep, on the host
        self.adapters: frozenset[str] = frozenset()  # the digests of those that the ranks hold
        self.reloads = 0  # Each time, the ranks lose what was staged.
        self.reload_cause = ""
        self._original: list[WorkerInfo] = []  # Rebuilt ranks must give the same bits as these.
        is_alone = setup.config.data_parallel_size == 1
        self.name = "the workers" if is_alone else f"replica {setup.replica}"
        self.prefix = prefix = "" if is_alone else f"{self.name}: "
        started, ranks = time.monotonic(), setup.config.tensor_parallel_size
        logger.info("%sloading %s at tensor_parallel_size %d", prefix, setup.config.model, ranks)
        self.executor = start(setup)
        try:
            if not files.unchanged:  # The ranks may each have read another version.
                raise ConfigError(f"{files.checkpoint} changed while it was being read")
            self.num_blocks = _count_blocks(setup, self.executor.workers)
            devices = ", ".join(worker.device for worker in self.executor.workers)
            seconds = time.monotonic() - started
            logger.info("%sloaded the weights on %s in %.1f s", prefix, devices, seconds)
            _suggest_bfloat16(setup, self.infos)
            tokens = f"{self.num_blocks * setup.config.block_size:,}"
            logger.info(
                "%swarming up with a KV cache of %s tokens; a first run compiles kernels",
                prefix,
                tokens,
            )
            self._prepare(self.num_blocks)
            self._original = self.executor.workers
        except BaseException:
            self.executor.close()
            raise

    @property
    def ready(self) -> bool:
        return self.has_weights and not self.asleep

    @property
    def infos(self) -> list[WorkerInfo]:
        return self.executor.workers

    def note_reload(self, cause: str) -> None:
        self.reloads, self.reload_cause = self.reloads + 1, self.prefix + cause

    def rebuild(self, spare: SavedWeights | None) -> None:
        """Fresh workers, as asleep as the old ones, with the last committed weights if possible.

        `spare` is another copy of those weights, for when the group's own has been lost.
        """
        if not (self.ready and self._restart_from_files()):
            self._restart_empty(spare)
        self._restore_adapters(spare)
        logger.info("rebuilt %s%s", self.name, "" if self.has_weights else ", without weights")

    def stage(self, method: Callable[..., str | None], *args: object) -> None:
        """Call a method of `Maintenance` that any rank may refuse."""
        if refusal := _first(self.executor.call(method, *args)):
            raise WeightUpdateError(refusal)

    def discard_staged(self) -> None:
        self.executor.call(Maintenance.discard_staged)

    def check_staged(self) -> None:
        self.stage(Maintenance.check_staged)

    def changes_cache_scales(self) -> bool:
        return any(self.executor.call(Maintenance.changes_cache_scales))

    def tensor_names(self) -> set[str]:
        return set().union(*self.executor.call(Maintenance.tensor_names))

    def staged_names(self) -> set[str]:
        return set().union(*self.executor.call(Maintenance.staged_bytes))

    def save_staged(self, files: CheckpointFiles | None) -> SavedWeights:
        """Back up the weights as they will be once what is staged is committed.

        `files` hold them too, if they came from a folder.
        """
        if not self._setup.config.max_restarts:
            return replace(self.saved, files=files)  # No rank will be rebuilt.
        # The first backup also takes what the update leaves alone, whose folder may go as well.
        if not self.saved.backups:
            self.executor.call(Maintenance.stage_current)
        if self._setup.draft and not self.saved.drafter:
            self.executor.call(Maintenance.stage_current_drafter)
        sizes = self._staged_bytes()
        new = self._back_up({n: b for n, b in sizes.items() if not n.startswith(DRAFTER)})
        drafter = self._back_up({n: b for n, b in sizes.items() if n.startswith(DRAFTER)})
        backups, drafter = {**self.saved.backups, **new}, drafter or dict(self.saved.drafter)
        return replace(self.saved, files=files, backups=backups, drafter=drafter)

    def staged_digest(self) -> str:
        return self.executor.call(Maintenance.staged_digest)[0]

    def save_staged_adapter(self, config: Mapping[str, Any]) -> SavedAdapter:
        may_be_rebuilt = self._setup.config.max_restarts
        return SavedAdapter(config, self._back_up(self._staged_bytes()) if may_be_rebuilt else {})

    def note_adapters(self, digests: Collection[str], new: Mapping[str, SavedAdapter]) -> None:
        """From now on the ranks hold these adapters, as far as they did or the `new` add them."""
        saved = {**self.saved.adapters, **new}
        self.saved = replace(self.saved, adapters={d: saved[d] for d in digests if d in saved})
        self.adapters = self.adapters.union(new).intersection(digests)

    def serve_adapters(self, staged: str | None) -> None:
        """Commit the staged adapter under this digest, if any, and drop those that have gone."""
        self.executor.call(Maintenance.commit_adapters, staged, sorted(self.adapters))

    def serve_staged(self) -> None:
        self._commit_staged()
        if refusal := self._take_back({Memory.WEIGHTS} - self.asleep):
            raise WorkerError(refusal)

    def note_committed(self, saved: SavedWeights) -> None:
        """From now on, a rebuild gives the ranks the new weights."""
        self.saved, self.has_weights = replace(saved, adapters=self.saved.adapters), True

    def note_asleep(self, keep_weights: bool) -> None:
        """From now on, a rebuild leaves the ranks asleep."""
        self.asleep = frozenset(Memory)
        self.has_weights &= keep_weights
        # Level 2 frees the host's memory too, but weights from a folder are expected back.
        if not (keep_weights or self.saved.files):
            self.saved = replace(self.saved, backups={})

    def sleep(self, keep_weights: bool) -> None:
        self.note_asleep(keep_weights)
        self.executor.call(Maintenance.sleep, keep_weights)

    def wake(self, memories: set[Memory]) -> None:
        """If any rank lacks the memory, all go back to sleep, and this raises EngineError."""
        waking = memories & self.asleep
        # Dropped weights are reloaded only once everything wakes, because a trainer usually sends
        # new ones before that.
        can_reload = self.saved.backups or self.saved.usable_files()
        if waking and waking == self.asleep and not self.has_weights and can_reload:
            self.note_reload("they woke from sleep level 2")
            self.has_weights = self._reload()
            waking = set(Memory)
        if refusal := self._take_back(waking):
            self.sleep(keep_weights=True)
            raise EngineError(f"the engine is still asleep: {refusal}; free some and wake it again")
        self.asleep -= waking

    def _staged_bytes(self) -> dict[str, int]:
        by_rank = self.executor.call(Maintenance.staged_bytes)
        return {name: size for own in by_rank for name, size in own.items()}

    def _restore_adapters(self, spare: SavedWeights | None) -> None:
        """Requests for an adapter whose backups are lost fail, until it is loaded again."""
        for digest in self.adapters:
            copies = [s.adapters[digest] for s in (self.saved, spare) if s and digest in s.adapters]
            if any(not self._restore(copy.backups, copy.config) for copy in copies):
                self.serve_adapters(digest)
            else:
                logger.warning("%sthe backup of an adapter is lost", self.prefix)
                self.discard_staged()
                self.note_adapters(self.adapters - {digest}, {})

    def _back_up(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Tensors share a backup, which is freed once later updates have replaced them all."""
        backups: dict[str, Any] = {}
        for names in in_buffers(sizes, sizes.__getitem__):
            backups |= dict.fromkeys(names, self.executor.back_up(names))
        return backups

    def _restart_from_files(self) -> bool:
        """The quick way, which reads straight to the device. False if the files will not do."""
        files = self.saved.usable_files()
        if files is None or self.saved.backups:
            return False
        try:
            self._restart(files, self.num_blocks)
        except ConfigError:
            if files.unchanged:
                raise
        return files.unchanged  # also while they were being read

    def _restart_empty(self, spare: SavedWeights | None) -> None:
        """The weights come by way of the host, since a trainer may be holding the device."""
        has_lost_draft_files = self._draft_files and not self._draft_files.unchanged
        drafter = self.saved.drafter if has_lost_draft_files else {}
        self._restart(None, num_blocks=0, loads_drafter=not drafter)
        if drafter:
            if (refusal := self._restore(drafter)) and (not spare or self._restore(spare.drafter)):
                raise WorkerError(f"the drafter's folder has changed, and {refusal}")
            self._commit_staged()
        if self.has_weights and not self._reload():
            self.saved = replace(spare, adapters=self.saved.adapters) if spare else self.saved
            self.has_weights = bool(spare) and self._reload()
        if refusal := self._take_back(set(Memory) - self.asleep):
            if not self.asleep:
                raise WorkerError(refusal)
            self.sleep(keep_weights=True)

    def _restart(
        self, files: CheckpointFiles | None, num_blocks: int, loads_drafter: bool = True
    ) -> None:
        source = {"checkpoint": files and files.checkpoint, "revision": files and files.revision}
        setup = msgspec.structs.replace(self._setup, **source)
        if setup.draft and not loads_drafter:
            draft = msgspec.structs.replace(setup.draft, checkpoint=None)
            setup = msgspec.structs.replace(setup, draft=draft)
        self.executor.restart(setup)
        self._prepare(num_blocks)

    def _reload(self) -> bool:
        """Bring the saved weights to the hosts of ranks that hold none. False if they are gone."""
        files, backups = self.saved.files, self.saved.backups
        problem = self._restore(backups) if backups else "they have no backup"
        if problem and files:
            problem = self._read(files)
            if backups and not problem:  # Later updates must not build on backups that are lost.
                self.saved = SavedWeights(files, adapters=self.saved.adapters)
                self.saved = self.save_staged(files)
        if problem:
            logger.warning("cannot reload the weights: %s", problem)
            self.discard_staged()
            self.saved = replace(self.saved, backups={})
            return False
        self._commit_staged()
        return True

    def _restore(
        self, backups: Mapping[str, Any], adapter_config: Mapping[str, Any] | None = None
    ) -> str | None:
        """Like `_read`, stages weights in place of any that are staged, or says why it cannot."""
        self.discard_staged()
        if adapter_config is not None:
            self.executor.call(Maintenance.begin_adapter, adapter_config)
        current: dict[int, tuple[Any, set[str]]] = {}
        for name, backup in backups.items():
            current.setdefault(id(backup), (backup, set()))[1].add(name)
        return _first(self.executor.stage_backups(list(current.values())))

    def _read(self, files: CheckpointFiles) -> str | None:
        self.discard_staged()
        source = files.checkpoint, files.revision
        refusal = _first(self.executor.call(Maintenance.stage_checkpoint, *source))
        return refusal if files.unchanged else f"{files.checkpoint} has changed"

    def _commit_staged(self) -> None:
        if any(self.executor.call(Maintenance.commit_staged)):
            self.executor.call(Maintenance.drop_recordings)

    def _take_back(self, memories: set[Memory]) -> str | None:
        """Fill the device again. Returns why a rank could not."""
        refusal = None
        if Memory.WEIGHTS in memories:
            refusal = _first(self.executor.call(Maintenance.wake_weights))
        if Memory.KV_CACHE in memories and not refusal:
            refusal = _first(self.executor.call(Maintenance.wake_cache, self.num_blocks))
        if memories and not refusal:  # it has collectives, so all ranks must have their memory
            self.executor.call(Maintenance.record)
        return refusal

    def _prepare(self, num_blocks: int) -> None:
        check_platforms(self._setup.config, self._original + self.infos)
        self.executor.allocate_cache(num_blocks)


def check_platforms(config: EngineConfig, workers: list[WorkerInfo]) -> None:
    platforms = {worker.platform for worker in workers}
    exact = config.numerics is Numerics.EXACT
    # Ranks that each sample every request must all draw the same tokens.
    if len(platforms) > 1 and (exact or not config.enable_batch_sharded_sampling):
        needs = "exact numerics need" if exact else "unsharded sampling needs"
        mixed = ", ".join(sorted(platforms))
        raise ConfigError(f"{needs} one kind of device, but the ranks have {mixed}")


def _first(refusals: list[str | None]) -> str | None:
    return next(filter(None, refusals), None)


def _suggest_bfloat16(setup: WorkerSetup, workers: list[WorkerInfo]) -> None:
    """Not to `capture` or `kld`, whose probes would measure its rounding too."""
    is_unchosen = setup.config.dtype is DType.AUTO and not setup.probe
    if is_unchosen and setup.replica == 0 and workers[0].is_faster_in_bfloat16:
        logger.info(
            "dtype auto is float32 on a CPU; this one has bfloat16 instructions, so dtype bfloat16 "
            "should be faster, and less precise"
        )


def _count_blocks(setup: WorkerSetup, workers: list[WorkerInfo]) -> int:
    config = setup.config
    per_sequence = cdiv(setup.max_reserved_len, config.block_size)
    affordable = min(worker.max_kv_blocks for worker in workers)
    blocks = config.num_kv_blocks or min(affordable, config.max_num_seqs * per_sequence)
    if not blocks:
        raise ConfigError(
            "no memory is left for the KV cache; raise gpu_memory_utilization or "
            "tensor_parallel_size, or lower max_num_batched_tokens"
        )
    if blocks < per_sequence:
        logger.warning(
            "the KV cache holds %d tokens, under max_model_len %d; a longer request gets an error",
            max(0, blocks * config.block_size - setup.decode_shape.overrun),
            setup.max_model_len,
        )
    return blocks
