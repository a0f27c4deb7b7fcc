"""TRL's stable trainers that generate in step with training."""

import functools
from typing import Any

import torch
import trl

from tokenshard.api.errors import ConfigError
from tokenshard.training.trl.exact import ExactPolicy
from tokenshard.training.trl.plug import MultiTurnPlug, Plug


class GRPOTrainer(MultiTurnPlug, trl.GRPOTrainer):
    """With `exact`, the policy's logprobs have the bits of the engine's. `Plug` has the rest."""

    def __init__(self, *args: Any, exact: bool = False, **options: Any) -> None:
        self._is_exact = self._is_unchecked = exact
        super().__init__(*args, **options)
        if exact:
            self.vllm_generation.return_sampling_mask |= self._exact.settings.support is None

    @functools.cached_property
    def _exact(self) -> ExactPolicy:
        if not self.args.use_vllm:
            raise ConfigError("exact=True matches an engine's logprobs, so set use_vllm=True")
        return ExactPolicy(self.args, self._client.server)

    def _replacements(self) -> dict[str, Any]:
        def make_exact(model: Any, **head: Any) -> None:
            self._exact.apply(model, self.accelerator, head.get("outputs", ()))

        own = {"add_fused_lm_head": make_exact} if self._is_exact else {}
        return super()._replacements() | own

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if self._is_unchecked and "sampling_per_token_logps" in batch:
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
            self._exact.compare(ours[drawn], theirs[drawn], self.accelerator)
            self._is_unchecked = False
        return batch


class RLOOTrainer(Plug, trl.RLOOTrainer):
    pass


class DistillationTrainer(MultiTurnPlug, trl.DistillationTrainer):
    pass
