"""Reads LoRA adapters from folders, and settles the settings that concern them."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.driver.startup.model_files import locate
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights import peft
from tokenshard.weights.folder import read_json
from tokenshard.weights.stored import open_tensors

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DEFAULT_MAX_RANK = 16
_NEED_SLOTS = "max_loras", "max_lora_rank", "max_expert_lora_rank", "lora_target_modules"


class LoRAModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An adapter that is loaded at start-up."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # The tensors' shapes show this.


class AdapterFiles(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def digest(self) -> str:
        return peft.digest(self.config, self.tensors)


def read_files(path: str | os.PathLike[str], config: EngineConfig) -> AdapterFiles:
    """A folder's or a hub repository's adapter, in memory: a trainer may overwrite its files."""
    folder = _find(os.fsdecode(path), config)
    before = _stats(folder)
    with contextlib.ExitStack() as stack:
        tensors = {each.name: each[()].clone() for each in open_tensors([folder / WEIGHTS], stack)}
    files = AdapterFiles(read_json(folder / CONFIG), tensors)
    if before != _stats(folder):
        raise ConfigError(f"{folder} changed while it was being read")
    return files


def modules_of(config: EngineConfig) -> list[LoRAModule]:
    """`lora`, whose path is also its name, and those of `lora_modules`."""
    modules = [LoRAModule(config.lora, config.lora)] if config.lora else []
    for text in config.lora_modules:
        name, _, path = text.partition("=")
        try:
            is_json = text.lstrip().startswith("{")
            module = (
                msgspec.json.decode(text, type=LoRAModule) if is_json else LoRAModule(name, path)
            )
        except msgspec.DecodeError as error:
            raise ConfigError(f"lora_modules: {text!r} is invalid: {error}") from error
        if not (module.name and module.path):
            raise ConfigError(f"lora_modules: expected NAME=PATH or JSON, got {text!r}")
        if any(module.name == other.name for other in modules):
            raise ConfigError(f"lora_modules names {module.name!r} twice")
        modules.append(module)
    return modules


def settled(config: EngineConfig, spec: ModelSpec) -> EngineConfig:
    """The settings with `enable_lora` and `max_lora_rank` as the given adapters call for."""
    modules, ranks = modules_of(config), [DEFAULT_MAX_RANK]
    if not (config.enable_lora or modules):
        for name in _NEED_SLOTS:
            if getattr(config, name) != getattr(EngineConfig(config.model), name):
                logger.warning("%s has no effect without enable_lora", name)
        return msgspec.structs.replace(config, lora_target_modules=())
    if spec.lora_refusal:
        raise ConfigError(f"enable_lora: {spec.lora_refusal}; {peft.MERGE}")
    for module in modules:
        try:
            ranks.append(peft.largest_rank(read_json(_find(module.path, config) / CONFIG)))
        except ValueError as error:
            raise ConfigError(f"adapter {module.name!r}: {error}") from error
    rank = config.max_lora_rank or max(ranks)
    return msgspec.structs.replace(config, enable_lora=True, max_lora_rank=rank)


def _find(name: str, config: EngineConfig) -> Path:
    cache = config.download_dir and os.path.expanduser(config.download_dir)
    folder = locate(name, [CONFIG, WEIGHTS], None, cache)[0]
    if (folder / "adapter_model.bin").exists() and not (folder / WEIGHTS).exists():
        raise ConfigError(
            f"{folder} has adapter_model.bin, and pickles are never read; save it as {WEIGHTS}"
        )
    for file in CONFIG, WEIGHTS:
        if not (folder / file).exists():
            raise ConfigError(f"{name} is no PEFT adapter: it has no {file}")
    return folder


def _stats(folder: Path) -> list[tuple[int, int, int]]:
    try:
        stats = [(folder / file).stat() for file in (CONFIG, WEIGHTS)]
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error}") from error
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
