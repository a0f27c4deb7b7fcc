"""For the trainer's side of an RL loop. docs/rl.md takes you through it."""

from tokenshard.training.rollouts import Rollouts, masked_logprobs, pad_rollouts
from tokenshard.training.sender import WeightSender

__all__ = ["Rollouts", "WeightSender", "masked_logprobs", "pad_rollouts"]
