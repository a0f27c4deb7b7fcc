"""TRL's generation backend. TRL's own code still gathers the prompts and any sharded weights."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from trl.generation import vllm_generation

from tokenshard.api.errors import ConfigError, WeightUpdateError
from tokenshard.training.exact.policy import as_read, engine_weights, exact_forward
from tokenshard.training.remote import RemoteServer
from tokenshard.training.trl.client import Client
from tokenshard.weights.peft import check_config

logger = logging.getLogger(__name__)


class Generation(vllm_generation.VLLMGeneration):
    def __init__(
        self,
        connect: Callable[[], RemoteServer],
        sender_host: str | None,
        version: Callable[[], str],
        **settings: Any,
    ) -> None:
        self._connect = connect
        self._client = functools.partial(Client, sender_host=sender_host, version=version)
        super().__init__(**settings)

    def _init_vllm(self) -> None:
        # Every process reads the server's settings, since all take part in what is sent.
        server, is_peft = self._connect(), hasattr(self.model, "peft_config")
        info = server.get("/info")
        if self.accelerator.is_main_process:
            self.vllm_client = self._client(server, self.accelerator.device)
        self._sends_adapter = is_peft and _sends_adapter(self.model, info)
        self._sends_base = not self._sends_adapter or not self._is_base_loaded(info)
        self.accelerator.wait_for_everyone()

    def sync_weights(self) -> None:
        try:
            self._send()
        except WeightUpdateError as error:
            if self.accelerator.num_processes > 1:  # The other processes would not gather again.
                raise
            logger.warning("sending the weights again, in case a replica failed: %s", error)
            self.vllm_client.wait_for_rebuilds()
            self._send()

    def _send(self) -> None:
        if not self._sends_adapter:
            super().sync_weights()
            return
        if self._sends_base:
            with mock.patch.object(vllm_generation, "_merge_lora", lambda layer, weight: weight):
                super().sync_weights()
            self._sends_base = False
        factors = [tensor for name, tensor in self.model.named_parameters() if ".lora_" in name]
        with self._dist.gather_params(factors), self._dist.summon_full_params(self.model):
            tensors = list(engine_weights(self.model))
            if self.accelerator.is_main_process:
                self.vllm_client.update_adapter(tensors, self.model.active_peft_config)

    def _iter_named_params(self) -> Iterator[tuple[str, Tensor]]:
        return as_read(self.model, super()._iter_named_params())

    def _is_base_loaded(self, info: dict[str, Any]) -> bool:
        """Whether the server holds the weights beneath the adapter, as the policy reads them."""
        settings = info["settings"]
        is_same_checkpoint = settings["model"] == self.model.name_or_path
        is_as_loaded = (
            info["weight_version"] == "default" and settings.get("load_format") != "dummy"
        )
        is_rounded = exact_forward(self.model) and self._dist.is_fsdp
        is_quantised = getattr(self.model, "is_quantized", False)
        return is_same_checkpoint and is_as_loaded and not is_rounded and not is_quantised


def _sends_adapter(model: Any, info: dict[str, Any]) -> bool:
    """Where the server cannot apply an adapter, TRL merges it, which only float32 can bear."""
    try:
        check_config(model.active_peft_config)
        if info["settings"].get("enable_lora"):
            return True
        rank = model.active_peft_config.r
        reason = f"start the server with --enable-lora --max-lora-rank {rank}"
    except ValueError as error:
        reason = str(error)
    dtypes = {tensor.dtype for tensor in model.parameters()}
    is_float32 = dtypes == {torch.float32} and info["arithmetic"]["dtype"] == "float32"
    if exact_forward(model) or not is_float32:
        raise ConfigError(f"merging would round away much of the adapter: {reason}")
    return False
