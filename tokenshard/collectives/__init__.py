"""Internal. How ranks move tensors. Exact numerics never add across ranks, so no bit changes."""
