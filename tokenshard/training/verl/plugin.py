"""The entry point that `import verl` loads, in each of its processes."""

from typing import Any

from verl.workers.config.distillation import DistillationTeacherModelConfig as TeacherConfig
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

NAME = "tokenshard"


def _load_replica() -> type:
    # verl hides the errors of a plugin's import, so the engine is imported only once it is chosen.
    from tokenshard.training.verl.replica import Replica

    return Replica


def _validate_topk_logprobs(self: Any, use_topk: bool, topk: int | None) -> None:
    """verl raises its own engines' limits on logprobs here, and refuses any other engine."""
    if self.inference.name != NAME or topk is None:
        _validate_for_others(self, use_topk, topk)


RolloutReplicaRegistry.register(NAME, _load_replica)
_ROLLOUT_REGISTRY[NAME, "async"] = "tokenshard.training.verl.replica.ServerAdapter"
_validate_for_others = TeacherConfig._validate_topk_logprobs
TeacherConfig._validate_topk_logprobs = _validate_topk_logprobs
