"""vLLM's way to give a request an adapter: by its path, to be loaded at first use."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from tokenshard.api.errors import InvalidRequestError

if TYPE_CHECKING:
    from tokenshard.driver.driver import Driver

KEPT = 16  # adapters, or as many as one call uses


class LoRARequest(msgspec.Struct, frozen=True):
    """Names a LoRA adapter for `LLM.generate` and `LLM.chat`."""

    lora_name: str
    lora_int_id: int  # The name and the id together tell adapters apart.
    lora_path: str | os.PathLike[str] = ""  # a folder or a hub name
    base_model_name: str | None = None
    load_inplace: bool = False  # Read the path again, in place of what the adapter was.
    is_3d_lora_weight: bool = False  # The tensors' shapes show this.

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


def one_each(requests: LoRARequests, prompts: int) -> list[LoRARequest | None]:
    each = list(requests) if isinstance(requests, list | tuple) else [requests] * prompts
    if len(each) != prompts:
        message = f"got {prompts} prompts but {len(each)} lora_request values"
        raise InvalidRequestError(message, "lora_request")
    checked = [request for request in each if isinstance(request, LoRARequest | None)]
    if len(checked) < prompts:
        raise InvalidRequestError("expected a LoRARequest, or one for each prompt", "lora_request")
    return checked


class LoRACache:
    """Keeps the adapters that were used last, so that a new id at each step fills no memory."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._names: dict[str, None] = {}  # the longest unused first

    def names(self, requests: Sequence[LoRARequest | None]) -> list[str | None]:
        """The driver's name for each adapter, which is loaded unless it is there."""
        names = {request: self._load(request) for request in dict.fromkeys(requests) if request}
        for name in list(self._names)[: -max(KEPT, len(names))]:
            del self._names[name]
            if name in self._driver.loras:
                self._driver.unload_lora(name)
        return [names[request] if request else None for request in requests]

    def _load(self, request: LoRARequest) -> str:
        name, loras = f"{request.lora_name}:{request.lora_int_id}", self._driver.engine.loras
        known = loras.loaded.get(name)
        if not (known or request.path):
            raise InvalidRequestError(f"adapter {name!r} needs a lora_path", "lora_request")
        if request.path and (not known or request.load_inplace):
            loras.load(name, request.path, parent=request.base_model_name)
        elif known and request.path not in ("", known.path):
            message = f"adapter {name!r} came from {known.path}; give another id, or load_inplace"
            raise InvalidRequestError(message, "lora_request")
        self._names[name] = self._names.pop(name, None)
        return name
