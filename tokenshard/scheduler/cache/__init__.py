"""Which blocks of the KV cache, and which recurrent states, each sequence holds."""
