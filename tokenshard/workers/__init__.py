"""Internal. One rank: its slice of the model, its KV cache and its step."""
