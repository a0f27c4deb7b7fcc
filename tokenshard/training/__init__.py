"""Tools for the trainer's side of RL (docs/rl.md) and of distillation (docs/quantisation.md)."""

from tokenshard.training.exact.policy import engine_weights, make_exact
from tokenshard.training.rollouts import Rollouts, masked_logprobs, pad_rollouts
from tokenshard.training.routed_experts import follow_routes
from tokenshard.training.sender import WeightSender
from tokenshard.training.teacher import TeacherScores, read_teacher_scores

__all__ = [
    "Rollouts",
    "TeacherScores",
    "WeightSender",
    "engine_weights",
    "follow_routes",
    "make_exact",
    "masked_logprobs",
    "pad_rollouts",
    "read_teacher_scores",
]
