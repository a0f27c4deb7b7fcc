"""Puts Tokenshard's generation, and if asked its forward pass, into TRL's GRPOTrainer."""

import functools
import logging
from typing import Any
from unittest import mock

import torch
from trl import GRPOConfig
from trl.trainer import grpo_trainer

from tokenshard.api.errors import ConfigError
from tokenshard.training.remote import RemoteServer
from tokenshard.training.trl.exact import ExactPolicy
from tokenshard.training.trl.generation import Generation

logger = logging.getLogger(__name__)


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """Takes TRL's own arguments, with `use_vllm=True` and `vllm_mode="server"`, and three more.

    With `exact`, the policy's logprobs have the bits of the server's. `api_key` defaults to
    TOKENSHARD_API_KEY or VLLM_API_KEY. `sender_host` is this machine's address as the server's
    workers see it, and defaults to the interface that reaches them.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *more: Any,
        exact: bool = False,
        api_key: str | None = None,
        sender_host: str | None = None,
        **options: Any,
    ) -> None:
        self._unchecked: ExactPolicy | None = None  # until its first pass has been compared
        if args is None or not args.use_vllm:
            if exact:
                raise ConfigError("exact=True matches a server's logprobs, so set use_vllm=True")
            super().__init__(model, reward_funcs, args, *more, **options)
            return
        if args.vllm_mode != "server":
            raise ConfigError(
                f'vllm_mode="{args.vllm_mode}" is not supported: set vllm_mode="server", and start '
                "`tokenshard serve MODEL --enable-admin-routes`"
            )
        if args.vllm_group_port != GRPOConfig.vllm_group_port:
            logger.warning("vllm_group_port has no effect: each weight transfer takes free ports")

        url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        server = RemoteServer(url, api_key)

        @functools.cache
        def connect() -> RemoteServer:
            server.wait_until_healthy(args.vllm_server_timeout)
            return server

        def version() -> str:
            return f"step {self.state.global_step}"

        # TRL has no argument for its generation backend, and wants masks only from a recent vLLM.
        replaced: dict[str, Any] = {
            "VLLMGeneration": functools.partial(Generation, connect, sender_host, version),
            "is_vllm_available": lambda min_version=None: True,
        }
        if exact:
            self._unchecked = policy = ExactPolicy(args, connect)
            replaced["add_fused_lm_head"] = lambda model, **head: policy.apply(
                model, self.accelerator, head.get("outputs", ())
            )
        with mock.patch.multiple(grpo_trainer, **replaced):
            super().__init__(model, reward_funcs, args, *more, **options)
        if exact:
            self.vllm_generation.return_sampling_mask |= policy.settings.support is None

    def train(self, *args: Any, **options: Any) -> Any:
        """Also sends the final weights. TRL sends weights only before it generates."""
        result = super().train(*args, **options)
        if self.use_vllm:
            self.vllm_generation.sync_weights()
        return result

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if self._unchecked and "sampling_per_token_logps" in batch:
            with torch.no_grad():
                ours, _, _ = self._get_per_token_logps_and_entropies(
                    self.model,
                    torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
                    torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
                    batch["completion_ids"].shape[1],
                    batch_size=self.args.per_device_train_batch_size,
                    sampling_mask=batch.get("sampling_mask"),
                )
            drawn = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
            theirs = batch["sampling_per_token_logps"]
            self._unchecked.compare(ours[drawn], theirs[drawn], self.accelerator)
            self._unchecked = None
        return batch
