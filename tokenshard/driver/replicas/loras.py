"""The LoRA adapters that requests can name. The engine's thread writes here, and any may read."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import suggestion


@dataclass(frozen=True)
class LoadedLoRA:
    id: int  # Requests keep this through a reload in place. It is never given to another adapter.
    digest: str
    version: str  # of the last update that changed the adapter or the model
    path: str | None
    parent: str | None  # the `base_model_name` that it was loaded with


class LoRARegistry:
    """Its mappings are replaced, and never changed."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled, self._new_ids = is_enabled, itertools.count()
        self._ids: Mapping[str, int] = {}
        # This also has those that were unloaded while requests still used them.
        self.by_id: Mapping[int, LoadedLoRA] = {}

    @property
    def by_name(self) -> dict[str, LoadedLoRA]:
        ids, by_id = self._ids, self.by_id
        return {name: by_id[each] for name, each in ids.items() if each in by_id}

    def id_of(self, name: str) -> int:
        if (found := self._ids.get(name)) is None:
            hint = suggestion(name, self._ids) if self._is_enabled else "; enable_lora is off"
            raise InvalidRequestError(f"no adapter {name!r} is loaded{hint}", "lora")
        return found

    def is_named(self, lora_id: int) -> bool:
        return lora_id in self._ids.values()

    def put(
        self, name: str, digest: str, version: str, path: str | None, parent: str | None
    ) -> None:
        own = self._ids[name] if name in self._ids else next(self._new_ids)
        self.by_id = {**self.by_id, own: LoadedLoRA(own, digest, version, path, parent)}
        self._ids = {**self._ids, name: own}

    def set_version(self, version: str) -> None:
        self.by_id = {key: replace(lora, version=version) for key, lora in self.by_id.items()}

    def remove_name(self, name: str) -> int:
        removed = self.id_of(name)
        self._ids = {other: each for other, each in self._ids.items() if each != removed}
        return removed

    def drop_unnamed(self, in_use: Collection[int | None]) -> None:
        kept = {*self._ids.values(), *in_use}
        self.by_id = {key: lora for key, lora in self.by_id.items() if key in kept}
