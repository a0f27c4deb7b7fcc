"""A request's outputs as they arrive, and the ways to read them."""
