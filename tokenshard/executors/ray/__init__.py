"""One Ray actor per device. This is the only package that imports Ray."""

from tokenshard.executors.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
