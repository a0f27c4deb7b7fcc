"""Tokenshard as verl's rollout engine: `rollout.name=tokenshard` (docs/trainers.md)."""
