"""TRL's asynchronous trainers, whose rollout workers already speak the server's routes."""

import functools
from collections.abc import Iterable
from typing import Any

import trl
from torch import Tensor
from transformers import Trainer

from tokenshard.api.errors import ConfigError
from tokenshard.training.remote import RemoteServer
from tokenshard.training.server_weights import ServerWeights
from tokenshard.training.trl.adapters import check_merge, obstacle
from tokenshard.training.trl.plug import replacing


class WeightTransfer:
    """Takes the place of TRL's `WeightTransferClient`, in the main process."""

    def __init__(
        self,
        trainer: Any,
        sender_host: str | None,
        vllm_client: Any,
        weight_update_info: dict[str, list[Any]],
        compute_dtype: str | None = None,
    ) -> None:
        self._trainer, self._sender_host = trainer, sender_host
        self._server = RemoteServer(vllm_client.server_url, None)
        self.pause, self.resume = vllm_client.pause, vllm_client.resume
        columns = (weight_update_info[key] for key in ("names", "dtype_names", "shapes"))
        self._metadata = list(zip(*columns, strict=True))

    def init_weight_transfer(self) -> None:
        trainer, server = self._trainer, self._server
        server.wait_until_healthy(trainer.args.vllm_server_timeout)
        if hasattr(trainer.model, "peft_config"):  # TRL has chosen to merge the adapter.
            reason = obstacle(trainer.model)
            advice = "start a server of one replica with --enable-lora"
            check_merge(trainer.model, server.get("/info"), reason or advice)
        self._weights = ServerWeights([server], trainer.accelerator.device, self._sender_host)

    def send_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        version = f"step {self._trainer.state.global_step}"
        self._weights.send(tensors, version, metadata=self._metadata)

    def destroy(self) -> None:
        self._server.session.close()


class AsyncPlug(Trainer):
    """As `Plug`, with `sender_host` alone: TRL's rollout workers cannot send an API key."""

    def __init__(self, *args: Any, sender_host: str | None = None, **options: Any) -> None:
        transfer = functools.partial(WeightTransfer, self, sender_host)
        with replacing(type(self), {"WeightTransferClient": transfer}):
            super().__init__(*args, **options)
        # TRL chooses to send only the adapter without looking at what else is trained.
        if getattr(self, "_lora_sync", False) and (reason := obstacle(self.model)):
            raise ConfigError(f"TRL would send only the adapter, but {reason}")


class AsyncGRPOTrainer(AsyncPlug, trl.AsyncGRPOTrainer):
    pass
