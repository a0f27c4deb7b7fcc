"""Whether a PEFT adapter reaches the engine as an adapter, or merged into its base."""

from typing import Any

import torch

from tokenshard.api.errors import ConfigError
from tokenshard.training.exact.adapters import trained_beside_adapter
from tokenshard.training.exact.policy import exact_forward
from tokenshard.weights.peft import check_config, largest_rank


def obstacle(model: Any) -> str | None:
    """Why no engine can serve this PEFT model as an adapter on a fixed base, if none can."""
    try:
        check_config(model.active_peft_config)
    except ValueError as error:
        return str(error)
    name = trained_beside_adapter(model)
    return name and f"{name} is trained beside the adapter; freeze it"


def sends_adapter(model: Any, info: dict[str, Any]) -> bool:
    """Where the server of this `/info` cannot apply the adapter, TRL merges it."""
    if not (reason := obstacle(model)) and info["settings"].get("enable_lora"):
        return True
    if not reason:
        rank = largest_rank(model.active_peft_config)
        reason = f"start the server with --enable-lora --max-lora-rank {rank}"
    check_merge(model, info, reason)
    return False


def check_merge(model: Any, info: dict[str, Any], reason: str) -> None:
    """Raises ConfigError unless both sides are float32, which alone can hold an early update."""
    dtypes = {tensor.dtype for tensor in model.parameters()}
    is_float32 = dtypes == {torch.float32} and info["arithmetic"]["dtype"] == "float32"
    if exact_forward(model) or not is_float32:
        raise ConfigError(f"merging would round away much of the adapter: {reason}")
