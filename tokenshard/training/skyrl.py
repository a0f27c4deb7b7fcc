"""Makes SkyRL's policy workers send their weights to Tokenshard servers (docs/trainers.md)."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from tokenshard.api.errors import ConfigError
from tokenshard.training.remote import RemoteServer
from tokenshard.training.server_weights import ServerWeights

__all__ = ["WeightSync"]

_SENDERS = "skyrl.backends.skyrl_train.weight_sync.weight_senders"


class WeightSync:
    """Put this before a policy worker's class among the bases of a subclass."""

    async def init_weight_sync_state(self, *args: Any, **options: Any) -> None:
        # SkyRL has no hook for another sender, but it looks this function up at each call.
        senders: Any = importlib.import_module(_SENDERS)
        senders.build_trainer_engine = TrainerEngine
        await super().init_weight_sync_state(*args, **options)  # type: ignore[misc]


class TrainerEngine:
    """Takes the arguments of SkyRL's `build_trainer_engine`. Every rank of the trainer has one."""

    skyrl_handles_prefix_cache_reset = False  # SkyRL resets it unless requests keep their state.
    skyrl_force_disable_expandable_segments = False
    skyrl_empty_cache_after_send = True

    def __init__(
        self,
        *,
        ie_cfg: Any,
        colocate_all: bool,
        rank: int,
        source_factory: Callable[[torch.dtype, str], Any],
        server_urls: list[str],
        **_: Any,
    ) -> None:
        needs = {
            "colocate_all=false": not colocate_all,
            "weight_sync_backend=nccl": ie_cfg.weight_sync_backend == "nccl",
            "fp8_weight_sync_mode=null": ie_cfg.fp8_weight_sync_mode is None,
            "speculative_config=null": ie_cfg.speculative_config is None,
        }
        if unmet := [setting for setting, holds in needs.items() if not holds]:
            raise ConfigError(f"to send weights to Tokenshard, SkyRL needs {' and '.join(unmet)}")
        self._source = source_factory(getattr(torch, ie_cfg.model_dtype), "nccl")
        self._weights = None
        if rank == 0:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            servers = [RemoteServer(url, api_key=None) for url in server_urls]
            self._weights = ServerWeights(servers, device, host=None)

    def send_weights(self) -> None:
        """Reading the source gathers tensors, so every rank reads all of it, even if one fails."""
        metadata = [(each.name, each.dtype, each.shape) for each in self._source.metadata]
        tensors = iter(self._source.iter_full())
        try:
            if self._weights:
                self._weights.send(tensors, version=None, metadata=metadata)
        finally:
            for _ in tensors:
                pass

    def shutdown(self) -> None:
        self._weights = None
