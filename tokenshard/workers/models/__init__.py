"""Model definitions. They name tensors and order layers; `workers.layers` does the sharding."""
