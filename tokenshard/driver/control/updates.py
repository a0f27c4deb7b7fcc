"""Weight updates: staged on every rank first, and committed on all of them or on none."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenshard.api.errors import ConfigError, EngineError, WeightUpdateError
from tokenshard.driver.control.config_changes import check_same_model
from tokenshard.driver.control.inbox import Inbox
from tokenshard.driver.control.pause import Controls
from tokenshard.driver.control.tensors import host_buffers
from tokenshard.driver.replicas.pool import ReplicaPool
from tokenshard.driver.replicas.saved_weights import CheckpointFiles
from tokenshard.driver.replicas.worker_groups import UPDATE, Operation, ended
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.weight_transfer import WeightBroadcast
from tokenshard.utils import shown
from tokenshard.weights import peft
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.folder import check_newest
from tokenshard.workers.maintenance import Maintenance

logger = logging.getLogger(__name__)

WeightSource = str | os.PathLike[str] | WeightBroadcast | Mapping[str, Any] | Iterable[Any]


_LONGEST_NAME = 1024


@dataclass(frozen=True)
class LoRATarget:
    """Makes an update load a LoRA adapter, and leave the model alone."""

    name: str
    config: Any  # a `LoraConfig`, or the contents of adapter_config.json
    replaces: bool = True  # whether an adapter of this name may be there already
    path: str | None = None
    parent: str | None = None


@dataclass
class _Update:
    reloads: list[int]  # of each replica's workers, when the update began
    lora: LoRATarget | None = None
    sources: int = 0
    files: CheckpointFiles | None = None  # if one folder is its only source
    began: float = field(default_factory=time.monotonic)


class Updates:
    """`apply` is a whole update. Over HTTP one spans calls: `begin`, `stage` and `finish`.

    Generation goes on between these. Any failure ends the update, with nothing changed.
    """

    def __init__(
        self, model: ServedModel, inbox: Inbox, pool: ReplicaPool, controls: Controls
    ) -> None:
        self._setup, self._config, self._model_names = model.setup, model.setup.config, model.names
        self._inbox, self._pool, self._workers, self._controls = inbox, pool, pool.workers, controls
        self._lock = threading.RLock()
        self._open: _Update | None = None
        self._commits = 0

    def apply(
        self, source: WeightSource, version: str | None, lora: LoRATarget | None = None
    ) -> str:
        _check_version(version)
        with self._exclusively():
            self.begin(lora)
            self.stage(source)
            return self.finish(version)

    def begin(self, lora: LoRATarget | None = None) -> None:
        """Drops an update that was left open, as by a trainer that died."""
        with self._exclusively():
            lora, self._open = lora and self._checked(lora), None
            self._open = _Update(self._inbox.call(UPDATE, self._discard(), uses_workers=True), lora)
            if lora:
                with self._open_update() as update:
                    self._run(update, self._workers.stage(Maintenance.begin_adapter, lora.config))

    def stage(self, source: WeightSource) -> None:
        with self._open_update() as update:
            update.sources += 1
            update.files = None
            if isinstance(source, str | os.PathLike):
                files = self._stage_folder(update, os.path.expanduser(os.fsdecode(source)))
                update.files = files if update.sources == 1 else None
            elif isinstance(source, WeightBroadcast):
                self._run(update, self._workers.stage_broadcast(source))
            else:
                for buffer in host_buffers(source, self._config.startup_timeout):
                    self._run(update, self._workers.stage(Maintenance.stage_tensors, buffer))

    def finish(self, version: str | None) -> str:
        with self._open_update() as update:
            _check_version(version)
            name = str(self._commits + 1) if version is None else version

            # An adapter that is loaded at start-up takes the model's version, and is no update.
            is_counted = not (update.lora and version == self._workers.version)

            def commit() -> Operation[None]:
                if update.lora:
                    yield from self._commit_adapter(update.lora, name)
                else:
                    yield from self._workers.commit(name, update.files, self._controls.keeps_state)
                self._commits += is_counted

            self._run(update, commit(), self._controls.streams_have_advanced())
            self._open = None
            changed = f"adapter {update.lora.name!r}" if update.lora else "the weights"
            seconds = time.monotonic() - update.began
            logger.info("updated %s to version %r in %.1f s", changed, name, seconds)
            return name

    def rename(self, version: str) -> None:
        _check_version(version)

        def rename() -> Operation[None]:
            self._workers.set_version(version)
            yield from ended(self._workers.drain(UPDATE))

        self._inbox.call(UPDATE, rename())

    def check_lora_name(self, name: str, replaces: bool) -> None:
        """Raises WeightUpdateError unless an adapter can be loaded under this name."""
        if not self._config.enable_lora:
            raise WeightUpdateError(
                "the engine has no slots for adapters: start it with enable_lora"
            )
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise WeightUpdateError(f"an adapter's name is a short line of text, not {shown(name)}")
        if name in self._model_names:
            raise WeightUpdateError(f"{name!r} is the model's own name, so no adapter can have it")
        if not replaces and name in self._pool.loras.by_name:
            raise WeightUpdateError(f"adapter {name!r} is already loaded; load_inplace replaces it")

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=(seconds := self._config.step_timeout)):
            raise WeightUpdateError(
                f"another update is still under way after step_timeout ({seconds:g} s)"
            )
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _open_update(self) -> Iterator[_Update]:
        with self._exclusively():
            if self._open is None:
                raise WeightUpdateError("no weight update is open: start one first")
            try:
                yield self._open
            except BaseException as error:
                self._open = None
                logger.warning("a weight update failed: %s", str(error) or type(error).__name__)
                with contextlib.suppress(EngineError):
                    self._inbox.call(UPDATE, self._discard(), uses_workers=True)
                raise

    def _checked(self, lora: LoRATarget) -> LoRATarget:
        """The target with its config in plain types, if the engine can take it."""
        self.check_lora_name(lora.name, lora.replaces)
        try:
            peft.largest_rank(config := peft.plain_config(lora.config))
        except ValueError as error:
            raise WeightUpdateError(str(error)) from error
        return replace(lora, config=config)

    def _commit_adapter(self, lora: LoRATarget, version: str) -> Operation[None]:
        def register(digest: str) -> None:
            self._pool.loras.put(lora.name, digest, version, lora.path, lora.parent)
            self._pool.forget_unloaded_loras()

        yield from self._workers.commit_adapter(lora.config, register, self._controls.keeps_state)

    def _stage_folder(self, update: _Update, name: str) -> CheckpointFiles:
        if not os.path.isdir(name):
            raise WeightUpdateError(f"there is no folder {name!r}")
        files = CheckpointFiles.of(folder := os.path.realpath(name))
        try:
            check_same_model(Path(folder), self._setup)
            self._run(update, self._workers.stage(Maintenance.stage_checkpoint, folder, None))
            if not files.unchanged:
                raise WeightUpdateError(f"{folder} changed while it was being read")
            with open_checkpoint(folder, None) as checkpoint:
                check_newest(Path(folder), checkpoint.paths)
        except ConfigError as error:
            raise WeightUpdateError(str(error)) from error
        return files

    def _run(
        self, update: _Update, part: Operation[None], is_due: Callable[[], bool] = lambda: True
    ) -> None:
        """Run a part of an update on every rank, once none is being rebuilt."""

        def is_lost() -> bool:
            return update.reloads != self._workers.reloads

        def checked() -> Operation[None]:
            if update is not self._open:
                raise WeightUpdateError("another update began during this one; send it again")
            self._workers.check_not_reloaded(since=update.reloads)
            yield from part

        def can_begin() -> bool:
            return is_lost() or (not self._workers.is_rebuilding and is_due())

        self._inbox.call(UPDATE, checked(), can_begin, uses_workers=True)

    def _discard(self) -> Operation[list[int]]:
        """Drop what is staged. Returns how often each replica's workers have been reloaded."""
        yield from self._workers.discard_staged()
        return self._workers.reloads


def _check_version(version: Any) -> None:
    if version is not None and not (isinstance(version, str) and version.isprintable() and version):
        raise WeightUpdateError(f"a version is a line of text, not {shown(version)}")
