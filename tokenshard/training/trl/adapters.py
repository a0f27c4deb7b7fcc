"""Whether a PEFT adapter reaches the engine as an adapter, or merged into its base."""

from typing import Any

import torch

from tokenshard.api.errors import ConfigError
from tokenshard.training.exact.policy import exact_forward
from tokenshard.weights.peft import check_config


def obstacle(config: Any) -> str | None:
    """Why no engine can apply an adapter of this config, if none can."""
    try:
        check_config(config)
    except ValueError as error:
        return str(error)
    return None


def sends_adapter(model: Any, info: dict[str, Any]) -> bool:
    """Where the server of this `/info` cannot apply the adapter, TRL merges it."""
    config = model.active_peft_config
    if not (reason := obstacle(config)) and info["settings"].get("enable_lora"):
        return True
    advice = f"start the server with --enable-lora --max-lora-rank {config.r}"
    check_merge(model, info, reason or advice)
    return False


def check_merge(model: Any, info: dict[str, Any], reason: str) -> None:
    """Raises ConfigError unless both sides are float32, which alone can hold an early update."""
    dtypes = {tensor.dtype for tensor in model.parameters()}
    is_float32 = dtypes == {torch.float32} and info["arithmetic"]["dtype"] == "float32"
    if exact_forward(model) or not is_float32:
        raise ConfigError(f"merging would round away much of the adapter: {reason}")
