"""TRL's trainers that generate, with Tokenshard in vLLM's place. They need `tokenshard[trl]`."""

import importlib
from typing import Any

try:
    from trl import GRPOConfig
    from trl.trainer import grpo_trainer  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}; install TRL with: pip install 'tokenshard[trl]'") from error

from tokenshard.training.trl.trainers import DistillationTrainer, GRPOTrainer, RLOOTrainer

__all__ = ["DistillationTrainer", "GRPOConfig", "GRPOTrainer", "RLOOTrainer"]

# These load on first use, because TRL warns whoever imports its experimental trainers.
_MODULES = {
    "AsyncGRPOTrainer": "asynchronous",
    "AsyncDistillationTrainer": "experimental",
    "GMPOTrainer": "experimental",
    "GOLDTrainer": "experimental",
    "IWOPDTrainer": "experimental",
    "OnlineDPOTrainer": "online_dpo",
    "SDFTTrainer": "experimental",
    "SDPOTrainer": "experimental",
    "ServerDistillationTrainer": "experimental",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
