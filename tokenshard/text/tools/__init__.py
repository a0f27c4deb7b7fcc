"""Tool calls and reasoning: how they are offered to a model, constrained and parsed."""
