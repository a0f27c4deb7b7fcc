"""TRL's GRPOTrainer, with a Tokenshard server in vLLM's place. It needs `tokenshard[trl]`."""

try:
    from trl import GRPOConfig
    from trl.trainer import grpo_trainer  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}; install TRL with: pip install 'tokenshard[trl]'") from error

from tokenshard.training.trl.grpo import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
