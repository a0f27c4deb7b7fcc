"""Loads and unloads LoRA adapters. Any thread may call these. A load is a weight update."""

import logging
import os
from typing import Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, InvalidRequestError, WeightUpdateError
from tokenshard.driver.control.inbox import Inbox
from tokenshard.driver.control.pause import Controls
from tokenshard.driver.control.updates import LoRATarget, Updates, WeightSource
from tokenshard.driver.replicas.loras import LoadedLoRA
from tokenshard.driver.replicas.pool import ReplicaPool
from tokenshard.driver.replicas.worker_groups import Operation
from tokenshard.driver.startup.loras import modules_of, read_files
from tokenshard.utils import shown

logger = logging.getLogger(__name__)


class LoRAControls:
    def __init__(
        self,
        config: EngineConfig,
        inbox: Inbox,
        pool: ReplicaPool,
        controls: Controls,
        updates: Updates,
    ) -> None:
        self._config, self._inbox, self._pool = config, inbox, pool
        self._controls, self._updates = controls, updates

    @property
    def loaded(self) -> dict[str, LoadedLoRA]:
        return self._pool.loras.by_name

    def load(
        self,
        name: str,
        source: WeightSource,
        version: str | None = None,
        config: Any = None,
        *,
        replaces: bool = True,
        parent: str | None = None,
    ) -> str:
        self._updates.check_lora_name(name, replaces)  # before anything is read or fetched
        path = None
        if isinstance(source, str | os.PathLike):
            if config is not None:
                raise WeightUpdateError("a folder has its own config, so leave config out")
            path = os.fsdecode(source)
            try:
                config, source = read_files(path, self._config)
            except ConfigError as error:
                raise WeightUpdateError(str(error)) from error
        elif config is None:
            raise WeightUpdateError("an adapter's tensors need config, which is PEFT's LoraConfig")
        return self._updates.apply(
            source, version, LoRATarget(name, config, replaces, path, parent)
        )

    def load_configured(self) -> None:
        """Load the adapters that the settings name, or raise ConfigError."""
        version = self._pool.workers.version
        for module in modules_of(self._config):
            try:
                self.load(module.name, module.path, version, parent=module.base_model_name)
            except WeightUpdateError as error:
                raise ConfigError(f"adapter {module.name!r}: {error}") from error

    def unload(self, name: str) -> None:
        """Refuse new requests at once, and wait for the open ones unless they are frozen."""
        if not isinstance(name, str):
            raise InvalidRequestError(f"expected an adapter's name, got {shown(name)}", "lora")
        pool = self._pool

        def remove_name() -> Operation[int]:
            yield from ()
            return pool.loras.remove_name(name)

        def drop() -> Operation[None]:
            pool.forget_unloaded_loras()
            yield from pool.workers.drop_adapters()

        lora_id = self._inbox.call("unload_lora", remove_name())
        waited_for = [request for request in pool.requests.find() if request.lora_id == lora_id]

        def is_due() -> bool:
            is_over = self._controls.is_frozen or all(request.done for request in waited_for)
            return is_over and not pool.workers.is_rebuilding

        self._inbox.call("unload_lora", drop(), is_due, uses_workers=True)
        logger.info("unloaded adapter %r", name)
